//! What a self-test found.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SelfTest {
    pub checks: Vec<Check>,
    pub timings: Vec<Timing>,
}

impl SelfTest {
    pub fn passed(&self) -> bool {
        self.checks.iter().all(|check| check.passed)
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
