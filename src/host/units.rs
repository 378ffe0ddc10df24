//! The types in which the engine and a service manager speak of units.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::model::{Fault, FaultKind, Process};

/// A unit that runs, and what a stop of it ends.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RunningUnit {
    pub name: String,
    pub main_pid: Option<u32>,
    /// False where a stop ends only the main process, as with slurmd and its job steps.
    pub stop_ends_all: bool,
    /// The running units whose stop stops this one too, because it depends on them.
    pub stops_with: Vec<String>,
    /// A socket started it for one connection, so it cannot be started again.
    pub serves_one_connection: bool,
}

impl RunningUnit {
    /// A unit whose stop ends all its processes, and that no other unit's stop reaches.
    pub fn new(name: String) -> Self {
        Self { name, main_pid: None, stop_ends_all: true, stops_with: Vec::new(), serves_one_connection: false }
    }

    pub fn stop_ends(&self, process: &Process) -> bool {
        self.main_pid == Some(process.pid) || (self.stop_ends_all && process.unit.as_ref() == Some(&self.name))
    }
}

/// A unit that should run, and has failed or is restarted again and again.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FailingUnit {
    pub name: String,
    /// Whether the service manager goes on restarting it.
    pub is_looping: bool,
}

impl std::fmt::Display for FailingUnit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.name, if self.is_looping { "has failed and is being restarted" } else { "has failed" })
    }
}

/// What to do to a unit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Stop,
    Start,
    /// Starts a unit, and does not wait for it.
    QueueStart,
    /// Runs a oneshot again, whether or not it is still active.
    Restart,
    /// Restarts a `before` unit. Its result counts, so it is waited for even while starts are only queued.
    RunHook,
}

impl Verb {
    /// Takes units in start order, and returns them in the order in which to act on them.
    pub(super) fn in_order(self, units: &[String]) -> Vec<String> {
        if self == Self::Stop { units.iter().rev().cloned().collect() } else { units.to_vec() }
    }
}

/// What starts a unit when nobody asks for it by hand.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Starter {
    /// It is enabled, or a target wants it.
    Boot,
    /// A socket, a timer or a unit that depends on it.
    OtherUnit,
    Nothing,
}

/// A service that did not come up.
#[derive(Debug, Clone)]
pub struct ServiceFailure {
    /// `None` if the wait itself failed or was cancelled.
    pub unit: Option<String>,
    pub fault: Fault,
}

/// How a batch of units is waited for.
pub struct UnitWait<'a> {
    pub timeout: Duration,
    /// One unit at a time.
    pub serial: bool,
    /// Ends the wait early with a `Cancelled` fault.
    pub cancel: Option<&'a AtomicBool>,
}

impl UnitWait<'_> {
    pub(super) fn batches<'u>(&self, units: &'u [String]) -> std::slice::Chunks<'u, String> {
        units.chunks(if self.serial { 1 } else { units.len().max(1) })
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.cancel.is_some_and(|cancel| cancel.load(Ordering::SeqCst))
    }
}

/// The fault of a wait that was cancelled.
pub(super) fn cancelled() -> Fault {
    Fault::new(FaultKind::Cancelled, "the job was cancelled")
}
