//! The versions of `intent.json`, and the migration from the first.

use serde::Deserialize;

use super::choice::{Choice, Wants};
use super::format::Format;
use super::job_record::{JobRecord, JobState, Permissions};
use super::state::{Failure, FailureCause, PendingUnits, State};
use crate::model::{HostState, JobKind, JobResult};

impl Format for State {
    const FILE: &str = "intent.json";
    /// Version 3 added names, and the services that a job has to start.
    const VERSION: u32 = 3;

    fn parse(text: &str, version: u32) -> serde_json::Result<Self> {
        if version == 1 { serde_json::from_str::<StateV1>(text).map(Self::from) } else { serde_json::from_str(text) }
    }
}

#[derive(Deserialize)]
struct StateV1 {
    running: Option<JobV1>,
    parked: Option<JobV1>,
    alarm: Option<FailureV1>,
}

#[derive(Deserialize)]
struct JobV1 {
    job: u64,
    kind: JobKind,
    layout: String,
    requested_by: String,
    started_usec: u64,
    boot_id: String,
    old: Wants,
    target: Wants,
    choice: Option<Choice>,
    manage_clients: bool,
    stopped: Vec<String>,
    after: Vec<String>,
    settled: Option<JobResult>,
}

#[derive(Deserialize)]
struct FailureV1 {
    state: HostState,
    message: String,
    #[serde(default)]
    after_reboot: bool,
    #[serde(default)]
    owed: PendingUnits,
}

impl From<StateV1> for State {
    fn from(StateV1 { running, parked, alarm }: StateV1) -> Self {
        Self {
            last_job: running.iter().chain(&parked).map(|job| job.job).max().unwrap_or(0),
            running: running.map(JobRecord::from),
            parked: parked.map(JobRecord::from),
            failure: alarm.map(Failure::from),
        }
    }
}

impl From<JobV1> for JobRecord {
    fn from(job: JobV1) -> Self {
        let state = match job.settled {
            Some(JobResult::Applied) => JobState::Verified,
            Some(JobResult::Rebooting) => JobState::Rebooting,
            Some(JobResult::RebootRequired) => JobState::Parked,
            Some(_) if job.old.is_empty() => JobState::Preparing,
            Some(_) => JobState::RollingBack,
            // Version 1 does not record whether a repair's `before` units had succeeded. Assume that they had not,
            // since one may have vetoed it.
            None if job.kind == JobKind::Repair && job.stopped.is_empty() => JobState::Preparing,
            None => JobState::Changing,
        };
        Self {
            id: job.job,
            kind: job.kind,
            state,
            layout: job.layout,
            requested_by: job.requested_by,
            started_usec: job.started_usec,
            boot_id: job.boot_id,
            old: job.old,
            target: job.target,
            choice: job.choice,
            replaces: None,
            still_parked: None,
            permissions: Permissions { manage_clients: job.manage_clients, ..Permissions::default() },
            stopped: job.stopped,
            after: job.after,
            services: Default::default(),
        }
    }
}

impl From<FailureV1> for Failure {
    fn from(FailureV1 { state, message, after_reboot, owed }: FailureV1) -> Self {
        let cause = match state {
            _ if after_reboot => FailureCause::AfterReboot,
            HostState::Failed => FailureCause::Boot,
            _ => FailureCause::Gpus,
        };
        Self { cause, message, gpus: Vec::new(), units: owed }
    }
}
