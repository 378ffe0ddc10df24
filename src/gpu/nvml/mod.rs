//! The real driver. NVML is open only in a child process, so that migd survives a hang or a crash in it.

mod access;
mod caps;
mod change;
mod child;
mod connection;
mod containers;
mod ffi;
mod hangs;
mod lost;
mod process;
mod profiles;
mod read;
mod reset;
mod root;
mod session;
mod sockets;
mod usage;
mod users;
mod wire;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use access::Guard;
pub use child::run_if_child;
use connection::Launcher;
use hangs::Hangs;
use root::DriverRoot;
use session::NvmlSession;

use super::{Driver, DriverError, Session};
use crate::device_filter::FilterError;
use crate::model::{Access, Fault, Gpu, GpuInstance, GuardedGpu, Observation, PciAddress};

/// The driver that calls NVML. It remembers which GPUs hang, so keep one for as long as the settings stay the same.
#[derive(Debug, Clone)]
pub struct NvmlDriver {
    launcher: Launcher,
    hangs: Hangs,
    /// `None` unless this process is the one that decides who may open the host's devices.
    guard: Option<Arc<Guard>>,
}

impl NvmlDriver {
    pub fn new(driver_root: PathBuf, call_timeout: Duration) -> Self {
        // The running image, even after a package upgrade has replaced its file.
        let program = "/proc/self/exe".into();
        Self {
            launcher: Launcher {
                program,
                root: DriverRoot(driver_root),
                timeout: call_timeout,
                host_proc: None,
                stop: None,
            },
            hangs: Hangs::default(),
            guard: None,
        }
    }

    /// Lets the driver put a device filter on the root cgroup. Without this it never touches one, and guards no pool.
    pub fn guarding_the_host(self) -> Self {
        Self { guard: Some(Arc::default()), ..self }
    }

    /// Finds processes in the host's `/proc`. This is for a daemon in a PID namespace of its own, from which the kernel
    /// module hides the host's processes.
    pub fn with_host_proc(self, host_proc: PathBuf) -> Self {
        Self { launcher: Launcher { host_proc: Some(host_proc), ..self.launcher }, ..self }
    }

    /// Runs another program as the child. This is for a caller whose own `main` does not call [`run_if_child`].
    pub fn with_child_program(self, program: PathBuf) -> Self {
        Self { launcher: Launcher { program, ..self.launcher }, ..self }
    }
}

impl Driver for NvmlDriver {
    fn open(&self) -> Result<Box<dyn Session>, DriverError> {
        Ok(Box::new(NvmlSession::open(self.launcher.clone(), self.hangs.clone())?))
    }

    fn open_until(&self, stop: Arc<AtomicBool>) -> Result<Box<dyn Session>, DriverError> {
        let launcher = Launcher { stop: Some(stop), ..self.launcher.clone() };
        Ok(Box::new(NvmlSession::open(launcher, self.hangs.clone())?))
    }

    fn reset(&self, gpus: &[PciAddress]) -> Result<(), DriverError> {
        reset::reset(&self.launcher.root, gpus, self.launcher.timeout)
    }

    fn can_reset(&self) -> Result<(), DriverError> {
        self.launcher.root.nvidia_smi().map(drop)
    }

    fn create_device_nodes(&self, observation: &Observation) -> Result<(), DriverError> {
        caps::create_nodes(&self.launcher.root, observation)
    }

    fn create_instance_nodes(&self, gpu: &Gpu, instance: &GpuInstance) -> Result<(), DriverError> {
        let root = &self.launcher.root;
        caps::create_all(root, &caps::nodes_of(&root.proc(), gpu, instance))
    }

    fn enforce_access(&self, access: &Access) -> Result<(), Fault> {
        match &self.guard {
            Some(guard) => guard.enforce(&self.launcher.root, access),
            None if access.pools.is_empty() => Ok(()),
            None => Err(FilterError::NotTheHost.into()),
        }
    }

    fn check_access(&self, pools: &[GuardedGpu]) -> Result<(), Fault> {
        self.guard.as_ref().ok_or(FilterError::NotTheHost)?.check(&self.launcher.root, pools)
    }

    fn admits_containers(&self) -> bool {
        self.guard.is_some()
    }

    fn device_node(&self, name: &str) -> Option<PathBuf> {
        Some(self.launcher.root.dev().join(name)).filter(|node| node.exists())
    }

    fn graphics_nodes(&self, gpu: PciAddress) -> Vec<String> {
        containers::graphics_nodes(gpu)
    }

    fn generate_cdi_spec(&self) -> Option<String> {
        containers::generate_spec(&self.launcher.root, self.launcher.timeout)
    }
}
