//! How a pass ends: what to tell the cluster, and when to look again.

use std::time::Duration;

/// The reason on the Node's condition and on Events. Alerts match these names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    LayoutVerified,
    NoLayout,
    HostNotReady,
    PausingClients,
    Applying,
    Rebooting,
    GpuBusy,
    WaitingForDriver,
    DaemonUnreachable,
    AgentStopped,
    InvalidLayout,
    GpuLost,
    PodsDidNotStop,
    ApplyFailed,
    RebootRequired,
    RebootTimedOut,
    ApiError,
    OperatorDefault,
    ConflictingManager,
    /// Only on Events, like the rest.
    TaintRemoved,
    TaintForbidden,
    ValidationSkipped,
}

pub const PENDING: &str = "pending";

impl Reason {
    pub fn name(self) -> String {
        format!("{self:?}")
    }

    /// The value of `nvidia.com/mig.config.state`.
    pub fn state(self) -> &'static str {
        use Reason::*;
        match self {
            LayoutVerified => "success",
            Rebooting => "rebooting",
            PausingClients | Applying | GpuBusy | WaitingForDriver => PENDING,
            DaemonUnreachable | ApiError | AgentStopped => PENDING,
            _ => "failed",
        }
    }

    pub fn condition_status(self) -> &'static str {
        match self {
            Self::LayoutVerified => "True",
            Self::DaemonUnreachable | Self::ApiError => "Unknown",
            _ => "False",
        }
    }

    /// Publishing any other reason resumes the pods, so no way out of a change can forget to.
    pub fn keeps_pause(self) -> bool {
        matches!(self, Self::PausingClients | Self::Applying | Self::Rebooting)
    }

    pub fn is_warning(self) -> bool {
        use Reason::*;
        !matches!(self, LayoutVerified | PausingClients | Applying | Rebooting | WaitingForDriver | TaintRemoved)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Verdict {
    pub reason: Reason,
    pub message: String,
    /// When to ask the daemon again if nothing happens first.
    pub retry: Option<Duration>,
}

impl Verdict {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), retry: None }
    }

    pub fn retry_in(self, delay: Duration) -> Self {
        Self { retry: Some(delay), ..self }
    }
}
