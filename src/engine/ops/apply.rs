//! An operator's request: all of it, or none.

use super::recover::recover;
use crate::engine::context::Context;
use crate::engine::job::clients::{note_clients, run_before_units, stop_clients};
use crate::engine::job::converge::converge;
use crate::engine::job::finish::{Ending, blame_choice, finish, is_misfit};
use crate::engine::job::gpu_failures::{GpuFailureKind, GpuFailures};
use crate::engine::job::reboot::{Escalation, escalate};
use crate::engine::job::rollback::roll_back;
use crate::engine::job::slurm;
use crate::engine::job::state::Job;
use crate::engine::leases;
use crate::engine::live::Backoff;
use crate::engine::processes::in_use;
use crate::engine::request::host_plan::HostPlan;
use crate::engine::request::proposal::{self, Basis};
use crate::engine::request::resolve::resolve;
use crate::engine::request::target::{Targets, snapshot};
use crate::model::{Fault, FaultKind, JobKind, JobReport, JobResult, Phase, Remedy, Request, Requester};
use crate::store::{Choice, JobState};

/// Runs a job to its end. An error means that no job began; otherwise `accepted` gets its id early on.
pub fn apply(
    context: &Context,
    request: &Request,
    by: &Requester,
    accepted: impl FnOnce(u64),
) -> Result<JobReport, Fault> {
    let settings = context.sources.settings()?;
    recover(context)?;
    leases::end_what_is_over(context);
    let mut job = Job::new(context, settings, JobKind::Apply, &by.name)?;
    job.guard().flush()?;
    job.require_no_other()?;
    let saved = context.store.choice()?;
    let targets = propose(&mut job, request, saved.as_ref())?;
    let mut host_plan = job.plan(&targets)?;
    if request.expect_plan.is_some() && job.settings.slurm.enabled && host_plan.disrupts() {
        // The expected plan has kept clear of what Slurm has given away.
        slurm::look(&mut job)?;
        host_plan = job.plan(&targets)?;
    }
    let host_plan = check(&mut job, host_plan, request)?;
    let name = job.report.layout.clone();

    if !host_plan.changes() {
        job.report.changed = job.save_choice()?;
        if !job.report.changed {
            job.record.replaces = None;
        }
        job.announce_start(&name);
        job.mark_verified();
        let report = finish(job, Ending::Plain);
        // Only now is the id on disk, so that it can never be handed out twice.
        accepted(report.id);
        return Ok(report);
    }
    refuse_to_stop_caller(&job, &host_plan, by)?;
    begin(&mut job, &host_plan)?;
    job.announce_start(&name);
    accepted(job.report.id);

    match prepare(&mut job, host_plan, &targets, request) {
        Ok(()) => change(&mut job, &targets, request, saved.as_ref()),
        Err(fault) => give_up(&mut job, fault),
    }
    Ok(finish(job, Ending::Plain))
}

/// Reads the GPUs, and gives the job the request's target.
fn propose(job: &mut Job<'_>, request: &Request, saved: Option<&Choice>) -> Result<Targets, Fault> {
    job.gpus.allocated.clone_from(&request.allocated);
    job.gpus.observe()?;
    let basis =
        Basis { sources: &*job.context.sources, settings: &job.settings, saved, observation: job.observation() };
    let proposal = resolve(basis, request, &job.context.store, job.lock.guard.state())?;
    job.gpus.allocate(proposal.spared);
    job.rename(&proposal.name);
    job.record.permissions = proposal::permissions(request);
    job.record.target = proposal.wants;
    job.record.choice = proposal.choice;
    job.record.replaces = Some(saved.cloned().unwrap_or_default());
    job.report.warnings = proposal.warnings;
    Ok(proposal.targets)
}

/// Holds a plan to the request, and puts it into the report.
pub fn check(job: &mut Job<'_>, host_plan: HostPlan, request: &Request) -> Result<HostPlan, Fault> {
    let host_plan = host_plan.all_fit()?;
    if request.expect_plan.as_ref().is_some_and(|expected| *expected != host_plan.digest()) {
        return Err(
            Fault::new(FaultKind::PlanChanged, "the plan is no longer the expected one").advise(Remedy::PlanAgain)
        );
    }
    job.planned_changes = host_plan.plans.iter().map(|plan| plan.steps.len()).sum();
    job.report_plans(&host_plan);
    Ok(host_plan)
}

/// Refuses a request from a unit that the job would stop. That caller would cancel it, be started again by the
/// rollback, and ask again.
pub fn refuse_to_stop_caller(job: &Job<'_>, host_plan: &HostPlan, by: &Requester) -> Result<(), Fault> {
    let Some(caller) = by.pid.map(|pid| job.host().describe(pid)) else { return Ok(()) };
    let Some(unit) = host_plan.clients.iter().find(|unit| unit.stop_ends(&caller)) else { return Ok(()) };
    let message = format!(
        "this request comes from {}, which the job would stop along with the clients; \
         give that unit only After= on them, not Requires=, BindsTo= or PartOf=, and keep it out of [clients]",
        unit.name
    );
    Err(Fault::new(FaultKind::Unit, message))
}

/// Stores the job, once it is known that its choice can be saved too.
pub fn begin(job: &mut Job<'_>, host_plan: &HostPlan) -> Result<(), Fault> {
    if let Some(choice) = &job.record.choice {
        job.context.store.check_choice_writable(choice)?;
    }
    if job.record.permissions.manage_clients && host_plan.disrupts() {
        job.record.after = job.host().present(&job.settings.clients.after)?;
    }
    job.report.warnings.extend(host_plan.warnings(job.host(), job.observation()));
    job.begin()
}

