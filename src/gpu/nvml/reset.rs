//! A GPU reset. NVML has no call for it, so it goes through nvidia-smi.

use std::process::{Command, ExitStatus};
use std::time::Duration;

use super::process::{Ran, run};
use super::root::DriverRoot;
use super::sockets;
use crate::gpu::answer::{Code, session_lost};
use crate::gpu::{DriverError, DriverErrorKind};
use crate::model::PciAddress;

pub fn reset(root: &DriverRoot, gpus: &[PciAddress], timeout: Duration) -> Result<(), DriverError> {
    if gpus.is_empty() {
        return Ok(());
    }
    let list = gpus.iter().map(PciAddress::to_string).collect::<Vec<_>>().join(",");
    let what = format!("reset GPU {list}");
    let program = root.nvidia_smi()?;
    let mut command = Command::new(&program);
    command.args(["-r", "-i", &list]);
    if !root.is_host() {
        // Only this library: the root's whole folder would bring a foreign libc with it.
        command.env("LD_PRELOAD", root.library()?);
    }
    let unlinked = sockets::link(root).err().map_or(String::new(), |error| {
        format!("; the driver root's sockets cannot be linked into /var/run ({error}), so make that writable")
    });
    match run(command, timeout) {
        Ok(Ran { status: Some(status), .. }) if status.success() => Ok(()),
        Ok(Ran { status: Some(status), output, errors }) => {
            let said = output.split_whitespace().chain(errors.split_whitespace()).collect::<Vec<_>>().join(" ");
            let error = classify(status, &said).error(what);
            Err(DriverError { message: format!("{} (nvidia-smi, {status}: {said}){unlinked}", error.message), ..error })
        }
        Ok(Ran { status: None, .. }) => {
            Err(session_lost(what, format!("nvidia-smi did not end within {}", humantime::format_duration(timeout))))
        }
        Err(error) => Err(DriverError {
            kind: DriverErrorKind::Unsupported,
            message: format!("cannot {what}: cannot run {}: {error}; repair it, or reboot", program.display()),
        }),
    }
}

/// The NVML code that a failure of nvidia-smi amounts to. It exits with 255 for a GPU in use, as for unknown errors, so
/// its words count too.
fn classify(status: ExitStatus, output: &str) -> Code {
    let output = output.to_lowercase();
    match status.code() {
        _ if output.contains("in use") || output.contains("being used") => Code::IN_USE,
        // These statuses are NVML's codes.
        Some(code @ (3 | 4 | 9 | 15 | 18)) => Code(code.unsigned_abs()),
        Some(6) => Code::GPU_IS_LOST,
        _ if output.contains("not supported") => Code::NOT_SUPPORTED,
        _ if output.contains("insufficient permissions") => Code::NO_PERMISSION,
        _ => Code::UNKNOWN,
    }
}
