//! Who has used how much of the pools.

use serde::{Deserialize, Serialize};

/// The use of the pools in a period.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Accounting {
    pub since_usec: u64,
    pub until_usec: u64,
    /// The largest use first.
    pub users: Vec<UserUsage>,
    /// The files that could not be read, and whose days are therefore missing.
    pub warnings: Vec<String>,
}

/// One user's use of the pools.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UserUsage {
    pub user: String,
    /// Each lease's share of a GPU, times the hours for which it was held in the period.
    pub gpu_hours: f64,
    /// The leases that began in the period.
    pub leases: u64,
    pub mean_wait_seconds: f64,
}
