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
}
