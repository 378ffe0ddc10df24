//! The steps of a requested job up to its first change: checking the plan, waiting for holders, stopping clients.

use super::clients::{note_clients, run_before_units, stop_clients};
use super::outcome::Outcome;
use super::slurm;
use super::state::Job;
use crate::engine::leases;
use crate::engine::live::Backoff;
use crate::engine::processes::in_use;
use crate::engine::request::host_plan::HostPlan;
use crate::engine::request::target::{Targets, snapshot};
use crate::model::{Fault, FaultKind, JobResult, Phase, Remedy, Request, Requester};
use crate::store::JobState;

/// Refuses a plan that does not fit or is not the expected one, and puts any other into the report.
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
fn refuse_to_stop_caller(job: &Job<'_>, host_plan: &HostPlan, by: &Requester) -> Result<(), Fault> {
    let Some(caller) = by.pid.map(|pid| job.host().describe(pid)) else { return Ok(()) };
    let Some(unit) = host_plan.clients.iter().find(|unit| unit.stop_ends(&caller)) else { return Ok(()) };
    let message = format!(
        "this request comes from {}, which the job would stop along with the clients; \
         give that unit only After= on them, not Requires=, BindsTo= or PartOf=, and keep it out of [clients]",
        unit.name
    );
    Err(Fault::new(FaultKind::Unit, message))
}

/// Stores and announces the job, once it is known that its choice can be saved too.
pub fn begin(job: &mut Job<'_>, host_plan: &HostPlan, by: &Requester) -> Result<(), Fault> {
    refuse_to_stop_caller(job, host_plan, by)?;
    if let Some(choice) = job.choice_to_save() {
        job.context.store.check_choice_writable(choice)?;
    }
    if job.record.permissions.manage_clients && host_plan.disrupts() {
        job.record.after = job.host().present(&job.settings.clients.after)?;
    }
    job.report.warnings.extend(host_plan.warnings(job.host(), job.observation()));
    job.begin()?;
    job.announce_start(&job.report.layout.clone());
    Ok(())
}

/// Everything up to the first change. On an error no GPU has been touched.
pub fn prepare(job: &mut Job<'_>, mut host_plan: HostPlan, targets: &Targets, request: &Request) -> Result<(), Fault> {
    if request.manage_clients && host_plan.disrupts() && run_before_units(job)? {
        job.observe()?;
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
    job.observe()?;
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

/// The outcome of a job whose preparation failed.
pub fn give_up(fault: Fault) -> Outcome {
    let had_begun = matches!(fault.kind, FaultKind::Cancelled | FaultKind::Unit);
    Outcome::missed(if had_begun { JobResult::RolledBack } else { JobResult::Refused }, fault)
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
            job.observe()?;
            host_plan = check(job, job.plan(targets)?, request)?;
        }
        Ok(host_plan)
    })
}
