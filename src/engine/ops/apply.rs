//! Applies a layout or a small change: either all of it, or none.

use super::maintenance;
use super::open::open;
use crate::engine::context::Context;
use crate::engine::job::converge::converge;
use crate::engine::job::finish::finish;
use crate::engine::job::gpu_failures::{GpuFailureKind, GpuFailures, blame_choice};
use crate::engine::job::outcome::Outcome;
use crate::engine::job::prepare::{begin, first_plan, give_up, note_forced, prepare};
use crate::engine::job::reboot::{Escalation, escalate};
use crate::engine::job::rollback::roll_back;
use crate::engine::job::schedulers::{self, Whom};
use crate::engine::job::state::Job;
use crate::engine::job::{naming, services};
use crate::engine::request::proposal::Basis;
use crate::engine::request::resolve::resolve;
use crate::engine::request::target::Targets;
use crate::model::{Fault, FaultKind, JobKind, JobReport, JobResult, NameFate, Phase, Request, Requester};
use crate::store::JobState;

/// Runs a job to its end. An error means that no job began; otherwise `accepted` gets its id early on.
pub fn apply(
    context: &Context,
    request: &Request,
    by: &Requester,
    accepted: impl FnOnce(u64),
) -> Result<JobReport, Fault> {
    let mut job = open(context, JobKind::Apply, request, by)?;
    if request.picks_a_device() {
        schedulers::ask(&mut job, Whom::Unasked)?;
    }
    let targets = propose(&mut job, request)?;
    let host_plan = first_plan(&mut job, &targets, request)?;
    let has_work = host_plan.changes()
        || host_plan.services.has_work()
        || host_plan.takes_from_scheduler
        || !host_plan.blockers.is_empty();
    if !has_work && !request.ends_maintenance() {
        note_forced(&mut job, &host_plan);
        job.report.warnings.extend(host_plan.services.warnings.into_iter().chain(host_plan.chores));
        let outcome = save_only(&mut job)?;
        let report = finish(job, outcome);
        // Only now is the id on disk, so that it can never be handed out twice.
        accepted(report.id);
        return Ok(report);
    }
    begin(&mut job, &host_plan, by)?;
    accepted(job.report.id);
    let outcome = prepare(&mut job, host_plan, &targets, request)
        .map_or_else(give_up, |targets| change(&mut job, &targets, request));
    Ok(finish(job, outcome))
}

/// Gives the job the request's target.
fn propose(job: &mut Job<'_>, request: &Request) -> Result<Targets, Fault> {
    let (sources, saved) = (&*job.context.sources, job.choice.get()?);
    let basis = Basis { sources, settings: &job.settings, saved, observation: job.observation() };
    let proposal = resolve(job.context, basis, request, job.lock.guard.state())?;

    job.rename(&proposal.name);
    job.record.target = proposal.wants;
    job.record.choice = proposal.choice;
    job.record.still_parked = proposal.still_parked.map(Box::new);
    job.record.replaces = Some(job.saved().clone());
    job.report.warnings = proposal.warnings;
    job.holders.name(proposal.spared);
    job.take_holders();
    Ok(proposal.targets)
}

/// Saves the choice of a request that the GPUs already match.
fn save_only(job: &mut Job<'_>) -> Result<Outcome, Fault> {
    let has_saved = job.save_choice()?;
    if !has_saved {
        job.record.replaces = None;
    }
    job.announce_start(&job.report.layout.clone());
    job.mark_verified();
    Ok(Outcome::unchanged(has_saved))
}

/// Changes the GPUs, and commits or rolls back.
fn change(job: &mut Job<'_>, targets: &Targets, request: &Request) -> Outcome {
    job.start_clock();
    let failed = converge(job, targets, job.rules().strategy);
    if let Some(fault) = failed.fault() {
        return handle_failed_gpus(job, fault, &failed, request);
    }
    if let Err(fault) = naming::assign(job, targets).and_then(|()| services::start_before_commit(job)) {
        return roll_back(job, Outcome::missed(JobResult::RolledBack, fault));
    }
    job.enter(Phase::Save);
    let before = job.choice.get().ok().flatten().cloned();
    let committed = match job.record.choice {
        Some(_) => job.save_choice(),
        None => job.advance(JobState::Verified).map(|()| false),
    };
    let has_renamed = job.report.names.iter().any(|name| name.fate != NameFate::Kept);
    if job.gpus.touched.is_empty() && !has_renamed && committed == Ok(false) {
        // It has only started units, so `undo` still means the change before it.
        job.record.replaces = None;
    }
    if let Err(fault) = committed {
        let is_replaced = job.choice.get().is_ok_and(|now| now != before.as_ref());
        let rollback_error = is_replaced.then(|| job.replace_choice(before)).and_then(Result::err);
        return roll_back(job, Outcome { rollback_error, ..Outcome::missed(JobResult::RolledBack, fault) });
    }
    job.mark_verified();
    if request.ends_maintenance() {
        return maintenance::end(job);
    }
    let has_acted = !job.gpus.touched.is_empty() || !job.record.services.is_empty();
    if has_acted { Outcome::applied() } else { Outcome::unchanged(true) }
}

/// Reboots, leaves the job for someone else's reboot, or rolls back.
fn handle_failed_gpus(job: &mut Job<'_>, fault: Fault, failed: &GpuFailures, request: &Request) -> Outcome {
    if failed.any(GpuFailureKind::Error) {
        // A driver that lets this process read but not write shows it only at the first change.
        let is_refusal = fault.kind == FaultKind::NoPermission && job.report.driver_changes == 0;
        let fault = blame_choice(job, fault, failed.misfits());
        return roll_back(
            job,
            Outcome::missed(if is_refusal { JobResult::Refused } else { JobResult::RolledBack }, fault),
        );
    }
    let escalation = match job.check_cancel() {
        Err(cancelled) => return roll_back(job, Outcome::missed(JobResult::RolledBack, cancelled)),
        Ok(()) if request.skip_reset => Escalation::Declined("`skip-reset` is set".to_owned()),
        Ok(()) => escalate(job, failed),
    };
    let hopeless = if matches!(escalation, Escalation::Spent) { fault.details.gpus.clone() } else { Vec::new() };
    match escalation.verdict(fault, failed) {
        (Some(JobResult::Rebooting), fault) => Outcome::missed(JobResult::Rebooting, fault),
        (Some(result), fault) => {
            job.left_pending = failed.wrong_modes();
            roll_back(job, Outcome::missed(result, fault))
        }
        (None, fault) => roll_back(job, Outcome::missed(JobResult::RolledBack, blame_choice(job, fault, hopeless))),
    }
}
