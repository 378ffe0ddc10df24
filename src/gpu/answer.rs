//! NVML's return codes, and what each means for an operator.

use std::fmt;

use super::{DriverError, DriverErrorKind};
use crate::model::PciAddress;

/// An `nvmlReturn_t` other than success.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Code(pub u32);

const LOG_ADVICE: &str = "look for NVRM lines in the kernel log (journalctl -k)";
const PERMISSION_ADVICE: &str = "run as root or through the migd daemon; a container must be privileged, or have \
    NVIDIA_MIG_CONFIG_DEVICES=all and NVIDIA_MIG_MONITOR_DEVICES=all";

impl Code {
    pub const INVALID_ARGUMENT: Self = Self(2);
    pub const NOT_SUPPORTED: Self = Self(3);
    pub const NO_PERMISSION: Self = Self(4);
    pub const NOT_FOUND: Self = Self(6);
    pub const INSUFFICIENT_SIZE: Self = Self(7);
    pub const FUNCTION_NOT_FOUND: Self = Self(13);
    pub const GPU_IS_LOST: Self = Self(15);
    pub const IN_USE: Self = Self(19);
    pub const UNKNOWN: Self = Self(999);

    /// Whether the driver is saying that it does not offer the thing asked for.
    pub fn is_unoffered(self) -> bool {
        // 13 is a function that the library lacks, 25 a struct version that it does not know, and 26 a withdrawn call.
        matches!(self.0, 2 | 3 | 13 | 25 | 26)
    }

    /// The error of a call that tried to do `what`.
    pub fn error(self, what: impl fmt::Display) -> DriverError {
        failed_to(what, self.cause())
    }

    /// The meaning and the next step, without the call.
    pub fn cause(self) -> DriverError {
        use DriverErrorKind::*;
        let (kind, meaning, advice) = match self.0 {
            1 => (SessionLost, "the driver closed the session", "try again once the driver has loaded"),
            2 => (Other, "invalid argument", "check that no other tool is changing MIG"),
            3 => (Unsupported, "not supported", "check that this GPU and its platform allow MIG changes"),
            4 => (NoPermission, "no permission: Insufficient Permissions", PERMISSION_ADVICE),
            6 => (Other, "not found", "check that no other tool is changing MIG"),
            9 => (NotLoaded, "the NVIDIA driver is not loaded", "install it, or load it with `modprobe nvidia`"),
            13 => (Unsupported, "the library lacks this call", "upgrade the NVIDIA driver"),
            15 => (GpuLost, "the GPU is lost", "look for Xid lines in the kernel log, then reboot or service the host"),
            16 => (Other, "the GPU needs a reset", "run `nvidia-smi -r`, or reboot"),
            17 => (NoPermission, "the system blocks access to /dev/nvidia*", PERMISSION_ADVICE),
            18 => {
                (VersionMismatch, "driver and library version mismatch", "reload the NVIDIA kernel modules, or reboot")
            }
            19 => (InUse, "in use", "stop whatever holds the GPU, monitors included, and try again"),
            23 => (Other, "insufficient resources", "check that no other tool is changing MIG"),
            _ => (Other, "driver error", LOG_ADVICE),
        };
        DriverError { kind, message: format!("{meaning} (NVML error {}); {advice}", self.0) }
    }
}

/// Puts what was tried before its cause.
pub fn failed_to(what: impl fmt::Display, cause: DriverError) -> DriverError {
    DriverError { kind: cause.kind, message: format!("cannot {what}: {cause}") }
}

/// The error of a call that never answered.
pub fn session_lost(what: impl fmt::Display, cause: impl fmt::Display) -> DriverError {
    failed_to(what, unanswered(DriverErrorKind::SessionLost, cause))
}

/// The cause and the next step of a call that never answered.
pub fn unanswered(kind: DriverErrorKind, cause: impl fmt::Display) -> DriverError {
    DriverError { kind, message: format!("{cause}; {LOG_ADVICE}") }
}

/// The error of a read of one GPU alone.
pub fn unreadable(address: PciAddress, cause: DriverError) -> DriverError {
    let kind = if fails_every_gpu(&cause) { cause.kind } else { DriverErrorKind::GpuLost };
    failed_to(format!("read GPU {address}"), DriverError { kind, ..cause })
}

/// Whether a failure to read one GPU says nothing about that GPU, and so fails the whole read.
pub fn fails_every_gpu(error: &DriverError) -> bool {
    use DriverErrorKind::*;
    matches!(error.kind, NoPermission | NotLoaded | VersionMismatch | SessionLost)
}
