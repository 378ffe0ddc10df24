//! Decides whether migd may reboot, and asks for the reboot. The node agent and the Ansible role get theirs here too.
//!
//! A target gets at most one reboot, never under somebody's work, and never because a process uses a GPU.

use std::time::Duration;

use super::gpu_failures::{GpuFailureKind, GpuFailures};
use super::state::Job;
use crate::engine::context::Context;
use crate::engine::events::id;
use crate::engine::processes::all_users;
use crate::model::{Fault, FaultKind, JobResult, RebootPolicy, Remedy};
use crate::store::{JobRecord, JobState};

/// After this long, a reboot that logind accepted is taken not to be coming.
const REBOOT_TIMEOUT: Duration = Duration::from_secs(600);

/// What came of wanting a reboot.
pub enum Escalation {
    Rebooting,
    /// migd may not reboot now, for this reason.
    Declined(String),
    /// This target has had its reboot.
    Spent,
}

impl Escalation {
    /// The job's result, unless it simply failed, and what to tell the operator.
    pub fn verdict(self, miss: Fault, failed: &GpuFailures) -> (Option<JobResult>, Fault) {
        let needs_reboot = |fault: Fault| Fault { kind: FaultKind::RebootRequired, ..fault };
        match self {
            Self::Rebooting => {
                (Some(JobResult::Rebooting), needs_reboot(miss.and("the host is rebooting to finish the job")))
            }
            Self::Declined(reason) if !failed.wrong_modes().is_empty() => {
                let fault = miss.and(format!("{}; migd does not reboot because {reason}", Remedy::Reboot));
                (Some(JobResult::RebootRequired), needs_reboot(fault).with_remedy(Remedy::Reboot))
            }
            Self::Declined(reason) => {
                (None, miss.and(format!("a reboot may help; migd does not reboot because {reason}")))
            }
            Self::Spent => {
                let spent = "an earlier reboot did not help, so migd will not reboot again until you fix the cause";
                (None, miss.and(spent).advise(Remedy::ResetFailed))
            }
        }
    }
}

/// Reboots the host for the job's target, if that has had no reboot and nothing speaks against one.
pub fn escalate(job: &mut Job<'_>, failed: &GpuFailures) -> Escalation {
    match job.lock.guard.has_had_reboot(&job.record.target, &job.record.boot_id) {
        Ok(false) => {}
        Ok(true) => return Escalation::Spent,
        Err(error) => return Escalation::Declined(error.to_string()),
    }
    if let Some(objection) = objection(job, failed) {
        job.report.reboot_helps = true;
        return Escalation::Declined(objection);
    }
    match reboot(job) {
        Ok(()) => Escalation::Rebooting,
        Err(fault) => {
            job.proceed(JobState::Changing);
            job.lock.guard.refund_reboot(&job.record.target);
            Escalation::Declined(fault.message)
        }
    }
}

/// Whether the host is going down for this stored job, or has only just been asked to.
pub fn is_going_down(context: &Context, job: &JobRecord) -> bool {
    let asked = context.live.shared().reboot_asked;
    job.state == JobState::Rebooting
        && (asked.is_some_and(|asked| asked.elapsed() < REBOOT_TIMEOUT) || context.host.is_shutting_down())
}

fn reboot(job: &mut Job<'_>) -> Result<(), Fault> {
    job.lock.guard.spend_reboot(&job.record)?;
    job.advance(JobState::Rebooting)?;
    let id = job.report.id;
    tracing::warn!(message_id = id::REBOOTING, migd_job = id, "job {id}: rebooting to finish the layout");
    job.host().reboot()
}

/// Why migd may not reboot now, if there is a reason.
fn objection(job: &mut Job<'_>, failed: &GpuFailures) -> Option<String> {
    if let Err(cancelled) = job.check_cancel() {
        return Some(cancelled.message);
    }
    match job.reboot_terms.policy {
        RebootPolicy::Never if job.settings.reboot == RebootPolicy::Never => {
            return job.context.reboot_ban().or(Some("`reboot` is \"never\"".to_owned()));
        }
        RebootPolicy::Never => return Some("this request does not allow it".to_owned()),
        RebootPolicy::IfIdle if failed.any(GpuFailureKind::HeldUnseen) => {
            return Some("it cannot see what holds the GPU, and `reboot` is not \"always\"".to_owned());
        }
        RebootPolicy::IfIdle | RebootPolicy::Always => {}
    }
    let user = all_users(&mut job.gpus.observation).next().cloned();
    let answers: Vec<_> = job.holders.answers().map(|(_, answer)| answer).collect();
    job.reboot_terms.obstacle(job.context, job.observation(), user, &answers)
}
