//! The one word for how a host stands.

use super::word_enum;

word_enum! {
    /// The state of a host. docs/failures.md explains each.
    open HostState {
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
