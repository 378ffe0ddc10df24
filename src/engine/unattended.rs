//! What the jobs that migd starts itself have in common: nobody is there to refuse, so they work GPU by GPU.

use super::clients::{note_clients, stop_clients};
use super::converge::converge;
use super::job::Job;
use super::kind::Strategy;
use super::live::Backoff;
use super::miss::{MissKind, Misses};
use super::target::Targets;
use super::users::in_use;
use crate::model::{Fault, FaultKind, Phase, Remedy};
use crate::store::JobState;

/// Reads the GPUs, and waits up to `boot.driver-timeout` for a driver that is late.
pub fn wait_for_driver(job: &mut Job<'_>) -> Result<(), Fault> {
    let Err(mut fault) = job.gpus.observe() else { return Ok(()) };
    let mut backoff = Backoff::new(job.settings.boot.driver_timeout);
    job.while_waiting(|job| {
        loop {
            job.gpus.release();
            job.enter(Phase::WaitDriver);
            // Waiting mends neither, and each try at a mismatched driver fills the kernel log.
            let is_hopeless =
                fault.kind == FaultKind::NoPermission || fault.details.remedy == Some(Remedy::ReloadDriver);
            if is_hopeless || !backoff.wait(&job.context.live) {
                return Err(fault);
            }
            job.check_cancel()?;
            match job.gpus.observe() {
                Ok(()) => return Ok(()),
                Err(next) => fault = next,
            }
        }
    })?;
    job.enter(Phase::Plan);
    Ok(())
}

/// Whether the daemon's own stop is what ended a job that had yet to reach the driver.
pub fn is_postponed(job: &Job<'_>, fault: &Fault) -> bool {
    fault.kind == FaultKind::Cancelled && job.context.live.shared().stopping
}

/// Stops whichever clients are running, and takes each GPU as far as it will go.
pub fn reach_each(job: &mut Job<'_>, targets: &Targets, strategy: Strategy) -> Misses {
    let mut open = targets.clone();
    let mut misses = Misses::default();
    match prepare(job, &mut open, &mut misses) {
        Ok(()) => {
            job.start_clock();
            misses.extend(converge(job, &open, strategy));
        }
        Err(fault) => open.into_keys().for_each(|address| misses.add(address, MissKind::Error, fault.clone())),
    }
    misses
}

/// Moves the GPUs that cannot be worked on from `open` to `misses`, so that no client stops in vain.
fn prepare(job: &mut Job<'_>, open: &mut Targets, misses: &mut Misses) -> Result<(), Fault> {
    let survey = job.survey(open)?;
    for (address, fault) in &survey.misfits {
        misses.add(*address, MissKind::Error, fault.clone());
    }
    for plan in survey.plans.iter().filter(|plan| !plan.blockers.is_empty()) {
        misses.add(plan.address, MissKind::Error, in_use(job.host(), &plan.blockers, &job.report.layout));
    }
    open.retain(|address, _| !misses.contains(address));
    let workable = survey.plans.iter().filter(|plan| open.contains_key(&plan.address));
    let changes: usize = workable.map(|plan| plan.steps.len()).sum();
    job.planned_changes += changes;
    job.report_plans(&survey);
    if changes == 0 {
        return Ok(());
    }
    note_clients(job, &survey);
    // A full disk must not cost the layout.
    job.proceed(if job.record.state == JobState::Preparing { JobState::Changing } else { job.record.state });
    job.gpus.admit_leases();
    stop_clients(job, &survey.clients, Strategy::EachGpu)?;
    if survey.clients.is_empty() { Ok(()) } else { job.gpus.observe_again() }
}
