//! How the host stands.

use serde::{Deserialize, Serialize};

use super::{Counts, Gpu, JobReport, LostGpu, Progress, word_enum};

word_enum! {
    HostState {
        Unmanaged = "unmanaged",
        Ready = "ready",
        Applying = "applying",
        Drifted = "drifted",
        RebootRequired = "reboot-required",
        NoDriver = "no-driver",
        Degraded = "degraded",
        Failed = "failed",
    }
}

impl HostState {
    pub fn is_healthy(self) -> bool {
        matches!(self, Self::Ready | Self::Unmanaged)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub state: HostState,
    /// The name last saved.
    pub layout: Option<String>,
    /// Why the state is not healthy.
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
    /// `None` if the driver could not be read.
    pub driver_version: Option<String>,
    pub gpus: Vec<GpuStatus>,
    pub lost_gpus: Vec<LostGpu>,
    pub job: Option<Progress>,
    pub last_job: Option<JobReport>,
}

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
}

word_enum! {
    Severity { Ok = "ok", Warning = "warning", Error = "error", }
}

/// One result of `migctl doctor`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub severity: Severity,
    pub message: String,
    pub remedy: Option<String>,
}

impl Finding {
    pub fn ok(check: &str, message: impl Into<String>) -> Self {
        Self { check: check.to_owned(), severity: Severity::Ok, message: message.into(), remedy: None }
    }

    pub fn warning(check: &str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, remedy: Some(remedy.into()), ..Self::ok(check, message) }
    }

    pub fn error(check: &str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { severity: Severity::Error, ..Self::warning(check, message, remedy) }
    }
}
