//! What a self-test is asked for, and what it found.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Fault, FaultKind, Remedy, join};

/// What makes a request a self-test of its `gpus`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct SelfTestOptions {
    /// Also turn MIG off and on where it is on.
    pub mode: bool,
}

/// What a self-test found.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SelfTest {
    pub checks: Vec<Check>,
    pub timings: Vec<Timing>,
}

impl SelfTest {
    pub fn passed(&self) -> bool {
        self.checks.iter().all(|check| check.passed)
    }

    /// The failed checks as one fault.
    pub fn fault(&self) -> Option<Fault> {
        let failed: BTreeSet<&str> = self.checks.iter().filter(|it| !it.passed).map(|it| it.check.as_str()).collect();
        let message = format!("the driver differs from what migd expects in {}", join(&failed, ", "));
        (!self.passed()).then(|| Fault::new(FaultKind::Mismatch, message).advise(Remedy::SendReport))
    }

    /// How many changes the driver made.
    pub fn changes(&self) -> u32 {
        let is_change = |it: &&Timing| ["create-", "destroy-", "set-"].iter().any(|verb| it.call.starts_with(verb));
        self.timings.iter().filter(is_change).map(|timing| timing.count as u32).sum()
    }
}

/// A check that passed on one GPU, or one of its cases that failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    pub check: String,
    /// The GPU's index.
    pub gpu: u32,
    pub passed: bool,
    /// What was shown; or the profile and the place, and what went wrong there.
    pub detail: String,
}

/// How long one kind of driver call took.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub call: String,
    pub count: usize,
    pub min_seconds: f64,
    pub median_seconds: f64,
    pub max_seconds: f64,
}
