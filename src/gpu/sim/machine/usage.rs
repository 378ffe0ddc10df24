//! What the processes on a GPU take of it.

use super::gpu::HOPPER;
use super::{Gpu, Load, Machine, Quirk};

impl Machine {
    /// Whether the driver offers GPM for this GPU.
    pub fn has_counters(&self, gpu: &Gpu) -> bool {
        gpu.architecture >= HOPPER && self.host.branch() >= 520
    }

    /// Whether a GPU has registered with the fabric, which it has while Fabric Manager runs. `None` if it has no fabric.
    pub fn is_registered(&self, gpu: &Gpu) -> Option<bool> {
        let has_manager = self.users.iter().any(|user| user.kind == super::UserKind::FabricManager);
        (self.host.nvswitch && gpu.architecture >= HOPPER).then_some(has_manager)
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
