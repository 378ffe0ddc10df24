//! The async runtime that each program runs on.

use std::process::ExitCode;

/// The most blocking threads: enough for a job, a driver read and a few plans at once. More would only cost memory.
const BLOCKING_THREADS: usize = 8;

pub fn block_on(program: impl Future<Output = ExitCode>) -> ExitCode {
    match tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(BLOCKING_THREADS).build() {
        Ok(runtime) => {
            let code = runtime.block_on(program);
            // Do not wait for a blocking thread, which may be in a read of a hung driver.
            runtime.shutdown_background();
            code
        }
        Err(error) => {
            eprintln!("cannot start: {error}; check this process's limits with `ulimit -a`");
            ExitCode::FAILURE
        }
    }
}
