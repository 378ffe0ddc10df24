//! What the jobs that migd starts itself have in common: nobody is there to refuse, so they work GPU by GPU.

use super::clients::{note_clients, spare_work, stop_clients};
use super::converge::converge;
use super::gpu_failures::{GpuFailureKind, GpuFailures};
use super::state::Job;
use super::{naming, services};
use crate::backoff::Backoff;
use crate::engine::kind::Strategy;
use crate::engine::processes::in_use;
use crate::engine::request::name_sites::pinned;
use crate::engine::request::target::Targets;
use crate::model::{Fault, FaultKind, Phase, Remedy};
use crate::store::JobState;

/// Reads the GPUs, and waits up to `boot.driver-timeout` for a driver that is late.
pub fn wait_for_driver(job: &mut Job<'_>) -> Result<(), Fault> {
    let Err(mut fault) = job.observe() else { return Ok(()) };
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
            match job.observe() {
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
pub fn reach_each(job: &mut Job<'_>, targets: &Targets, strategy: Strategy) -> GpuFailures {
    let mut open = targets.clone();
    let mut failed = GpuFailures::default();
    match prepare(job, &mut open, &mut failed) {
        Ok(()) => {
            job.start_clock();
            failed.extend(converge(job, &open, strategy));
            if let Err(fault) = naming::assign(job, &open) {
                let named = open.iter().filter(|(_, target)| target.want.has_names());
                named.for_each(|(address, _)| failed.add(*address, GpuFailureKind::Error, fault.clone()));
            }
        }
        Err(fault) => open.into_keys().for_each(|address| failed.add(address, GpuFailureKind::Error, fault.clone())),
    }
    failed
}

/// Moves the GPUs that cannot be worked on from `open` to `failed`, so that no client stops in vain.
fn prepare(job: &mut Job<'_>, open: &mut Targets, failed: &mut GpuFailures) -> Result<(), Fault> {
    let mut host_plan = job.plan(open)?;
    for (address, fault) in &host_plan.misfits {
        failed.add(*address, GpuFailureKind::Error, fault.clone());
    }
    for plan in host_plan.plans.iter().filter(|plan| !plan.blockers.is_empty()) {
        failed.add(plan.address, GpuFailureKind::Error, in_use(job.host(), &plan.blockers, &job.report.layout));
    }
    open.retain(|address, _| !failed.contains(address));
    job.report_plans(&host_plan);
    if !failed.is_empty() && host_plan.services.has_work() {
        host_plan.services = job.plan(open)?.services;
    }
    *open = pinned(open, &host_plan.plans);
    let workable = host_plan.plans.iter().filter(|plan| open.contains_key(&plan.address));
    let changes: usize = workable.map(|plan| plan.steps.len()).sum();
    job.planned_changes += changes;
    host_plan.services.warnings.iter().for_each(|warning| job.warn(warning));
    if changes == 0 && !host_plan.services.has_work() {
        return Ok(());
    }
    if changes == 0 {
        host_plan.clients.clear();
    }
    spare_work(job, &mut host_plan.clients);
    note_clients(job, &host_plan);
    services::note(job, &host_plan.services);
    // A full disk must not cost the layout.
    job.proceed(if job.record.state == JobState::Preparing { JobState::Changing } else { job.record.state });
    job.gpus.admit_leases();
    naming::bind(job).unwrap_or_else(|fault| job.warn(fault));
    stop_clients(job, &host_plan.clients, Strategy::EachGpu)?;
    services::make_way(job, &host_plan.services, Strategy::EachGpu)?;
    if host_plan.stopping().next().is_none() { Ok(()) } else { job.observe_again() }
}
