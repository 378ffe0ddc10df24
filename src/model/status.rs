//! How the host stands.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{
    Counts, Fault, Gpu, GpuRef, HostState, JobReport, LeaseList, LostGpu, Maintenance, NameStatus, Progress, Remedy,
    digest,
};

/// The host's state, and the read of the GPUs that it rests on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub state: HostState,
    /// The name last saved.
    pub layout: Option<String>,
    /// The layout that the next boot will apply in its place, because the `layout` setting names it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_boot_layout: Option<String>,
    /// Why the state is not healthy.
    pub problems: Vec<String>,
    /// The next step, unless the state is healthy.
    #[serde(default)]
    pub remedy: Option<Remedy>,
    pub warnings: Vec<String>,
    /// `None` if the driver could not be read.
    pub driver_version: Option<String>,
    pub gpus: Vec<GpuStatus>,
    pub lost_gpus: Vec<LostGpu>,
    /// The managed GPUs that are lost or gone.
    #[serde(default)]
    pub missing_gpus: Vec<GpuRef>,
    /// Whether `gpus` shows the GPUs at rest. It does during a job that only waits, or whose GPUs are final.
    #[serde(default)]
    pub stable: bool,
    /// When the schedulers were last asked who has which device, in microseconds since the Unix epoch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allocated_usec: Option<u64>,
    /// The names of the layout, with their devices and their units.
    #[serde(default)]
    pub names: Vec<NameStatus>,
    #[serde(default)]
    pub maintenance: Option<Maintenance>,
    /// Whether every enabled bound unit was up. Only the answer to a wait for that has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub serving: Option<bool>,
    pub job: Option<Progress>,
    /// The last job on the layout.
    pub last_job: Option<JobReport>,
    #[serde(flatten)]
    pub leases: LeaseList,
}

/// One GPU, and how it stands against the saved choice.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuStatus {
    #[serde(flatten)]
    pub gpu: Gpu,
    /// The saved layout that manages it; `None` if it is unmanaged.
    pub layout: Option<String>,
    /// How the hardware differs from the saved choice.
    pub differences: Vec<String>,
    /// The MIG devices that exist.
    pub devices: Counts,
    /// How many more of each profile fit beside them.
    pub room: Counts,
    /// Whether that room is a pool.
    #[serde(default)]
    pub on_demand: bool,
    /// The profile of a shard, if the pool serves Slurm's jobs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slurm_shard: Option<super::ProfileName>,
}

impl GpuStatus {
    /// Whether leases come from this GPU, or some are left on it.
    pub fn has_pool(&self) -> bool {
        self.on_demand || self.gpu.leases().next().is_some()
    }
}

impl Status {
    /// The status with only these GPUs and their leases; with all if none is named. The state stays the whole host's.
    pub fn narrowed(mut self, only: &[GpuRef]) -> Result<Self, Fault> {
        if only.is_empty() || self.driver_version.is_none() {
            return Ok(self);
        }
        let is_lost = |device: &GpuRef| self.lost_gpus.iter().any(|lost| device.matches_lost(lost));
        GpuRef::require_readable(only, |device| self.has_read(device) || is_lost(device), &[])?;
        self.gpus.retain(|each| GpuRef::selects(only, &each.gpu));
        self.lost_gpus.retain(|lost| only.iter().any(|device| device.matches_lost(lost)));
        let present = self.gpus.iter().map(|each| each.gpu.address);
        let shown: Vec<_> = present.chain(self.lost_gpus.iter().filter_map(|lost| lost.address)).collect();
        self.leases.leases.retain(|lease| lease.devices.iter().any(|device| shown.contains(&device.address)));
        self.names.retain(|name| name.devices.is_empty() || name.devices.iter().any(|it| shown.contains(&it.address)));
        Ok(self)
    }

    /// A line for each enabled bound unit that is not active on its instance.
    pub fn outages(&self) -> Vec<String> {
        self.names.iter().flat_map(NameStatus::outages).collect()
    }

    /// Whether this names one of `gpus`.
    pub fn has_read(&self, device: &GpuRef) -> bool {
        self.gpus.iter().any(|each| device.matches(&each.gpu))
    }

    /// The observed MIG mode of the whole host: `enabled`, `disabled` or `mixed`.
    pub fn mode_label(&self) -> Option<&'static str> {
        let migs = self.gpus.iter().filter_map(|gpu| gpu.gpu.mig.as_ref());
        common(migs.map(|mig| if mig.enabled { "enabled" } else { "disabled" }))
    }

    /// The layout as a Kubernetes label value, and only while the GPUs have it: any other would mislead a scheduler.
    pub fn layout_label(&self) -> Option<String> {
        let intact = self.state != HostState::Drifted && self.gpus.iter().all(|gpu| gpu.differences.is_empty());
        if !intact {
            return None;
        }
        common(self.gpus.iter().filter_map(|gpu| gpu.layout.as_deref())).map(label_value)
    }
}

fn common<'a>(values: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let values: BTreeSet<&str> = values.collect();
    if values.len() > 1 { Some("mixed") } else { values.first().copied() }
}

/// A name as a label value: at most 63 of `A-Za-z0-9._-`, with a letter or digit at each end.
/// Of a name that has none of these, a digest is left.
fn label_value(name: &str) -> String {
    let allowed = |c: char| if c.is_ascii_alphanumeric() || ".-".contains(c) { c } else { '_' };
    let value: String = name.chars().map(allowed).take(63).collect();
    match value.trim_matches(|c: char| !c.is_ascii_alphanumeric()) {
        "" => format!("layout-{}", digest(&name)),
        value => value.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::label_value;

    #[test]
    fn any_layout_name_becomes_a_label_value() {
        assert_eq!(label_value("all-1g.10gb"), "all-1g.10gb");
        assert_eq!(label_value("3g.40gb,1g.10gb+me:1"), "3g.40gb_1g.10gb_me_1");
        assert_eq!(label_value("(équipe a)"), "quipe_a");
        assert_eq!(label_value(&format!("{}-b", "a".repeat(62))), "a".repeat(62));
        let foreign = ["日本語", "..", "中文"].map(label_value);
        assert!(foreign.iter().all(|value| value.starts_with("layout-")) && foreign[0] != foreign[2], "{foreign:?}");
    }
}
