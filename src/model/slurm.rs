//! The Slurm settings, and what the daemon and its Slurm units say to each other.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use strum::Display;

use super::{Fault, FaultKind, Finding, join};

/// The `[slurm]` table.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct SlurmSettings {
    pub enabled: bool,
    /// The node's name, if that is not the host's.
    pub node: Option<String>,
    /// `slurm.conf`.
    pub config: PathBuf,
    /// The site's own names for types of device.
    pub types: Vec<String>,
}

impl Default for SlurmSettings {
    fn default() -> Self {
        Self { enabled: false, node: None, config: PathBuf::from("/etc/slurm/slurm.conf"), types: Vec::new() }
    }
}

/// What the daemon asks of a unit that can reach Slurm's controller.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display)]
#[strum(serialize_all = "kebab-case")]
pub enum SlurmQuestion {
    /// How the node stands, for `plan` and `doctor`. Callers that ask at once share one run of the unit.
    Read,
    /// The same for a job, which must not take the answer of a run that began before it asked.
    Check,
    Drain,
    Update,
}

impl SlurmQuestion {
    /// The unit that answers it.
    pub fn unit(self) -> String {
        format!("migd-slurm@{self}.service")
    }

    /// Where that unit leaves a `Result<SlurmAnswer, Fault>`.
    pub fn answer_file(self) -> PathBuf {
        format!("/run/migd/slurm/{self}.json").into()
    }
}

/// How the node stands in Slurm.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SlurmAnswer {
    /// From the UUID of a device to the job that has it.
    pub allocated: BTreeMap<String, String>,
    /// The name of the jobs that run on the node, with a GPU or without, if any does.
    pub running: Option<String>,
    /// Why the integration could not tell Slurm of other devices, if it could not.
    pub refusal: Option<Fault>,
    /// What Slurm's files lack for a pool with `slurm-shard`, if anything.
    pub unready_for_shards: Option<Fault>,
    /// Whether the controller has GPU GRES for the node.
    pub offers_gpus: bool,
    /// The node's name, if the controller may start a job on it now.
    pub in_service_as: Option<String>,
    pub warnings: Vec<String>,
    pub findings: Vec<Finding>,
}

/// The Slurm job that a process is in, and the process's cgroup, from the text of its `/proc/PID/cgroup`.
pub fn slurm_job_cgroup(cgroups: &str) -> Option<(u32, &str)> {
    let path = cgroups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let (_, below) = path.split_once("slurmstepd.scope/job_")?;
    Some((below.split('/').next()?.parse().ok()?, path))
}

/// The refusal of these GPUs on a node whose others have shards, if there are any.
///
/// Beside shards, slurmd takes each file of a MIG device for a GPU, and a controller of 24.11 refuses the node for a
/// GPU that has none.
pub fn mixed_shards(gpus: &[u32]) -> Option<Fault> {
    let message = format!(
        "Slurm cannot have shards on only some GPUs of a node; give GPU {} `slurm-shard` too, or keep it from Slurm \
         with `on-demand: true` alone",
        join(gpus, ",")
    );
    (!gpus.is_empty()).then(|| Fault::new(FaultKind::Vetoed, message))
}
