//! What a job does to units: the `before` units, stopping the clients, and bringing them back.

use std::time::Instant;

use super::schedulers::{self, Whom};
use super::state::Job;
use crate::engine::client_health::watch_unless_failing;
use crate::engine::context::Context;
use crate::engine::kind::Strategy;
use crate::engine::live::Activity;
use crate::engine::request::host_plan::HostPlan;
use crate::engine::request::stops::{restartable, running_clients, spare_dependent_work};
use crate::host::{RunningUnit, UnitWait, Verb};
use crate::model::{Fault, FaultKind, OnFailure, Phase, Settings, join};
use crate::store::{Marker, PendingUnits, add_units};

/// Closes a steered scheduler's node and runs the `before` units, and says whether there was either. A failure vetoes the job.
pub fn run_before_units(job: &mut Job<'_>) -> Result<bool, Fault> {
    let unusable = job.host().unusable(&job.settings.clients.before)?;
    if !unusable.is_empty() {
        let names = unusable.join(", ");
        let next = "unmask or correct it, or take it out of `before`";
        return Err(Fault::new(FaultKind::Vetoed, format!("the `before` unit {names} is masked or broken; {next}")));
    }
    let has_drained = schedulers::close(job)?;
    let units = job.host().present(&job.settings.clients.before)?;
    if units.is_empty() || job.is_host_in_maintenance() {
        return Ok(has_drained);
    }
    let veto = job.while_waiting(|job| {
        job.enter(Phase::Before);
        let wait = UnitWait { cancel: Some(&job.context.live.cancel), ..hook_wait(&job.settings) };
        let veto = Fault::combine(&change(job, Verb::RunHook, &units, &wait));
        if veto.is_some() {
            stop_before_units(job);
        }
        if job.check_cancel().is_err() {
            job.host().clear_failed(&units);
        }
        veto
    });
    job.check_cancel()?;
    match veto {
        Some(fault) => Err(Fault::new(FaultKind::Vetoed, format!("a `before` unit vetoed the job: {fault}"))),
        // The units may have drained a scheduler that migd does not steer.
        None => schedulers::ask(job, Whom::Unsteered).map(|_| true),
    }
}

/// Stops the `before` units. A drain that went on by itself would end after the resume.
pub fn stop_before_units(job: &mut Job<'_>) -> Vec<String> {
    let units = job.host().present(&job.settings.clients.before).unwrap_or_default();
    let failures = change(job, Verb::Stop, &units, &unit_wait(&job.settings));
    failures.into_iter().for_each(|fault| job.warn(fault));
    units
}

/// Notes a plan's clients as the ones to start again. Store the job before they are stopped.
pub fn note_clients(job: &mut Job<'_>, host_plan: &HostPlan) {
    if !host_plan.client_patterns.is_empty() {
        job.client_patterns.clone_from(&host_plan.client_patterns);
    }
    add_units(&mut job.record.stopped, restartable(&host_plan.clients));
}

/// Stops clients, and watches from now on that they come back.
pub fn stop_clients(job: &mut Job<'_>, units: &[RunningUnit], strategy: Strategy) -> Result<(), Fault> {
    if !units.is_empty() {
        let names = units.iter().map(|unit| unit.name.clone());
        watch_unless_failing(job.context, &names.filter(|name| job.record.stopped.contains(name)).collect::<Vec<_>>());
        job.outage_began.get_or_insert_with(Instant::now);
    }
    stop_units(job, units, strategy)
}

/// Stops units. Only a job that can roll back lets a cancel cut that short.
pub fn stop_units(job: &mut Job<'_>, units: &[RunningUnit], strategy: Strategy) -> Result<(), Fault> {
    if units.is_empty() {
        return Ok(());
    }
    job.lock.set_activity(Activity::StoppingClients);
    job.enter(Phase::StopClients);
    let names: Vec<String> = units.iter().map(|unit| unit.name.clone()).collect();
    let cancel = (strategy == Strategy::AllOrNothing).then_some(&job.context.live.cancel);
    let failures = change(job, Verb::Stop, &names, &UnitWait { cancel, ..unit_wait(&job.settings) });
    job.lock.set_activity(Activity::Changing);
    Fault::combine(&failures).map_or(Ok(()), |fault| {
        // The wait does not know who cancelled it.
        if fault.kind == FaultKind::Cancelled { job.check_cancel().and(Err(fault)) } else { Err(fault) }
    })
}

/// Stops the clients that someone has started in mid-job. They have seen half a layout, and start again with the rest.
pub fn stop_late_clients(job: &mut Job<'_>) {
    if job.client_patterns.is_empty() || job.gpus.touched.is_empty() || job.has_started_clients {
        return;
    }
    let stopped = running_clients(job.host(), &job.client_patterns, &job.record.permissions).and_then(|mut late| {
        spare_work(job, &mut late);
        if !late.is_empty() {
            let names = join(late.iter().map(|unit| &unit.name), ", ");
            if job.outage_began.is_some() || job.record.stopped.is_empty() {
                job.warn(format!("{names} started in the middle of the job, and so is restarted"));
            }
            add_units(&mut job.record.stopped, restartable(&late));
            job.proceed(job.record.state);
        }
        stop_clients(job, &late, Strategy::EachGpu)
    });
    stopped.unwrap_or_else(|fault| job.warn(format!("a client may have seen only part of the layout: {fault}")));
}

