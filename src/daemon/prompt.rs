//! What wakes the supervisor.

use std::sync::Arc;

use crate::model::Status;

#[derive(Debug)]
pub enum Prompt {
    /// The kernel loaded the NVIDIA module.
    DriverLoaded,
    /// A read found this version, or no driver.
    DriverSeen(Option<String>),
    /// A read found something new.
    Publish(Arc<Status>),
    /// Look at the host now.
    Check,
    /// Work out again when the next look is due.
    Reschedule,
}
