//! The parts of an engine, for real GPUs and for simulated ones.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use crate::config::EmptyFiles;
use crate::engine::{ConfigFolder, DriverFactory, Parts};
use crate::gpu::Driver;
use crate::gpu::nvml::NvmlDriver;
use crate::gpu::sim::SimDriver;
use crate::host::systemd::SystemdHost;
use crate::host::{Host, Simulated};
use crate::model::{Fault, FaultKind, Settings};
use crate::scheduler;
use crate::store::{Paths, RealDisk, Store};

/// An engine on the host's own driver. It may filter the host's devices only with the host's own files and systemd.
pub fn real(root: &Path, paths: Paths, host: Arc<dyn Host>, defaults: Settings) -> Parts {
    let is_the_hosts_own = root == Path::new("/") && host.binds_units() && SystemdHost::is_running();
    Parts {
        driver: nvml(if is_the_hosts_own { NvmlDriver::guarding_the_host } else { |driver| driver }),
        host,
        sources: Box::new(ConfigFolder::new(root, &paths, defaults, EmptyFiles::Broken)),
        schedulers: scheduler::all(root),
        store: Store::new(Arc::new(RealDisk), paths),
    }
}

/// The store under `root`, for a step that needs no engine.
pub fn store(root: &Path) -> Store {
    Store::new(Arc::new(RealDisk), Paths::under(root))
}

/// Makes NVML drivers through `adjust`. A driver remembers which GPUs hang, so it is kept until its settings change.
pub fn nvml(adjust: fn(NvmlDriver) -> NvmlDriver) -> DriverFactory {
    let kept = Mutex::new(None);
    Box::new(move |settings| {
        let (root, timeout) = (&settings.driver_root, settings.timeouts.driver_call);
        let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
        kept.take_if(|(own_root, own_timeout, _)| own_root != root || *own_timeout != timeout);
        let new = || (root.clone(), timeout, Arc::new(adjust(NvmlDriver::new(root.clone(), timeout))));
        kept.get_or_insert_with(new).2.clone()
    })
}

/// An engine on simulated GPUs, with all its files under `root`.
pub fn simulated(spec: &str, root: &Path) -> Result<Parts, Fault> {
    let driver: Arc<dyn Driver> = Arc::new(SimDriver::persistent(spec, &root.join("gpus.json"))?);
    let parts = real(root, Paths::under(root), Arc::new(Simulated), Settings::default());
    Ok(Parts { driver: Box::new(move |_| driver.clone()), schedulers: Vec::new(), ..parts })
}

/// The folder for a simulated host's files. Each set of GPUs has its own, in the user's state folder.
pub fn simulation_root(spec: &str) -> Result<PathBuf, Fault> {
    let configured = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    // A system service has no home, and systemd names its folder.
    let configured = configured.or_else(|| std::env::var_os("STATE_DIRECTORY").map(PathBuf::from));
    let state = configured.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    let state =
        state.ok_or_else(|| Fault::new(FaultKind::Storage, "there is no folder for the simulation; set HOME"))?;
    // A report's folder is named after the host that it describes, because its path may later hold another report.
    let name = if spec.starts_with('@') { SimDriver::identity(spec)? } else { spec.to_ascii_lowercase() };
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    Ok(state.join("migd/simulate").join(name))
}
