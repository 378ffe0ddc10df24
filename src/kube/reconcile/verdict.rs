//! How a pass ends: what to tell the cluster, and when to look again.

use std::time::Duration;

/// The reason on the Node's condition and on Events. Alerts match these names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
pub enum Reason {
    LayoutVerified,
    NoLayout,
    HostNotReady,
    WaitingForSlot,
    RolloutHalted,
    Draining,
    PausingClients,
    Applying,
    Rebooting,
    WaitingForPlugin,
    GpuBusy,
    WaitingForDriver,
    DriverUpgrade,
    DaemonUnreachable,
    AgentStopped,
    InvalidLayout,
    GpuLost,
    UnknownPlugin,
    DrainTimedOut,
    PodsDidNotStop,
    ApplyFailed,
    RebootRequired,
    RebootTimedOut,
    DevicesNotAdvertised,
    LeaseAdvertised,
    ApiError,
    OperatorDefault,
    ConflictingManager,
    ConflictingDraDriver,
    // These appear only on Events.
    TaintRemoved,
    TaintForbidden,
    ValidationSkipped,
    PluginNotRestarted,
    PodEvicted,
}

pub const PENDING: &str = "pending";

impl Reason {
    /// The value of `nvidia.com/mig.config.state`.
    pub fn state(self) -> &'static str {
        use Reason::*;
        match self {
            LayoutVerified => "success",
            Rebooting => "rebooting",
            WaitingForSlot | RolloutHalted | Draining | PausingClients | Applying | WaitingForPlugin => PENDING,
            GpuBusy | WaitingForDriver | DriverUpgrade => PENDING,
            DaemonUnreachable | ApiError | AgentStopped => PENDING,
            _ => "failed",
        }
    }

    pub fn condition_status(self) -> &'static str {
        match self {
            Self::LayoutVerified => "True",
            _ if self.is_state_unknown() => "Unknown",
            _ => "False",
        }
    }

    /// Whether the agent cannot use the daemon or the API server, and so cannot tell the node's state.
    pub fn is_state_unknown(self) -> bool {
        matches!(self, Self::DaemonUnreachable | Self::ApiError)
    }

    /// Whether the GPUs hold the layout, and at most the plugin has yet to advertise it.
    pub fn holds_layout(self) -> bool {
        matches!(self, Self::LayoutVerified | Self::WaitingForPlugin)
    }

    /// Whether the pods stay paused. Publishing any other reason resumes them, so no code path can leave them paused by
    /// mistake.
    pub fn keeps_pause(self) -> bool {
        matches!(self, Self::PausingClients | Self::Applying | Self::Rebooting)
    }

    /// Whether the cordon's record stays. Under any other reason, the cordon goes as soon as that is safe.
    pub fn keeps_cordon(self) -> bool {
        self.keeps_pause() || matches!(self, Self::Draining | Self::WaitingForPlugin)
    }

    /// Whether it means that a change has failed, and so counts towards halting a rollout.
    pub fn is_failed_change(self) -> bool {
        use Reason::*;
        matches!(self, GpuLost | DrainTimedOut | PodsDidNotStop | ApplyFailed)
            || matches!(self, RebootRequired | RebootTimedOut | DevicesNotAdvertised)
    }

    pub fn is_warning(self) -> bool {
        use Reason::*;
        let is_routine = matches!(self, LayoutVerified | WaitingForSlot | WaitingForDriver | DriverUpgrade);
        !(is_routine || self.keeps_cordon() || matches!(self, TaintRemoved | PodEvicted))
    }
}

/// The outcome of a pass.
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

    pub fn verified(layout: &str) -> Self {
        Self::new(Reason::LayoutVerified, format!("the GPUs hold layout {layout}"))
    }

    pub fn stopped() -> Self {
        Self::new(Reason::AgentStopped, "the agent was stopped before the change was complete")
    }

    /// Makes the next pass due after `delay` at the latest.
    pub fn retry_in(self, delay: Duration) -> Self {
        Self { retry: Some(self.retry.map_or(delay, |earlier| earlier.min(delay))), ..self }
    }
}
