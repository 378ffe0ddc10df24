//! Wiring: picks the driver, the host and the store's paths for each program.

mod connector;
mod daemon_main;
mod generator_main;
mod init;
mod runtime;
mod slurm_main;
mod wiring;

use std::process::ExitCode;

use crate::{cli, gpu};
use connector::Connections;
pub use daemon_main::migd;
use runtime::block_on;

pub fn migctl() -> ExitCode {
    gpu::nvml::run_if_child().unwrap_or_else(|| block_on(cli::run(&Connections)))
}

#[cfg(feature = "kubernetes")]
pub fn node_agent() -> ExitCode {
    block_on(crate::kube::run(&connector::DaemonOnly))
}
