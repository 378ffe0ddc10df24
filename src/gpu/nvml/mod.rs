//! The real driver. NVML is open only in a child process, so a hang or a crash in it cannot take migd along.

mod caps;
mod change;
mod child;
mod ffi;
mod process;
mod profiles;
mod read;
mod reset;
mod root;
mod session;
mod wire;

use std::path::PathBuf;
use std::time::Duration;

pub use child::run_if_child;
use root::DriverRoot;
use session::NvmlSession;

use super::{Driver, DriverError, Session};
use crate::model::{Observation, PciAddress};

#[derive(Debug, Clone)]
pub struct NvmlDriver {
    root: DriverRoot,
    call_timeout: Duration,
    program: PathBuf,
}

impl NvmlDriver {
    pub fn new(driver_root: PathBuf, call_timeout: Duration) -> Self {
        // The running image, even after a package upgrade has replaced its file.
        Self { root: DriverRoot(driver_root), call_timeout, program: "/proc/self/exe".into() }
    }

    /// For a caller whose own `main` does not call [`run_if_child`].
    pub fn with_child_program(self, program: PathBuf) -> Self {
        Self { program, ..self }
    }
}

impl Driver for NvmlDriver {
    fn open(&self) -> Result<Box<dyn Session>, DriverError> {
        Ok(Box::new(NvmlSession::open(&self.program, &self.root, self.call_timeout)?))
    }

    fn reset(&self, gpus: &[PciAddress]) -> Result<(), DriverError> {
        reset::reset(&self.root, gpus, self.call_timeout)
    }

    fn can_reset(&self) -> Result<(), DriverError> {
        self.root.nvidia_smi().map(drop)
    }

    fn create_device_nodes(&self, observation: &Observation) -> Result<(), DriverError> {
        caps::create_nodes(&self.root, observation)
    }
}
