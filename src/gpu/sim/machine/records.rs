//! The kinds of change, and the record of them.

use serde::{Deserialize, Serialize};

use super::code::Code;
use super::faults::Call;

/// A call that changes a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    SetMode(bool),
    /// The placement is a start and a size.
    CreateGi {
        profile_id: u32,
        placement: Option<(u32, u32)>,
    },
    DestroyGi {
        gi: u32,
    },
    CreateCi {
        gi: u32,
        profile_id: u32,
    },
    DestroyCi {
        gi: u32,
        ci: u32,
    },
    Reset,
}

impl Change {
    pub fn call(self) -> Call {
        match self {
            Self::SetMode(_) => Call::SetMode,
            Self::CreateGi { .. } => Call::CreateGi,
            Self::DestroyGi { .. } => Call::DestroyGi,
            Self::CreateCi { .. } => Call::CreateCi,
            Self::DestroyCi { .. } => Call::DestroyCi,
            Self::Reset => Call::Reset,
        }
    }
}

/// How often things have happened to the machine.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub sessions: u64,
    /// Mode, create and destroy calls, refused ones included.
    pub changes: u64,
    /// GPU instances destroyed.
    pub destroys: u64,
    pub compute_destroys: u64,
    /// Resets tried, one for each GPU.
    pub resets: u64,
    pub reboots: u64,
    /// Inits that failed the version check. The real kernel module logs five lines for each.
    #[serde(default)]
    pub mismatches: u64,
}

/// One change or reset.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub call: Call,
    pub gpu: usize,
    pub address: String,
    /// Of the GPU instance.
    pub profile: Option<String>,
    pub start: Option<u32>,
    pub code: Code,
    /// Seconds on the store's clock.
    pub started: f64,
    pub ended: f64,
}
