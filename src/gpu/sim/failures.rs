//! The machine's failures as the driver's errors.

use super::machine::Failure;
use crate::gpu::answer::{Code, failed_to, unanswered};
use crate::gpu::{DriverError, DriverErrorKind};

pub fn explain(failure: Failure, what: &str) -> DriverError {
    failed_to(what, cause(failure, DriverErrorKind::SessionLost))
}

/// A failure's cause and next step. `silence` is what a hang or a crash amounts to.
pub fn cause(failure: Failure, silence: DriverErrorKind) -> DriverError {
    match failure {
        Failure::Code(code) => Code(code).cause(),
        Failure::Hang => unanswered(silence, "the driver did not answer"),
        Failure::Crash => unanswered(silence, "the driver's process died"),
        Failure::Storage(error) => DriverError {
            kind: DriverErrorKind::Other,
            message: format!("the simulator's state file is unusable: {error}; delete it to start afresh"),
        },
    }
}
