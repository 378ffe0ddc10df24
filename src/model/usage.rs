//! How much each instance is used, and by whom.

use serde::{Deserialize, Serialize};

use super::{Fault, GpuRef, Holder, HostState, Lease, LostGpu, PciAddress, Placement, Process, ProfileName, Progress};

/// What the driver measures of a GPU instance, or of a GPU with MIG off. `None` is what it does not report.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    pub memory_used_mib: Option<u64>,
    /// The share of the SMs that were busy.
    pub sm_percent: Option<f64>,
    /// The share of the time in which the tensor cores worked.
    pub tensor_percent: Option<f64>,
    /// The share of the memory's bandwidth that was used.
    pub bandwidth_percent: Option<f64>,
}

/// A GPU instance, or a GPU with MIG off. The driver measures no compute instance by itself.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InstanceUsage {
    /// The GPU's index.
    pub gpu: u32,
    pub address: PciAddress,
    /// `None`, like the placement, for a whole GPU.
    pub profile: Option<ProfileName>,
    pub placement: Option<Placement>,
    /// Those of its MIG devices.
    pub uuids: Vec<String>,
    /// `None` on an integrated GPU, which shares the host's memory.
    pub memory_mib: Option<u64>,
    #[serde(flatten)]
    pub figures: Figures,
    pub users: Vec<Process>,
    /// Its services, and the pods and Slurm jobs that had it when their scheduler was last asked.
    #[serde(default)]
    pub allocated_to: Vec<Holder>,
    pub lease: Option<Lease>,
    /// The name that the layout gives it.
    #[serde(default)]
    pub name: Option<String>,
}

/// One measurement of the host.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub state: HostState,
    pub layout: Option<String>,
    pub job: Option<Progress>,
    /// When it was taken, in microseconds since the Unix epoch.
    pub read_usec: u64,
    /// Every GPU that was read, whether or not it has an instance.
    pub gpus: Vec<MeasuredGpu>,
    #[serde(default)]
    pub lost_gpus: Vec<LostGpu>,
    pub instances: Vec<InstanceUsage>,
    /// Why figures or GPUs are missing.
    pub warnings: Vec<String>,
}

/// A GPU that was read.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeasuredGpu {
    pub index: u32,
    pub address: PciAddress,
    pub uuid: String,
    #[serde(default)]
    pub supports_mig: bool,
    /// The saved layout that manages it.
    pub layout: Option<String>,
}

impl Usage {
    /// The measurement with only these GPUs; with all if none is named.
    pub fn narrowed(mut self, only: &[GpuRef]) -> Result<Self, Fault> {
        if only.is_empty() || self.gpus.is_empty() {
            return Ok(self);
        }
        let names = |device: &GpuRef, gpu: &MeasuredGpu| device.is_one_of(gpu.index, gpu.address, &gpu.uuid);
        GpuRef::require_readable(only, |device| self.gpus.iter().any(|gpu| names(device, gpu)), &self.lost_gpus)?;
        self.gpus.retain(|gpu| only.iter().any(|device| names(device, gpu)));
        self.instances.retain(|instance| self.gpus.iter().any(|gpu| gpu.address == instance.address));
        Ok(self)
    }
}
