//! `intent.json`: the unfinished jobs and the host's failure. They share a file so that one atomic write changes both.

use serde::{Deserialize, Serialize};

use super::job_record::{JobRecord, add_units};
use crate::model::{HostState, PciAddress};

/// The content of `intent.json`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    /// The highest job id so far. The history has it too, so that an id outlives the loss of either file.
    pub last_job: u64,
    pub running: Option<JobRecord>,
    /// The job that the next boot finishes.
    pub parked: Option<JobRecord>,
    pub failure: Option<Failure>,
}

impl State {
    /// Whether no job is unfinished and nothing has failed.
    pub fn is_clear(&self) -> bool {
        self.running.is_none() && self.parked.is_none() && self.failure.is_none()
    }

    /// Whether a reboot would find the same work to do in both.
    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        (&self.running, &self.parked, &self.failure) == (&other.running, &other.parked, &other.failure)
    }
}

/// What a job failed to do. It is kept until a later job fixes it, or `reset-failed` runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub cause: FailureCause,
    pub message: String,
    /// The GPUs that the message is about.
    pub gpus: Vec<PciAddress>,
    /// The units to try again.
    pub units: PendingUnits,
}

/// Which part of a job failed, from the mildest to the gravest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FailureCause {
    /// The GPUs are right, and a unit did not come back.
    Units,
    /// A rollback or a repair failed on some GPU.
    Gpus,
    /// The boot job failed on some GPU.
    Boot,
    /// A target failed although it had its reboot. Later boots neither reboot nor clear this.
    AfterReboot,
}

impl FailureCause {
    pub fn host_state(self) -> HostState {
        match self {
            Self::Units | Self::Gpus => HostState::Degraded,
            Self::Boot | Self::AfterReboot => HostState::Failed,
        }
    }
}

/// Units that have to run once the GPUs are final.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingUnits {
    /// Whether the device nodes have to be made, and the `refresh` units run.
    pub refresh: bool,
    pub clients: Vec<String>,
    pub after: Vec<String>,
}

impl PendingUnits {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn add(&mut self, more: Self) {
        self.refresh |= more.refresh;
        add_units(&mut self.clients, more.clients);
        add_units(&mut self.after, more.after);
    }
}
