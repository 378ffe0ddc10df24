//! How the searches judge an arrangement.

/// What an arrangement preserves, in order of importance. More is better.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kept {
    /// Devices whose holders no job may stop. An arrangement that loses one is refused.
    pub busy: usize,
    pub running_services: usize,
    /// Names that keep their instance.
    pub names: usize,
    pub gpu_instances: usize,
    pub compute_instances: usize,
    /// Instances that lie where they were saved.
    pub hints: usize,
}

impl Kept {
    pub fn plus(self, other: Self) -> Self {
        Self {
            busy: self.busy + other.busy,
            running_services: self.running_services + other.running_services,
            names: self.names + other.names,
            gpu_instances: self.gpu_instances + other.gpu_instances,
            compute_instances: self.compute_instances + other.compute_instances,
            hints: self.hints + other.hints,
        }
    }
}
