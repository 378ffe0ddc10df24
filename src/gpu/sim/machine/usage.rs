//! What the processes on a GPU take of it.

use serde::{Deserialize, Serialize};

use super::gpu::HOPPER;
use super::{Gpu, Machine, Quirk};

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
    const IDLE: Self = Self { memory_mib: 0, sm: 0, tensor: 0, bandwidth: 0 };

    fn plus(self, other: Self) -> Self {
        let share = |of: fn(Self) -> u32| of(self).saturating_add(of(other)).min(100);
        Self {
            memory_mib: self.memory_mib.saturating_add(other.memory_mib),
            sm: share(|it| it.sm),
            tensor: share(|it| it.tensor),
            bandwidth: share(|it| it.bandwidth),
        }
    }
}

impl Machine {
    /// Whether the driver offers GPM for this GPU.
    pub fn has_counters(&self, gpu: &Gpu) -> bool {
        gpu.architecture >= HOPPER && self.host.branch() >= 520
    }

    /// Whether the counters of a GPU instance, or of the whole GPU, can be sampled.
    pub fn can_sample(&self, gpu: &Gpu, instance: Option<u32>) -> bool {
        self.has_counters(gpu) && !(instance.is_some() && gpu.has(Quirk::HidesInstanceCounters))
    }

    /// The load on the GPU instance with this id, or on the whole GPU.
    pub fn load(&self, gpu: &Gpu, instance: Option<u32>) -> Load {
        let users = self.users.iter().filter(|user| user.slot == gpu.slot && user.kind.is_listed());
        let users = users.filter(|user| instance.is_none() || user.on.map(|(id, _)| id) == instance);
        users.map(|user| user.load).fold(Load::IDLE, Load::plus)
    }
}
