//! What a job keeps in memory about its services.

use std::time::Instant;

use crate::engine::request::services::Revival;
use crate::model::Fault;

/// How far a job has come with its services.
pub struct ServiceProgress {
    pub revival: Revival,
    /// Those that ran in good order before. If one does not come back, the job rolls back.
    pub required: Vec<String>,
    /// Whether they have been started on the GPUs as those are now.
    pub has_started: bool,
    /// When the first was asked to stop.
    pub outage_began: Option<Instant>,
    /// What went wrong with services, apart from the job's own result. It does not change the host's state.
    pub faults: Vec<Fault>,
}

impl ServiceProgress {
    pub fn new(revival: Revival) -> Self {
        Self { revival, required: Vec::new(), has_started: false, outage_began: None, faults: Vec::new() }
    }
}
