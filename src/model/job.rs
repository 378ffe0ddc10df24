//! Jobs: their progress and how they end.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr, VariantArray};

use super::{Counts, Fault, FaultKind, GpuPlan, Holding, HostState, PlannedName, SelfTest};

/// What a running job is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[derive(Serialize, Deserialize, Display, EnumString, IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum Phase {
    WaitDriver,
    Plan,
    Before,
    WaitIdle,
    StopClients,
    SetMode,
    SetInstances,
    Verify,
    StartServices,
    Save,
    RollBack,
    StartClients,
    After,
    Done,
    /// A word that a later release added.
    #[serde(other)]
    Unknown,
}

/// How a job ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[derive(Serialize, Deserialize, Display, IntoStaticStr, VariantArray)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum JobResult {
    Applied,
    Unchanged,
    Refused,
    RolledBack,
    RebootRequired,
    Rebooting,
    Degraded,
    /// A boot or repair job missed the layout on some GPU. The others have theirs.
    Failed,
    /// The host went down, or migd was killed, in the middle of the job, and a boot job took over from it.
    Interrupted,
    /// A word that a later release added.
    #[serde(other)]
    Unknown,
}

impl JobResult {
    pub fn is_success(self) -> bool {
        matches!(self, Self::Applied | Self::Unchanged)
    }
}

/// What started a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum JobKind {
    Apply,
    /// A boot, or a driver reload.
    Boot,
    /// The end of a job that a crash interrupted.
    Recovery,
    Repair,
    Forget,
    /// The withdrawal of a job that waited for a reboot.
    Cancel,
    ResetFailed,
    /// The beginning of maintenance. Its end is an apply.
    Maintenance,
    #[serde(rename = "selftest")]
    #[strum(serialize = "selftest")]
    SelfTest,
    /// A word that a later release added.
    #[serde(other)]
    Unknown,
}

impl JobKind {
    /// Whether it brings GPUs to a layout. The other kinds leave the layout as it was.
    pub fn is_layout_job(self) -> bool {
        matches!(self, Self::Apply | Self::Boot | Self::Recovery | Self::Repair)
    }
}

/// Where a running job stands.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub id: u64,
    pub layout: String,
    pub phase: Phase,
    /// From 0 to 1.
    pub fraction: f64,
    /// The step under way, for people.
    pub activity: String,
}

impl Progress {
    pub fn host_state(&self) -> HostState {
        if self.phase == Phase::WaitDriver { HostState::NoDriver } else { HostState::Applying }
    }
}

/// A finished job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobReport {
    pub id: u64,
    pub kind: JobKind,
    pub layout: String,
    pub requested_by: String,
    /// Microseconds since the Unix epoch.
    pub started_usec: u64,
    pub result: JobResult,
    /// Whether a GPU or the saved choice differs from before the job.
    pub changed: bool,
    /// Why the layout was not reached.
    pub error: Option<Fault>,
    /// Why the old layout was not reached either.
    pub rollback_error: Option<Fault>,
    /// Units that did not come back, apart from the layout's own result.
    pub unit_errors: Vec<String>,
    pub blockers: Vec<Holding>,
    /// What `force` overrode: each holder that was harmed, and each refusal.
    #[serde(default)]
    pub forced: Vec<String>,
    pub warnings: Vec<String>,
    /// What was planned. The history drops it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<GpuPlan>,
    /// What became of each name on the job's GPUs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<PlannedName>,
    /// The units that were stopped.
    pub stopped: Vec<String>,
    /// The services that were started on their instances.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub started: Vec<String>,
    /// Driver changes made, those of a rollback included.
    pub driver_changes: u32,
    /// The host's MIG devices at the last read.
    pub devices: Counts,
    pub seconds: f64,
    pub phase_seconds: BTreeMap<Phase, f64>,
    /// From the first stop to the last start.
    pub outage_seconds: f64,
    /// Whether the same request may succeed if it is allowed to reboot the host.
    #[serde(default)]
    pub reboot_helps: bool,
    /// When the job last changed a GPU, in microseconds since the Unix epoch.
    #[serde(default)]
    pub changed_usec: Option<u64>,
    /// Who asked for the job to end, whether or not that came in time.
    #[serde(default)]
    pub cancelled_by: Option<String>,
    /// What a self-test found. The history keeps only the last.
    #[serde(flatten)]
    pub selftest: Option<SelfTest>,
}

impl JobReport {
    /// The report of a job that has done nothing yet.
    pub fn new(id: u64, kind: JobKind, requested_by: &str) -> Self {
        Self {
            id,
            kind,
            layout: String::new(),
            requested_by: requested_by.to_owned(),
            started_usec: 0,
            result: JobResult::Unchanged,
            changed: false,
            error: None,
            rollback_error: None,
            unit_errors: Vec::new(),
            blockers: Vec::new(),
            forced: Vec::new(),
            warnings: Vec::new(),
            gpus: Vec::new(),
            names: Vec::new(),
            stopped: Vec::new(),
            started: Vec::new(),
            driver_changes: 0,
            devices: Counts::new(),
            seconds: 0.0,
            phase_seconds: BTreeMap::new(),
            outage_seconds: 0.0,
            reboot_helps: false,
            changed_usec: None,
            cancelled_by: None,
            selftest: None,
        }
    }

    pub fn exit_code(&self) -> u8 {
        match self.result {
            JobResult::Applied | JobResult::Unchanged => 0,
            JobResult::Refused => self.error.as_ref().map_or(2, |fault| fault.kind.exit_code()),
            JobResult::RolledBack if self.failed_checks() => 1,
            JobResult::RolledBack => 4,
            JobResult::RebootRequired | JobResult::Rebooting => 5,
            JobResult::Degraded | JobResult::Failed | JobResult::Interrupted | JobResult::Unknown => 6,
        }
    }

    /// Whether it is a self-test that ran to its end, and that the driver failed.
    pub fn failed_checks(&self) -> bool {
        self.selftest.is_some() && self.error.as_ref().is_some_and(|fault| fault.kind == FaultKind::Mismatch)
    }

    /// Everything that went wrong, as one fault.
    pub fn fault(&self) -> Option<Fault> {
        let kind = match self.result {
            JobResult::Degraded => FaultKind::Degraded,
            _ => self.error.as_ref()?.kind,
        };
        let causes: Vec<String> = (self.error.iter().map(Fault::to_string))
            .chain(self.rollback_error.iter().map(|fault| format!("the rollback failed too: {fault}")))
            .chain(self.unit_errors.iter().cloned())
            .collect();
        let details = Fault::combine(self.error.iter().chain(&self.rollback_error)).map(|fault| fault.details);
        Some(Fault { kind, message: causes.join("\n"), details: details.unwrap_or_default() })
    }
}
