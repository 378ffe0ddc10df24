//! The steps of a requested job up to its first change: checking the plan, waiting for holders, stopping clients.

use super::clients::{note_clients, run_before_units, stop_clients};
use super::outcome::Outcome;
use super::schedulers::{self, Whom};
use super::state::Job;
use super::{naming, services};
use crate::backoff::Backoff;
use crate::engine::leases;
use crate::engine::processes::{held_by, in_use};
use crate::engine::request::host_plan::HostPlan;
use crate::engine::request::name_sites::pinned;
use crate::engine::request::target::{Targets, snapshot};
use crate::model::{Fault, FaultKind, JobResult, Phase, Remedy, Request, Requester};
use crate::store::JobState;

/// Plans a request. The schedulers are asked only if the plan concerns them, and then it is made again.
pub fn first_plan(job: &mut Job<'_>, targets: &Targets, request: &Request) -> Result<HostPlan, Fault> {
    let mut host_plan = job.plan(targets)?.all_fit()?;
    // An expected plan has kept clear of what any scheduler has given away.
    let asks_all = request.expect_plan.is_some() || job.purpose(targets).needs_every_answer();
    let whom = if asks_all { Whom::Unasked } else { Whom::UnaskedAndUnsteered };
    if job.purpose(targets).concerns_schedulers(&host_plan) && schedulers::ask(job, whom)? {
        host_plan = job.plan(targets)?;
    }
    check(job, host_plan, request)
}

/// Refuses a plan that does not fit, is vetoed or is not the expected one, and puts any other into the report.
fn check(job: &mut Job<'_>, host_plan: HostPlan, request: &Request) -> Result<HostPlan, Fault> {
    let host_plan = host_plan.all_fit()?;
    if let Some(veto) = host_plan.veto {
        return Err(veto);
    }
    if request.expect_plan.as_ref().is_some_and(|expected| *expected != host_plan.digest()) {
        return Err(Fault::new(FaultKind::PlanChanged, "the plan has changed, and no longer has the expected digest")
            .advise(Remedy::PlanAgain));
    }
    job.planned_changes = host_plan.plans.iter().map(|plan| plan.steps.len()).sum();
    job.report_plans(&host_plan);
    Ok(host_plan)
}

/// Refuses a request from a unit that the job would stop. That caller would cancel it, be started again by the
/// rollback, and ask again.
pub fn refuse_to_stop_caller(job: &Job<'_>, host_plan: &HostPlan, by: &Requester) -> Result<(), Fault> {
    let Some(caller) = by.pid.map(|pid| job.host().describe(pid)) else { return Ok(()) };
    let Some(unit) = host_plan.stopping().find(|unit| unit.stop_ends(&caller)) else { return Ok(()) };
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
    job.report.warnings.extend(host_plan.warnings(job.observation()));
    job.begin()?;
    job.announce_start(&job.report.layout.clone());
    Ok(())
}

/// Everything up to the first change. It returns the targets with each name fixed at its place. On an error no GPU has
/// been touched.
pub fn prepare(job: &mut Job<'_>, host_plan: HostPlan, targets: &Targets, request: &Request) -> Result<Targets, Fault> {
    clear_the_way(job, host_plan, targets, request).inspect_err(|_| services::give_up(job))
}

