//! Faults that a test plants in the driver.

use serde::{Deserialize, Serialize};

use super::code::Code;

/// A point at which a fault can strike.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Call {
    /// Any of the next five.
    Change,
    SetMode,
    CreateGi,
    DestroyGi,
    CreateCi,
    DestroyCi,
    Reset,
    Init,
    Shutdown,
    /// This and `GetMode` happen once for each GPU in a read.
    GetHandle,
    GetMode,
    /// Three times for each GPU in a read, through the library only.
    ListProcesses,
    /// Twice for each instance that is measured, through the library only.
    Sample,
}

impl Call {
    pub fn is_change(self) -> bool {
        matches!(self, Self::SetMode | Self::CreateGi | Self::DestroyGi | Self::CreateCi | Self::DestroyCi)
    }
}

/// What a fault does to a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    Code(Code),
    /// Reports success and does nothing.
    Ignore,
    /// Runs as if a poller, which no list shows, had the GPU open just then.
    Held,
    Hang,
    Crash,
    /// Waits until `Machine::paused` is cleared, then goes on.
    Pause,
}

/// A planted fault, and how often it has struck.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trap {
    pub call: Call,
    pub effect: Effect,
    /// Only calls on this GPU count.
    pub slot: Option<u32>,
    /// The first matching call that it strikes, counted from 1 and from when it was planted.
    pub nth: u32,
    /// `None` is for ever.
    pub times: Option<u32>,
    /// Strikes once the change has been made.
    pub after: bool,
    pub seen: u32,
    pub fired: u32,
}

impl Trap {
    /// Strikes the next such call, once.
    pub fn new(call: Call, effect: Effect) -> Self {
        Self { call, effect, slot: None, nth: 1, times: Some(1), after: false, seen: 0, fired: 0 }
    }

    pub(super) fn watches(&self, call: Call, slot: Option<u32>) -> bool {
        (self.call == call || (self.call == Call::Change && call.is_change()))
            && (self.slot.is_none() || self.slot == slot)
            && self.times.is_none_or(|times| self.fired < times)
    }
}
