//! The parts of an engine, for real GPUs and for simulated ones.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::engine::{ConfigFolder, Parts};
use crate::gpu::Driver;
use crate::gpu::nvml::NvmlDriver;
use crate::gpu::sim::SimDriver;
use crate::host::{Host, Simulated};
use crate::model::{Fault, FaultKind, Settings};
use crate::store::{Paths, RealDisk, Store};

pub fn real(root: &Path, paths: Paths, host: Arc<dyn Host>, defaults: Settings) -> Parts {
    Parts {
        driver: Box::new(|settings| {
            Arc::new(NvmlDriver::new(settings.driver_root.clone(), settings.timeouts.driver_call))
        }),
        host,
        store: Store::new(Arc::new(RealDisk), paths),
        sources: Box::new(ConfigFolder { path: root.join("etc/migd"), defaults }),
    }
}

pub fn simulated(spec: &str, root: &Path) -> Result<Parts, Fault> {
    let driver: Arc<dyn Driver> = Arc::new(SimDriver::persistent(spec, &root.join("gpus.json"))?);
    let parts = real(root, Paths::under(root), Arc::new(Simulated), Settings::default());
    Ok(Parts { driver: Box::new(move |_| driver.clone()), ..parts })
}

/// Each set of simulated GPUs is a host of its own, in the user's state folder.
pub fn simulation_root(spec: &str) -> Result<PathBuf, Fault> {
    let configured = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    // A system service has no home, and systemd names its folder.
    let configured = configured.or_else(|| std::env::var_os("STATE_DIRECTORY").map(PathBuf::from));
    let state = configured.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    let state =
        state.ok_or_else(|| Fault::new(FaultKind::Storage, "there is no folder for the simulation; set HOME"))?;
    let name = spec.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    Ok(state.join("migd/simulate").join(name))
}
