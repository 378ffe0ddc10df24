//! The events that the engine reports to the daemon, and its messages to the journal.

use crate::model::{HostState, JobReport, Progress, Status};

/// Something that has happened in the running job, or to the leases.
#[derive(Debug, Clone)]
pub enum Event {
    Progress(Progress),
    /// The GPUs are final, though clients may still be starting.
    GpusFinal,
    /// A lease or the queue has changed.
    LeasesChanged,
    /// The report is stored and the lock is free. The status is from the job's last read.
    Finished(Box<JobReport>, Box<Status>),
}

/// The journal's `MESSAGE_ID`s. They must never change: docs/reference/failures.md and the catalog list them.
pub mod id {
    pub const JOB_STARTED: &str = "8f3c5a0e6d1b4f27a9c4e2b7d0a61c01";
    pub const JOB_SUCCEEDED: &str = "8f3c5a0e6d1b4f27a9c4e2b7d0a61c02";
    pub const JOB_FAILED: &str = "8f3c5a0e6d1b4f27a9c4e2b7d0a61c03";
    pub const GPU_CHANGED: &str = "8f3c5a0e6d1b4f27a9c4e2b7d0a61c04";
    pub const REBOOTING: &str = "8f3c5a0e6d1b4f27a9c4e2b7d0a61c05";
    pub const STATE_CHANGED: &str = "8f3c5a0e6d1b4f27a9c4e2b7d0a61c06";
    pub const STATE_EDITED: &str = "8f3c5a0e6d1b4f27a9c4e2b7d0a61c07";
    pub const NAME_ASSIGNED: &str = "8f3c5a0e6d1b4f27a9c4e2b7d0a61c08";
}

pub fn log_start(JobReport { id, kind, layout, requested_by, .. }: &JobReport) {
    tracing::info!(
        message_id = id::JOB_STARTED,
        migd_job = id,
        migd_layout = layout,
        "job {id}: {kind} of {layout:?}, requested by {requested_by}"
    );
}

pub fn log_end(report: &JobReport) {
    let JobReport { id, layout, result, seconds, .. } = report;
    macro_rules! log {
        ($level:ident, $id:expr, $($message:tt)+) => {
            tracing::$level!(message_id = $id, migd_job = id, migd_layout = layout, migd_result = %result, $($message)+)
        };
    }
    report.warnings.iter().for_each(|warning| tracing::warn!(migd_job = id, "{warning}"));
    match report.fault() {
        None => log!(info, id::JOB_SUCCEEDED, "job {id}: {layout:?} {result} in {seconds:.2} s"),
        Some(fault) => log!(error, id::JOB_FAILED, "job {id}: {layout:?} {result}: {fault}"),
    }
}

/// Logs a `forget`, a `cancel` or a `reset-failed`.
pub fn log_edit(JobReport { id, kind, layout, requested_by, warnings, .. }: &JobReport) {
    warnings.iter().for_each(|warning| tracing::warn!(migd_job = id, "{warning}"));
    tracing::info!(message_id = id::STATE_EDITED, migd_job = id, "job {id}: {kind} {layout:?}, by {requested_by}");
}

pub fn log_state(status: &Status) {
    let state = status.state;
    if state.is_healthy() {
        tracing::info!(message_id = id::STATE_CHANGED, migd_state = %state, "the host is {state}");
    } else if state != HostState::Applying {
        let problems = status.problems.join("; ");
        tracing::warn!(message_id = id::STATE_CHANGED, migd_state = %state, "the host is {state}: {problems}");
    }
}