/// Leaves out the clients whose stop would end an unlisted unit's work on a GPU, where the job cannot be refused.
pub fn spare_work(job: &mut Job<'_>, clients: &mut Vec<RunningUnit>) {
    let warning = spare_dependent_work(job.host(), clients, &job.settings.clients, job.observation());
    warning.into_iter().for_each(|warning| job.warn(warning));
}

/// Makes the device nodes and restarts the `refresh` units.
pub fn refresh(job: &mut Job<'_>) -> Vec<Fault> {
    job.enter(Phase::StartClients);
    let mut faults = Vec::from_iter(job.gpus.create_device_nodes().err().map(Fault::from));
    if !job.record.permissions.manage_clients || job.is_host_in_maintenance() {
        return faults;
    }
    let failures = match job.host().present(&job.settings.clients.refresh) {
        Ok(units) => change(job, Verb::Restart, &units, &unit_wait(&job.settings)),
        Err(fault) => vec![fault],
    };
    // nvidia-ctk fails on a GPU with MIG on and nothing in it.
    let migs = || job.observation().gpus.iter().filter_map(|gpu| gpu.mig.as_ref());
    if migs().all(|mig| !mig.enabled) || migs().any(|mig| mig.enabled && mig.devices().is_empty()) {
        failures.into_iter().for_each(|fault| job.warn(fault));
    } else {
        faults.extend(failures);
    }
    faults
}

/// Starts the stopped clients ahead of the job's end, so that they do not wait for its services. The end starts them
/// once more, and reports those that fail.
pub fn start_stopped_clients(job: &mut Job<'_>) {
    let wait = UnitWait { cancel: Some(&job.context.live.cancel), ..unit_wait(&job.settings) };
    change(job, Verb::Start, &job.record.stopped, &wait);
    job.has_started_clients = true;
    end_outage(job);
}

fn end_outage(job: &mut Job<'_>) {
    let outage = job.outage_began.take().map_or(0.0, |began| began.elapsed().as_secs_f64());
    job.report.outage_seconds = job.report.outage_seconds.max(outage);
}

/// Starts the clients of `due`, updates the schedulers, then runs the `after` units. Returns those that failed, and why.
pub fn start_clients(job: &mut Job<'_>, due: &PendingUnits) -> (PendingUnits, Vec<Fault>) {
    let mut failed = PendingUnits::default();
    if !due.clients.is_empty() {
        job.enter(Phase::StartClients);
    }
    let mut faults = change(job, Verb::Start, &due.clients, &unit_wait(&job.settings));
    end_outage(job);
    if !faults.is_empty() {
        // If all have come up by now they are listed all the same, so that the next look at them clears the failure.
        let down = job.host().not_started(&due.clients).ok().filter(|down| !down.is_empty());
        failed.clients = down.unwrap_or_else(|| due.clients.clone());
    }
    schedulers::update(job);
    if !due.after.is_empty() && !job.is_host_in_maintenance() {
        job.enter(Phase::After);
        let failures = change(job, Verb::Restart, &due.after, &hook_wait(&job.settings));
        if !failures.is_empty() {
            failed.after.clone_from(&due.after);
        }
        faults.extend(failures);
    }
    (failed, faults)
}

/// Lets clients start under `hold-clients`, and starts those that were held.
pub fn release_held_clients(context: &Context, settings: &Settings) -> Vec<Fault> {
    if context.store.is_marked(Marker::Released) {
        return Vec::new();
    }
    if let Err(error) = context.store.mark(Marker::Released) {
        return vec![error.into()];
    }
    if settings.boot.on_failure != OnFailure::HoldClients {
        return Vec::new();
    }
    match context.host.held(&settings.clients.holdable()) {
        Ok(held) if held.is_empty() => Vec::new(),
        Ok(held) => context.host.change_units(Verb::Start, &held, &unit_wait(settings)),
        Err(fault) => vec![fault],
    }
}

/// The wait for one batch of stops or starts.
pub fn unit_wait(settings: &Settings) -> UnitWait<'static> {
    UnitWait { timeout: settings.timeouts.unit, serial: settings.clients.serial, cancel: None }
}

/// The wait for the `before` or `after` units.
fn hook_wait(settings: &Settings) -> UnitWait<'static> {
    UnitWait { timeout: settings.timeouts.hook, ..unit_wait(settings) }
}

fn change(job: &Job<'_>, verb: Verb, units: &[String], wait: &UnitWait<'_>) -> Vec<Fault> {
    if units.is_empty() {
        return Vec::new();
    }
    job.announce(format!("waiting for {}", units.join(", ")));
    job.host().change_units(verb, units, wait)
}