/// Everything up to the first change. On an error no GPU has been touched.
pub fn prepare(job: &mut Job<'_>, mut host_plan: HostPlan, targets: &Targets, request: &Request) -> Result<(), Fault> {
    if request.manage_clients && host_plan.disrupts() && run_before_units(job)? {
        job.gpus.observe()?;
        host_plan = check(job, job.plan(targets)?, request)?;
    }
    let host_plan = wait_idle(job, host_plan, targets, request)?;
    job.check_cancel()?;
    job.record.old = snapshot(job.observation(), targets);
    note_clients(job, &host_plan);
    job.advance(JobState::Changing).inspect_err(|_| job.record.stopped.clear())?;
    if host_plan.clients.is_empty() {
        return Ok(());
    }
    stop_clients(job, &host_plan.clients, job.rules().strategy)?;
    job.gpus.observe()?;
    let mut host_plan = HostPlan::of_gpus(targets, job.observation());
    host_plan.add_holders(job.host(), job.observation());
    let host_plan = check(job, host_plan, request)?;
    if !host_plan.blockers.is_empty() {
        return Err(in_use(job.host(), &host_plan.blockers, &job.report.layout));
    }
    // A client may have changed instances as it stopped.
    job.record.old = snapshot(job.observation(), targets);
    job.advance(JobState::Changing)
}

/// Notes the result of a job whose preparation failed.
pub fn give_up(job: &mut Job<'_>, fault: Fault) {
    let had_begun = matches!(fault.kind, FaultKind::Cancelled | FaultKind::Unit);
    job.report.result = if had_begun { JobResult::RolledBack } else { JobResult::Refused };
    job.report.error = Some(fault);
}

/// Returns a plan with no blockers, once there is one. Without `wait-idle` only Slurm's jobs are waited for.
fn wait_idle(
    job: &mut Job<'_>,
    mut host_plan: HostPlan,
    targets: &Targets,
    request: &Request,
) -> Result<HostPlan, Fault> {
    let refusal = |job: &Job<'_>, host_plan: &HostPlan| in_use(job.host(), &host_plan.blockers, &job.report.layout);
    if host_plan.blockers.is_empty() {
        return Ok(host_plan);
    }
    let wait_limit = |job: &Job<'_>, host_plan: &HostPlan| {
        request.wait_idle.or_else(|| slurm::wait_limit(job, &host_plan.blockers)).ok_or_else(|| refusal(job, host_plan))
    };
    let mut backoff = Backoff::new(wait_limit(job, &host_plan)?);
    job.while_waiting(|job| {
        while let Some(first) = job.report.blockers.first().cloned() {
            job.gpus.release();
            wait_limit(job, &host_plan)?;
            job.enter(Phase::WaitIdle);
            job.announce(format!("waiting for {}", slurm::awaited(job).unwrap_or_else(|| first.to_string())));
            if !backoff.wait(&job.context.live) {
                return Err(refusal(job, &host_plan));
            }
            slurm::keep_drained(job);
            job.check_cancel()?;
            leases::end_what_is_over(job.context);
            job.gpus.observe()?;
            host_plan = check(job, job.plan(targets)?, request)?;
        }
        Ok(host_plan)
    })
}

/// Changes the GPUs, and commits or rolls back.
fn change(job: &mut Job<'_>, targets: &Targets, request: &Request, saved: Option<&Choice>) {
    job.start_clock();
    let failed = converge(job, targets, job.rules().strategy);
    if let Some(fault) = failed.fault() {
        return handle_failed_gpus(job, fault, &failed, request);
    }
    job.enter(Phase::Save);
    let committed = match job.record.choice {
        Some(_) => job.save_choice().map(drop),
        None => job.advance(JobState::Verified),
    };
    if let Err(fault) = committed {
        // The rename may have gone through although its sync did not.
        if job.context.store.choice().is_ok_and(|now| now.as_ref() != saved) {
            job.report.rollback_error = job.guard().save_choice(saved).err().map(Fault::from);
        }
        return roll_back(job, fault, JobResult::RolledBack);
    }
    job.report.result = JobResult::Applied;
    job.report.changed = true;
    job.mark_verified();
}

/// Reboots, parks or rolls back.
fn handle_failed_gpus(job: &mut Job<'_>, fault: Fault, failed: &GpuFailures, request: &Request) {
    if failed.any(GpuFailureKind::Error) {
        // A driver that lets this process read but not write shows it only at the first change.
        let is_refusal = fault.kind == FaultKind::NoPermission && job.report.driver_changes == 0;
        let misfits = failed.iter().filter(|(.., fault)| is_misfit(fault)).map(|(address, ..)| address);
        let fault = blame_choice(job, fault, misfits);
        return roll_back(job, fault, if is_refusal { JobResult::Refused } else { JobResult::RolledBack });
    }
    let escalation = match job.check_cancel() {
        Err(cancelled) => return roll_back(job, cancelled, JobResult::RolledBack),
        Ok(()) if request.skip_reset => Escalation::Declined("`skip-reset` is set".to_owned()),
        Ok(()) => escalate(job, request.reboot.unwrap_or(job.settings.reboot), failed),
    };
    let hopeless = if matches!(escalation, Escalation::Spent) { fault.details.gpus.clone() } else { Vec::new() };
    match escalation.verdict(fault, failed) {
        (Some(JobResult::Rebooting), fault) => {
            job.report.result = JobResult::Rebooting;
            job.report.error = Some(fault);
        }
        (Some(result), fault) => {
            job.left_pending = failed.wrong_modes();
            roll_back(job, fault, result);
        }
        (None, fault) => roll_back(job, blame_choice(job, fault, hopeless), JobResult::RolledBack),
    }
}
