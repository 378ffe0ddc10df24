//! Ends a job that an earlier process left unfinished, by the step that `recovery_table` chooses.

use super::boot::boot;
use super::recovery_table::{Action, Observed, next_step};
use crate::engine::context::Context;
use crate::engine::job::clients::stop_before_units;
use crate::engine::job::finish::finish;
use crate::engine::job::outcome::{Ending, Outcome};
use crate::engine::job::reboot::is_going_down;
use crate::engine::job::rollback::unpark_unless_pending;
use crate::engine::job::services;
use crate::engine::job::state::Job;
use crate::engine::job::unattended::{is_postponed, reach_each, wait_for_driver};
use crate::engine::kind::{Interrupted, Strategy, rules};
use crate::engine::lock::JobLock;
use crate::engine::request::target::ProfileNames;
use crate::model::{Fault, FaultKind, JobKind, JobReport, JobResult, Phase, Remedy};
use crate::store::{History, JobState, Marker, State, Wants};

/// What a starting daemon does: end an interrupted job, then run the boot job unless this boot has had it.
pub fn start(context: &Context) -> Result<Option<JobReport>, Fault> {
    context.store.sync_choice().unwrap_or_else(|error| tracing::warn!("{error}"));
    context.store.mark_maintenance().unwrap_or_else(|error| tracing::warn!("{error}"));
    let recovered = recover(context)?;
    let has_booted =
        context.store.is_marked(Marker::Booted) || recovered.as_ref().is_some_and(|job| rules(job.kind).is_fresh_start);
    if has_booted { Ok(recovered) } else { Ok(boot(context)?.or(recovered)) }
}

/// Ends the job that a kill or a power cut interrupted, if there is one.
pub fn recover(context: &Context) -> Result<Option<JobReport>, Fault> {
    let Some(record) = context.store.load::<State>().value.running else { return Ok(None) };
    let (boot_id, saved) = (context.host.boot_id()?, context.store.choice().unwrap_or_default());
    let observed =
        Observed { boot_id: &boot_id, saved: saved.as_ref(), is_going_down: is_going_down(context, &record) };
    let step = next_step(&record, observed);
    if step.action == Action::AwaitReboot {
        return Ok(None);
    }
    if record.boot_id == boot_id && record.id == context.live.shared().ended_job {
        // To end it once more would only restart its clients, at every check.
        return Ok(JobLock::take(context)?.guard.drop_ended().map(|()| None)?);
    }
    if step.in_boot_job {
        return boot(context);
    }
    let mut job = Job::new(context, context.usable_settings(), JobKind::Recovery, &record.requested_by)?;
    // Its own process may have gone on with it until this one got the lock.
    if job.lock.guard.state().running.as_ref() != Some(&record) {
        return Ok(None);
    }
    job.report.id = record.id;
    job.report.started_usec = record.started_usec;
    job.announce_start(&record.layout);
    job.record = record;
    let outcome = carry_out(&mut job, step.action);
    Ok(Some(finish(job, outcome)))
}

/// Whether a full or read-only disk has missed a write.
pub fn has_unsaved_state(context: &Context) -> bool {
    let (state, history) = (context.store.load::<State>(), context.store.load::<History>());
    (state.stale.is_some() && state.unreadable.is_none()) || (history.stale.is_some() && history.unreadable.is_none())
}

/// Tries those writes again.
pub fn save_unsaved_state(context: &Context) -> Result<(), Fault> {
    Ok(JobLock::take(context)?.guard.flush()?)
}

fn carry_out(job: &mut Job<'_>, action: Action) -> Outcome {
    let interrupted = Fault::new(FaultKind::Cancelled, "migd was interrupted in the middle of the job; apply again");
    let (wants, outcome) = match action {
        Action::RollForward => (job.record.target.clone(), Outcome::applied()),
        Action::StayParked => {
            job.report.reboot_helps = job.record.permissions.reset;
            let fault = Fault::new(FaultKind::RebootRequired, "a mode is pending").advise(Remedy::Reboot);
            (Wants::new(), Outcome::missed(JobResult::RebootRequired, fault))
        }
        Action::Abandon => {
            let units = stop_before_units(job);
            job.host().clear_failed(&units);
            (Wants::new(), Outcome::missed(JobResult::RolledBack, interrupted))
        }
        Action::RollBack | Action::AwaitReboot | Action::ResumeAfterReboot => {
            if job.record.state == JobState::Rebooting {
                job.lock.guard.refund_reboot(&job.record.target);
            }
            services::turn_back(job);
            job.proceed(JobState::RollingBack);
            (job.record.old.clone(), Outcome::missed(JobResult::RolledBack, interrupted))
        }
    };
    // In version 1 of `intent.json`, a repair stayed `preparing` while it changed GPUs.
    let is_untouched = action == Action::Abandon && job.rules().interrupted != Interrupted::Finish;
    let mut ending = if is_untouched { Ending::Plain } else { Ending::Inherited };
    let failure = match wait_for_driver(job) {
        Err(fault) if is_postponed(job, &fault) => {
            ending = Ending::Postponed;
            Some(fault)
        }
        Err(fault) => Some(fault),
        Ok(()) => {
            if action == Action::RollBack {
                job.enter(Phase::RollBack);
            }
            let targets = job.saved().targets(&wants, ProfileNames::Stored, job.observation());
            reach_each(job, &targets, Strategy::RollBack).fault()
        }
    };
    match action {
        Action::RollForward if failure.is_none() => {
            job.warn_unless(job.context.store.sync_choice());
            job.mark_verified();
        }
        Action::RollBack => unpark_unless_pending(job),
        _ => {}
    }
    Outcome { ending, ..outcome.unless_rollback_failed(failure) }
}
