//! The error that crosses module and process boundaries.

use serde::{Deserialize, Serialize};

use super::word_enum;

word_enum! {
    /// Why something failed. The word is also the last part of the D-Bus error name.
    FaultKind {
        InvalidArgs = "InvalidArgs",
        InvalidSettings = "InvalidSettings",
        InvalidLayout = "InvalidLayout",
        UnknownLayout = "UnknownLayout",
        DoesNotFit = "DoesNotFit",
        PlanChanged = "PlanChanged",
        Storage = "Storage",
        NoJob = "NoJob",
        InUse = "InUse",
        Busy = "Busy",
        Vetoed = "Vetoed",
        Driver = "Driver",
        /// The driver reported success, and a fresh read disagrees.
        Mismatch = "Mismatch",
        /// A unit, or the service manager itself, did not do as asked.
        Unit = "Unit",
        Cancelled = "Cancelled",
        TimedOut = "TimedOut",
        RebootRequired = "RebootRequired",
        Degraded = "Degraded",
        NoDriver = "NoDriver",
        NoDaemon = "NoDaemon",
        /// The driver refuses this process.
        NoPermission = "NoPermission",
        /// The daemon refuses the caller.
        AccessDenied = "AccessDenied",
    }
}

impl FaultKind {
    /// The exit code of a request that this fault stopped before anything changed.
    pub fn exit_code(self) -> u8 {
        use FaultKind::*;
        match self {
            InvalidArgs | InvalidSettings | InvalidLayout | UnknownLayout | DoesNotFit | PlanChanged | Storage
            | NoJob | Unit => 2,
            InUse | Busy | Vetoed => 3,
            Mismatch | Cancelled | TimedOut => 4,
            RebootRequired => 5,
            Degraded => 6,
            Driver | NoDriver | NoDaemon | NoPermission | AccessDenied => 7,
        }
    }
}

/// A failure whose message names the cause and the next step.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
}

impl Fault {
    pub fn new(kind: FaultKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Says where it happened.
    pub fn within(self, place: impl std::fmt::Display) -> Self {
        Self { kind: self.kind, message: format!("{place}: {}", self.message) }
    }
}
