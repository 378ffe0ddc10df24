//! The process that the library or a tool runs in: where its machine is, who it is, and how it hangs or dies.

use std::path::{Path, PathBuf};

use crate::machine::{Failure, Store, code};

/// `MIGD_SIM_STATE`, else the state of the driver root that holds `file`, which is the library or a tool.
pub fn state_path(file: &Path) -> PathBuf {
    std::env::var_os("MIGD_SIM_STATE")
        .map(PathBuf::from)
        .unwrap_or_else(|| driver_root(file).join("var/lib/nvml-sim/state.json"))
}

pub fn driver_root(file: &Path) -> PathBuf {
    let file = file.canonicalize().unwrap_or_else(|_| file.to_owned());
    let usr = file.ancestors().find(|folder| folder.ends_with("usr")).unwrap_or(&file);
    usr.parent().unwrap_or(usr).to_owned()
}

pub fn store(file: &Path) -> Store {
    Store::at(&state_path(file), monotonic).needing_sockets()
}

/// Seconds on `CLOCK_MONOTONIC`, which the journal and Python's `time.monotonic` use too.
fn monotonic() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid to write.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

pub fn is_root() -> bool {
    // SAFETY: the call has no preconditions.
    unsafe { libc::geteuid() == 0 }
}

/// Hangs or kills this process if that is the failure, else gives its code.
pub fn act_out(failure: Failure) -> code::Code {
    match failure {
        Failure::Code(code) => code,
        Failure::Hang => loop {
            std::thread::park();
        },
        Failure::Crash => {
            // SAFETY: the call has no preconditions. SIGKILL leaves no core file behind.
            unsafe { libc::raise(libc::SIGKILL) };
            code::UNKNOWN
        }
        // No machine has been set up.
        Failure::Storage(error) if error.kind() == std::io::ErrorKind::NotFound => code::DRIVER_NOT_LOADED,
        Failure::Storage(error) => {
            eprintln!("nvml-sim: cannot use the state file: {error}");
            code::UNKNOWN
        }
    }
}