fn clear_the_way(
    job: &mut Job<'_>,
    mut host_plan: HostPlan,
    targets: &Targets,
    request: &Request,
) -> Result<Targets, Fault> {
    let has_prepared = match request.manage_clients && host_plan.disrupts() {
        true => run_before_units(job)?,
        false => host_plan.takes_from_scheduler && schedulers::close(job)?,
    };
    if has_prepared {
        job.observe()?;
        host_plan = check(job, job.plan(targets)?, request)?;
    }
    let host_plan = wait_idle(job, host_plan, targets, request)?;
    job.check_cancel()?;
    note_forced(job, &host_plan);
    let targets = pinned(targets, &host_plan.plans);
    job.record.old = snapshot(job.observation(), &targets);
    note_clients(job, &host_plan);
    services::note(job, &host_plan.services);
    job.advance(JobState::Changing).inspect_err(|_| (job.record.stopped, job.record.services) = Default::default())?;
    naming::bind(job)?;
    stop_clients(job, &host_plan.clients, job.rules().strategy)?;
    services::make_way(job, &host_plan.services, job.rules().strategy)?;
    if host_plan.stopping().next().is_none() {
        return Ok(targets);
    }
    job.observe()?;
    schedulers::ask(job, Whom::Open)?;
    let mut now = HostPlan::of_stopped_host(job.host(), &targets, job.observation(), &job.load_services()?)?;
    // With its place fixed, a name that has to move would look like one that is asked to.
    now.services.names = host_plan.services.names;
    let now = check(job, job.with_objections(now, &targets), request)?;
    refusal(job, &now).map_or(Ok(()), Err)?;
    note_forced(job, &now);
    // A client may have changed instances as it stopped.
    job.record.old = snapshot(job.observation(), &targets);
    job.advance(JobState::Changing).map(|()| targets)
}

/// Records and logs what `force` overrides, before anything is harmed.
pub fn note_forced(job: &mut Job<'_>, host_plan: &HostPlan) {
    for overridden in &host_plan.forced {
        if !job.report.forced.contains(overridden) {
            tracing::warn!(migd_job = job.report.id, "`force` overrides this: {overridden}");
            job.report.forced.push(overridden.clone());
        }
    }
}

/// Why a plan cannot be carried out now. Where there is an objection, only its next step is given, since no wait
/// begins before that.
pub fn refusal(job: &Job<'_>, host_plan: &HostPlan) -> Option<Fault> {
    match (&host_plan.blockers[..], host_plan.objection.clone()) {
        ([], objection) => objection,
        (blockers, None) => {
            let has_queue = leases::list(job.context).is_ok_and(|list| !list.waiting.is_empty());
            let fault = in_use(job.host(), blockers, &job.report.layout);
            Some(match fault.details.remedy {
                Some(Remedy::Release { .. }) if has_queue => {
                    held_by(job.host(), blockers).and(Remedy::AwaitLeases).with_remedy(Remedy::AwaitLeases)
                }
                _ => fault,
            })
        }
        (blockers, Some(objection)) => {
            Some(Fault { details: objection.details.clone(), ..held_by(job.host(), blockers).and(objection) })
        }
    }
}

/// The outcome of a job whose preparation failed.
pub fn give_up(fault: Fault) -> Outcome {
    let had_begun = matches!(fault.kind, FaultKind::Cancelled | FaultKind::Unit);
    Outcome::missed(if had_begun { JobResult::RolledBack } else { JobResult::Refused }, fault)
}

/// Returns a plan that nothing is in the way of, once there is one. Without `wait-idle` it waits only for the work on
/// a node that the job has closed. It never waits out an objection.
fn wait_idle(
    job: &mut Job<'_>,
    mut host_plan: HostPlan,
    targets: &Targets,
    request: &Request,
) -> Result<HostPlan, Fault> {
    let wait_limit = |job: &Job<'_>, host_plan: &HostPlan| {
        let limit = request.wait_idle.or_else(|| schedulers::wait_limit(job, &host_plan.blockers));
        limit.filter(|_| host_plan.objection.is_none() && !host_plan.blockers.is_empty())
    };
    if let Some(limit) = wait_limit(job, &host_plan) {
        let mut backoff = Backoff::new(limit);
        job.while_waiting(|job| {
            while wait_limit(job, &host_plan).is_some() {
                job.gpus.release();
                job.enter(Phase::WaitIdle);
                let blockers = &job.report.blockers;
                let awaited = schedulers::awaited(blockers).or_else(|| Some(blockers.first()?.to_string()));
                job.announce(format!("waiting for {}", awaited.unwrap_or_default()));
                if !backoff.wait(&job.context.live) {
                    break;
                }
                schedulers::ask_while_waiting(job);
                job.check_cancel()?;
                leases::end_what_is_over(job.context);
                job.observe()?;
                host_plan = check(job, job.plan(targets)?, request)?;
            }
            Ok::<(), Fault>(())
        })?;
    }
    refusal(job, &host_plan).map_or(Ok(host_plan), Err)
}
