//! A process's share of memory and compute.

use serde::{Deserialize, Serialize};

/// What one process takes of its instance.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Load {
    pub memory_mib: u64,
    /// In percent, like the next two.
    pub sm: u32,
    pub tensor: u32,
    pub bandwidth: u32,
}

impl Default for Load {
    fn default() -> Self {
        Self { memory_mib: 1024, sm: 80, tensor: 40, bandwidth: 25 }
    }
}

impl Load {
    pub(super) const IDLE: Self = Self { memory_mib: 0, sm: 0, tensor: 0, bandwidth: 0 };

    pub(super) fn plus(self, other: Self) -> Self {
        let share = |of: fn(Self) -> u32| of(self).saturating_add(of(other)).min(100);
        Self {
            memory_mib: self.memory_mib.saturating_add(other.memory_mib),
            sm: share(|it| it.sm),
            tensor: share(|it| it.tensor),
            bandwidth: share(|it| it.bandwidth),
        }
    }
}
