//! What a job does to bound units: it stops those whose instance changes, and starts them on the new one.

use std::time::Instant;

use super::clients::{refresh, start_stopped_clients, stop_late_clients, stop_units, unit_wait};
use super::naming::{self, has_bindings};
use super::state::Job;
use crate::engine::events::Event;
use crate::engine::kind::Strategy;
use crate::engine::live::Activity;
use crate::engine::names::{self, Writing};
use crate::engine::request::services::ServicePlan;
use crate::engine::request::stops::restartable;
use crate::host::{RunningUnit, ServiceFailure, Verb};
use crate::lease::queue::Scope;
use crate::model::{Fault, Phase};
use crate::store::{DueServices, JobState, MaintenanceRecord, add_units};

/// Notes a plan's services as the ones to start. Store the job before they are stopped.
pub fn note(job: &mut Job<'_>, plan: &ServicePlan) {
    let stopped = restartable(&plan.stop);
    // A rollback starts only what ran.
    let is_undoing = job.record.state == JobState::RollingBack && !job.rules().is_fresh_start;
    let new = plan.start.iter().filter(|unit| !is_undoing && !plan.leaving.contains_key(*unit)).cloned().collect();
    job.record.services.add(DueServices { stopped, new });
    job.services.required.clone_from(&plan.required);
    job.services.has_started = false;
}

/// Stops the services whose instance is about to change, and then removes the files of those names, so that none can
/// start again meanwhile.
pub fn make_way(job: &mut Job<'_>, plan: &ServicePlan, strategy: Strategy) -> Result<(), Fault> {
    let mut units = plan.stop.clone();
    // One that was down when the plan was made may have started since, before its binding took hold.
    let down: Vec<String> = plan.start.iter().filter(|unit| !plan.leaving.contains_key(*unit)).cloned().collect();
    units.extend(running_among(job, &down)?);
    stop(job, &units, strategy)?;
    plan.withdrawn().try_for_each(|name| names::remove_files(job.context, name))
}

/// Starts the services on the verified GPUs before the choice is saved, so that the job can still roll back. An error
/// is the reason to do that.
pub fn start_before_commit(job: &mut Job<'_>) -> Result<(), Fault> {
    if job.record.services.is_empty() || job.host().gate_is_closed() {
        return Ok(());
    }
    stop_late_clients(job);
    job.advance(JobState::StartingServices)?;
    job.gpus.release();
    job.gpus.update_leases(Scope::Nothing);
    job.context.live.shared().final_failure.clone_from(&job.lock.guard.state().failure);
    job.lock.set_activity(Activity::StartingClients);
    (job.context.observer)(Event::GpusFinal);
    job.is_refreshed = !job.gpus.touched.is_empty() && refresh(job).is_empty();
    naming::publish(job, Writing::Missing)?;
    let started = queue_starts(job);
    start_stopped_clients(job);
    let outcome = await_up(job, started, true);
    job.lock.set_activity(Activity::StartingClients);
    outcome
}

/// Stops what `start_before_commit` has started, and keeps the job from starting what did not run before it.
pub fn turn_back(job: &mut Job<'_>) {
    if job.record.state == JobState::StartingServices {
        job.enter(Phase::RollBack);
        let due: Vec<String> = job.record.services.all().cloned().collect();
        let stopped = running_among(job, &due).and_then(|units| {
            let names = units.iter().map(|unit| unit.name.clone());
            add_units(&mut job.record.services.stopped, names.filter(|unit| !due.contains(unit)));
            // A queued start is ended too.
            let queued = due.iter().filter(|name| units.iter().all(|unit| unit.name != **name)).cloned();
            stop(job, &queued.map(RunningUnit::new).chain(units.clone()).collect::<Vec<_>>(), Strategy::RollBack)
        });
        stopped.unwrap_or_else(|fault| job.warn(fault));
        job.host().clear_failed(&job.record.services.new);
        job.lock.set_activity(Activity::Changing);
    }
    job.has_started_clients = false;
    job.record.services.new.clear();
    job.report.started.clear();
    job.services.faults.clear();
    job.services.has_started = false;
}

/// Takes back the bindings of a job that gives up before any GPU has changed.
pub fn give_up(job: &mut Job<'_>) {
    turn_back(job);
    if job.record.state == JobState::Changing && has_bindings(job) {
        job.proceed(JobState::RollingBack);
    }
}

