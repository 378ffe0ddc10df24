//! What wakes the supervisor.

use std::sync::Arc;

use crate::model::Status;

/// A reason for the supervisor to act.
#[derive(Debug)]
pub enum Wakeup {
    /// The kernel loaded the NVIDIA module.
    DriverLoaded,
    /// A read found this version, or no driver.
    DriverSeen(Option<String>),
    /// A read found something new.
    Publish(Arc<Status>),
    /// A lease has begun or ended, which the files of `[publish]` have yet to show.
    LeasesChanged,
    /// A job has ended.
    JobEnded,
    /// Look at the host now.
    Check,
}
