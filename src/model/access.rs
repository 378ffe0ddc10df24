//! Who may open the devices of the pools.

use super::{Gpu, GpuInstance};

/// The whole state of access. A pool's devices are closed to all but root and NVIDIA's services, except as `openings` say.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Access {
    /// With none, nothing is guarded.
    pub pools: Vec<GuardedGpu>,
    pub openings: Vec<Opening>,
}

/// A GPU that has a pool. Every instance that it could have is guarded, whether or not that exists.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GuardedGpu {
    pub gpu_minor: u32,
    /// Whether MIG is off, so that `/dev/nvidiaN` itself is guarded.
    pub is_whole: bool,
    /// The minors of the fixed instances beside the pool, which stay open to all.
    pub open_cap_minors: Vec<u32>,
}

/// The devices that one lease opens to its owner. One with no minors keeps the lease's containers admitted while its
/// devices are away.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Opening {
    pub lease: u64,
    pub name: Option<String>,
    /// The Slurm job that it is for.
    pub job: Option<u32>,
    pub uid: u32,
    /// The owner's name, by which `/etc/subuid` lists their subordinate uids. Looking it up could block on the network.
    pub user: String,
    pub cap_minors: Vec<u32>,
    /// The GPUs that it has whole.
    pub gpu_minors: Vec<u32>,
}

impl GuardedGpu {
    /// A pool's GPU as it was read. `None` if the driver gives it no device node.
    pub fn of(gpu: &Gpu, is_fixed: impl Fn(&GpuInstance) -> bool) -> Option<Self> {
        let fixed = gpu.instances().filter(|instance| is_fixed(instance));
        Some(Self {
            gpu_minor: gpu.minor?,
            is_whole: gpu.mig.as_ref().is_none_or(|mig| !mig.enabled),
            open_cap_minors: fixed.flat_map(cap_minors).collect(),
        })
    }
}

fn cap_minors(instance: &GpuInstance) -> impl Iterator<Item = u32> {
    instance.cap_minor.into_iter().chain(instance.compute.iter().filter_map(|compute| compute.cap_minor))
}
