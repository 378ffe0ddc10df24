//! What the engine needs of a driver.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{
    Access, Fault, FaultKind, Figures, Gpu, GpuInstance, GuardedGpu, Observation, PciAddress, Remedy, Step,
};

/// The time between two samples of the performance counters. NVML asks for more than 100 ms.
pub const SAMPLE_WINDOW: Duration = Duration::from_millis(110);

/// The figures of each GPU instance by its id, or under `None` those of a GPU with MIG off.
pub type Measurements = Vec<(Option<u32>, Figures)>;

/// A way to the GPUs. It holds no GPU handle itself: only a [`Session`] does.
pub trait Driver: Send + Sync {
    fn open(&self) -> Result<Box<dyn Session>, DriverError>;

    /// A session that only reads, and ends as soon as `stop` is set. A driver whose calls can be slow ends it in the
    /// middle of one.
    fn open_until(&self, _stop: Arc<AtomicBool>) -> Result<Box<dyn Session>, DriverError> {
        self.open()
    }

    /// Resets the GPUs. No session may be open. Success proves nothing: read the mode back.
    fn reset(&self, gpus: &[PciAddress]) -> Result<(), DriverError>;

    /// Whether a reset can be tried at all. Touches no GPU.
    fn can_reset(&self) -> Result<(), DriverError>;

    /// Makes the missing `/dev/nvidia-caps` nodes of the observed instances. Opens no session.
    fn create_device_nodes(&self, observation: &Observation) -> Result<(), DriverError>;

    /// Makes the missing `/dev/nvidia-caps` nodes of one new instance. Opens no session.
    fn create_instance_nodes(&self, _gpu: &Gpu, _instance: &GpuInstance) -> Result<(), DriverError> {
        Ok(())
    }

    /// Makes exactly this access true, for every process of the host and also after this one has ended. Opens no
    /// session. A driver without device nodes has nothing to guard.
    fn enforce_access(&self, _access: &Access) -> Result<(), Fault> {
        Ok(())
    }

    /// Asks the kernel whether a user with no lease can open what `pools` guard, and what they leave open.
    fn check_access(&self, _pools: &[GuardedGpu]) -> Result<(), Fault> {
        Ok(())
    }

    /// Whether a container has to be admitted to its lease by `migd --admit-container`.
    fn admits_containers(&self) -> bool {
        false
    }

    /// Where the host has a node of the driver, given its name under `/dev`, if it has it.
    fn device_node(&self, name: &str) -> Option<PathBuf>;

    /// The names under `/dev` that a GPU's nodes for graphics may have.
    fn graphics_nodes(&self, _gpu: PciAddress) -> Vec<String> {
        Vec::new()
    }

    /// A new CDI spec from the NVIDIA Container Toolkit, as JSON, if the host has that and it works.
    fn generate_cdi_spec(&self) -> Option<String> {
        None
    }
}

/// One use of the driver. When the drop returns, every handle is closed.
pub trait Session: Send {
    /// A fresh read of every GPU. One whose read fails, hangs or crashes is listed as lost and is no error.
    ///
    /// A GPU that has hung may stay lost until the next session.
    fn observe(&mut self) -> Result<Observation, DriverError>;

    /// A fresh read of one GPU, which touches no other. One that [`Self::observe`] would list as lost is `GpuLost`.
    fn observe_gpu(&mut self, address: PciAddress) -> Result<Gpu, DriverError>;

    /// Takes a first sample of a GPU's performance counters. Says whether the driver offers any.
    fn sample(&mut self, gpu: PciAddress) -> Result<bool, DriverError>;

    /// A GPU's memory in use now, and its utilisation since the sample, which must be [`SAMPLE_WINDOW`] old.
    fn measure(&mut self, gpu: PciAddress) -> Result<Measurements, DriverError>;

    /// How far a GPU has got in registering with the NVLink fabric.
    fn fabric(&mut self, gpu: PciAddress) -> Result<Fabric, DriverError>;

    /// Makes one change. A mode that is left pending is a success, unless the GPU was in use.
    fn change(&mut self, gpu: PciAddress, step: &Step) -> Result<(), DriverError>;

    /// Makes one change, and runs `meanwhile` as the driver starts on it. That may not run if the driver is not asked.
    fn change_while(&mut self, gpu: PciAddress, step: &Step, meanwhile: &mut dyn FnMut()) -> Result<(), DriverError> {
        meanwhile();
        self.change(gpu, step)
    }
}

/// A GPU's registration with Fabric Manager, which GPUs on an NVSwitch have from Hopper on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fabric {
    /// The GPU has no fabric, or its driver tells of none.
    Absent,
    /// It has not started, or is under way. CUDA does not start on the GPU until it has ended.
    Registering,
    Registered,
    /// It has ended with this NVML code. The GPU works, without peer-to-peer over NVLink.
    Failed(u32),
}

/// Why a driver call failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DriverErrorKind {
    /// No library, or no kernel module.
    NotLoaded,
    /// The library and the kernel module differ in version. Each try writes five lines to the kernel log.
    VersionMismatch,
    NoPermission,
    InUse,
    Unsupported,
    GpuLost,
    /// The call missed its deadline or its process died. The session is over, and the change may have been made.
    SessionLost,
    Other,
}

/// A driver call that failed. The message names the call, the driver's answer and the next step.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct DriverError {
    pub kind: DriverErrorKind,
    pub message: String,
}

impl From<DriverError> for Fault {
    fn from(error: DriverError) -> Self {
        let kind = match error.kind {
            DriverErrorKind::NotLoaded => FaultKind::NoDriver,
            DriverErrorKind::VersionMismatch => {
                return Fault::new(FaultKind::NoDriver, error.message).with_remedy(Remedy::ReloadDriver);
            }
            DriverErrorKind::NoPermission => FaultKind::NoPermission,
            DriverErrorKind::InUse => FaultKind::InUse,
            _ => FaultKind::Driver,
        };
        Fault::new(kind, error.message)
    }
}
