//! Sets of instances, as both the hardware and a layout describe them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ProfileName;

/// MIG devices by profile. No count is zero.
pub type Counts = BTreeMap<ProfileName, u32>;

/// A GPU instance without the ids that the driver hands out.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PlacedInstance {
    pub profile: ProfileName,
    pub start: u32,
    /// The slices of each compute instance, widest first.
    pub compute: Vec<u32>,
    /// The `NVML_COMPUTE_INSTANCE_PROFILE_*` constant of its only compute instance, where that is not the usual one of
    /// its width. There are two of 7 slices, of which one is tuned for NVLink, and two of 1 slice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compute_profile: Option<u32>,
}

impl PlacedInstance {
    /// An instance whose compute instances have the usual profiles.
    pub fn new(profile: ProfileName, start: u32, compute: Vec<u32>) -> Self {
        Self { profile, start, compute, compute_profile: None }
    }
}
