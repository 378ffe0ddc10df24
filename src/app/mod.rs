//! Wiring: picks the driver, the host and the store's paths for each program.

mod connector;
mod daemon_main;
mod init;
mod wiring;

use std::process::ExitCode;

use crate::{cli, gpu};
use connector::Connections;
pub use daemon_main::migd;

/// Enough for a job, a driver read and a few plans at once. More would only cost memory.
const BLOCKING_THREADS: usize = 8;

pub fn migctl() -> ExitCode {
    gpu::nvml::run_if_child().unwrap_or_else(|| block_on(cli::run(&Connections)))
}

#[cfg(feature = "kubernetes")]
pub fn node_agent() -> ExitCode {
    block_on(crate::kube::run(&connector::DaemonOnly))
}

fn block_on(program: impl Future<Output = ExitCode>) -> ExitCode {
    match tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(BLOCKING_THREADS).build() {
        Ok(runtime) => {
            let code = runtime.block_on(program);
            // A read of a hung driver is not worth waiting for.
            runtime.shutdown_background();
            code
        }
        Err(error) => {
            eprintln!("cannot start: {error}; check this process's limits with `ulimit -a`");
            ExitCode::FAILURE
        }
    }
}
