//! The GPUs at rest, for a command that writes them down.

use std::fs;
use std::path::Path;

use crate::api::Client;
use crate::model::{Fault, FaultKind, Gpu, HostState, LostGpu, PciAddress, Remedy};

/// One read of the GPUs, while no job changes them.
pub struct Snapshot {
    /// Without the leased instances, which are no part of a layout and nobody else's to use.
    pub gpus: Vec<Gpu>,
    /// The GPUs that have a pool.
    pub pools: Vec<PciAddress>,
    pub lost: Vec<LostGpu>,
}

impl Snapshot {
    /// Reads the GPUs, unless a job is changing them: half a layout would mislead whoever keeps it.
    pub async fn take(client: &dyn Client) -> Result<Self, Fault> {
        let status = client.status().await?;
        if status.state == HostState::Applying && !status.stable {
            return Err(Fault::new(FaultKind::Busy, "a job is changing the GPUs").advise(Remedy::Wait));
        }
        if status.driver_version.is_none() {
            // With no layout chosen, a missing driver is only a warning in the status.
            return Err(Fault::new(FaultKind::NoDriver, [status.problems, status.warnings].concat().join("\n")));
        }
        let pools = status.gpus.iter().filter(|each| each.on_demand).map(|each| each.gpu.address).collect();
        let gpus = status.gpus.iter().map(|each| each.gpu.without_leases()).collect();
        Ok(Self { gpus, pools, lost: status.lost_gpus })
    }

    /// Every GPU, for a file that promises to hold them all.
    pub fn complete(self) -> Result<Vec<Gpu>, Fault> {
        match self.lost.first() {
            Some(lost) => Err(Fault::new(FaultKind::Driver, lost.to_string())),
            None => Ok(self.gpus),
        }
    }

    /// A warning for each GPU that is left out.
    pub fn warnings(&self) -> Vec<String> {
        self.lost.iter().map(|lost| format!("{lost}; it is left out")).collect()
    }
}

/// Writes a file that the user named.
pub fn write_output(path: &Path, text: &str) -> Result<(), Fault> {
    fs::write(path, text).map_err(|error| {
        let message = format!("cannot write {}: {error}; check its folder and permissions", path.display());
        Fault::new(FaultKind::Storage, message)
    })
}