/// Queues the start of each due unit that may run now, and returns the bound ones among them. One that maintenance
/// holds back is left to the end of that.
pub fn queue_starts(job: &mut Job<'_>) -> Vec<String> {
    if job.record.services.is_empty() || std::mem::replace(&mut job.services.has_started, true) {
        return Vec::new();
    }
    let store = &job.context.store;
    let bindings = store.bindings(&job.host().boot_id().unwrap_or_default());
    let was_bound = job.record.replaces.as_ref().map(|choice| choice.bindings()).unwrap_or_default();
    let (mut units, mut bound, mut waiting) = (Vec::new(), Vec::new(), Vec::new());
    for unit in job.record.services.all().cloned() {
        match bindings.get(&unit) {
            Some(Some(name)) if names::has_files(job.context, name) => bound.push(unit.clone()),
            Some(Some(_)) => {
                waiting.push(unit);
                continue;
            }
            None if !was_bound.contains_key(&unit) && job.record.services.stopped.contains(&unit) => {}
            _ => continue,
        }
        units.push(unit);
    }
    if let Some(mut maintenance) = store.record::<MaintenanceRecord>().ok().flatten().filter(|_| !waiting.is_empty()) {
        add_units(&mut maintenance.services, waiting);
        job.warn_unless(store.save_record(&maintenance));
    }
    if !units.is_empty() {
        job.enter(Phase::StartServices);
        // A start that is refused shows in the wait, with its cause in the journal.
        for fault in job.host().change_units(Verb::QueueStart, &units, &unit_wait(&job.settings)) {
            job.warn(fault);
        }
    }
    job.report.started.clone_from(&bound);
    bound
}

/// Waits for the services that the end of a job has started. A boot job waits for none.
pub fn await_at_end(job: &mut Job<'_>, started: Vec<String>) {
    if !started.is_empty() && !job.rules().is_fresh_start && !job.host().gate_is_closed() {
        // A cancel only ends the wait, since there is nothing left to undo.
        let _ = await_up(job, started, false);
    }
}

/// Waits until each service is up or has failed. If `may_roll_back`, the failure of a required one ends the wait.
fn await_up(job: &mut Job<'_>, mut waiting: Vec<String>, may_roll_back: bool) -> Result<(), Fault> {
    job.lock.set_activity(Activity::StartingServices);
    while !waiting.is_empty() {
        job.enter(Phase::StartServices);
        job.announce(format!("waiting for {}", waiting.join(", ")));
        match job.host().await_services(&waiting, &job.context.live.cancel) {
            Ok(active_for) => {
                let outage = job.services.outage_began.map(|began| began.elapsed().saturating_sub(active_for));
                job.report.outage_seconds = job.report.outage_seconds.max(outage.unwrap_or_default().as_secs_f64());
                break;
            }
            Err(ServiceFailure { unit: Some(unit), fault })
                if !(may_roll_back && job.services.required.contains(&unit)) =>
            {
                waiting.retain(|other| *other != unit);
                job.report.started.retain(|other| *other != unit);
                let is_rolled_back = job.record.state == JobState::RollingBack;
                job.services.faults.push(if is_rolled_back { fault.within("after the rollback") } else { fault });
            }
            Err(ServiceFailure { fault, .. }) => return job.check_cancel().and(Err(fault)),
        }
    }
    Ok(())
}

/// Those of `units` that run, with their dependents and triggers.
fn running_among(job: &Job<'_>, units: &[String]) -> Result<Vec<RunningUnit>, Fault> {
    if units.is_empty() {
        return Ok(Vec::new());
    }
    let states = job.host().service_states(units)?;
    let running: Vec<String> = states.into_iter().filter(|(_, state)| state.runs()).map(|(unit, _)| unit).collect();
    if running.is_empty() { Ok(Vec::new()) } else { job.host().running(&running) }
}

fn stop(job: &mut Job<'_>, units: &[RunningUnit], strategy: Strategy) -> Result<(), Fault> {
    if !units.is_empty() {
        job.services.outage_began.get_or_insert_with(Instant::now);
    }
    stop_units(job, units, strategy)
}
