//! Layouts, each with what it means on the simulator. The product's verifier has no say here.

use migd::gpu::sim::machine::Gpu;

pub struct Goal {
    pub layout: &'static str,
    /// Each device as the slices of its GPU instance and its own, in order. `None` is MIG off.
    devices: Option<&'static [(u32, u32)]>,
    /// The compute slices that a board needs for it.
    needs: u32,
}

pub const GOALS: &[Goal] = &[
    Goal { layout: "all-disabled", devices: None, needs: 0 },
    Goal { layout: "all-enabled", devices: Some(&[]), needs: 0 },
    Goal { layout: "1g", devices: Some(&[(1, 1)]), needs: 1 },
    Goal { layout: "2g", devices: Some(&[(2, 2)]), needs: 2 },
    Goal { layout: "2g,1g:2", devices: Some(&[(1, 1), (1, 1), (2, 2)]), needs: 4 },
    Goal { layout: "1c.2g:2", devices: Some(&[(2, 1), (2, 1)]), needs: 2 },
    Goal { layout: "4g", devices: Some(&[(4, 4)]), needs: 4 },
    Goal { layout: "2c.4g,1c.4g", devices: Some(&[(4, 1), (4, 2)]), needs: 4 },
    Goal { layout: "4g,1g", devices: Some(&[(1, 1), (4, 4)]), needs: 5 },
];

impl Goal {
    pub fn named(layout: &str) -> &'static Self {
        GOALS.iter().find(|goal| goal.layout == layout).unwrap()
    }

    pub fn fits(&self, gpu: &Gpu) -> bool {
        gpu.table().iter().any(|profile| profile.slices >= self.needs)
    }

    /// Leaves out the pending mode, which a parked job holds on purpose.
    pub fn is_on(&self, gpu: &Gpu) -> bool {
        let mut devices = Vec::new();
        for instance in &gpu.instances {
            let slices = gpu.profile(instance.profile_id).unwrap().slices;
            devices.extend(instance.compute.iter().map(|compute| (slices, compute.slices)));
            devices.extend(instance.compute.is_empty().then_some((slices, 0)));
        }
        devices.sort_unstable();
        gpu.enabled.then_some(&devices[..]) == self.devices
    }
}
