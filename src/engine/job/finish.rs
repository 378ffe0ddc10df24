//! The end of every job, whatever its outcome: starts the stopped units, and stores the report and any failure.

use std::time::Instant;

use super::clients::{refresh, release_held_clients, start_clients, stop_late_clients};
use super::outcome::{Ending, Outcome};
use super::state::Job;
use super::{naming, services};
use crate::engine::client_health::{failing_among, failing_since_restart, watch};
use crate::engine::events::{self, Event};
use crate::engine::live::Activity;
use crate::engine::names::Writing;
use crate::engine::query::publisher::publish;
use crate::engine::query::status::status_at_rest;
use crate::engine::request::services::Revival;
use crate::lease::queue::Scope;
use crate::model::{Fault, JobReport, JobResult, Phase};
use crate::store::{Failure, FailureCause, JobRecord, Marker, PendingUnits, add_units};

/// Ends the job: starts its units again, stores its report, and announces it.
pub fn finish(mut job: Job<'_>, outcome: Outcome) -> JobReport {
    let ending = outcome.ending;
    outcome.write_to(&mut job.report);
    let context = job.context;
    // Clients open the GPUs as they start, and must not meet a handle of ours.
    job.gpus.release();
    let mut failure = job.lock.guard.state().failure.clone();
    if job.report.result != JobResult::Rebooting {
        stop_late_clients(&mut job);
        if !job.gpus.lost_driver() && !job.observation().gpus.is_empty() {
            job.gpus.update_leases(Scope::Restoring).into_iter().for_each(|warning| job.warn(warning));
        }
        failure = bring_back(&mut job, failure, ending);
    }
    if job.report.error.is_none() {
        // Only now, so that the clients do not wait for one more synced write.
        let remembered = job.lock.guard.remember_change(&job.record);
        job.warn_unless(remembered);
    }
    complete_report(&mut job);
    note_driver(&mut job);

    let unfinished = match ending {
        _ if job.report.result == JobResult::Rebooting => Some(job.record.clone()),
        Ending::Postponed => {
            let earlier = job.lock.guard.state().running.clone().unwrap_or_else(|| job.record.clone());
            Some(JobRecord { services: earlier.services.clone(), ..earlier.without_units() })
        }
        _ => None,
    };
    {
        let mut shared = context.live.shared();
        shared.reboot_asked = (job.report.result == JobResult::Rebooting).then(Instant::now);
        if unfinished.is_none() {
            shared.ended_job = shared.ended_job.max(job.report.id);
        }
    }
    let unstored = job.lock.guard.end(&job.report, unfinished, failure);
    unstored.into_iter().for_each(|error| job.warn(error));
    events::log_end(&job.report);

    let status = status_at_rest(context, &job.gpus.reading());
    publish(context, &status);
    let report = job.report.clone();
    drop(job);
    (context.observer)(Event::Finished(Box::new(report.clone()), Box::new(status)));
    report
}

/// Makes the instances usable, in this order: the files of names, device nodes, `refresh` units, services, held
/// clients, stopped clients, `after` units. Returns the failure that stands afterwards.
fn bring_back(job: &mut Job<'_>, mut standing: Option<Failure>, ending: Ending) -> Option<Failure> {
    let is_ready = job.report.result.is_success() && (job.rules().is_fresh_start || job.holds_saved_choice());
    let may_be_stale = ending != Ending::Plain && !job.observation().gpus.is_empty();
    let mut due = PendingUnits {
        refresh: !job.is_refreshed && (may_be_stale || !job.gpus.touched.is_empty()),
        clients: job.record.stopped.clone(),
        after: job.record.after.clone(),
    };
    if is_ready && job.record.permissions.manage_clients {
        due.add(PendingUnits { clients: failed_clients(job, standing.as_ref()), ..PendingUnits::default() });
    }
    if job.report.result.is_success() {
        due.add(clear_earlier_failure(job, &mut standing, is_ready));
    }
    // The gate opens next, and the bound units behind it need their files.
    let unpublished = naming::bind(job).and(naming::publish(job, Writing::All)).err();
    job.services.faults.extend(unpublished);
    job.context.live.shared().final_failure = lasting_failure(job, standing.clone(), PendingUnits::default(), ending);
    job.lock.set_activity(Activity::StartingClients);
    (job.context.observer)(Event::GpusFinal);

    let mut faults = if due.refresh { refresh(job) } else { Vec::new() };
    let refresh_failed = !faults.is_empty();
    if due.refresh {
        // The CDI specs take the libraries from NVIDIA's, which the `refresh` units have just written.
        naming::publish(job, Writing::All).unwrap_or_else(|fault| job.warn(fault));
    }
    naming::warn_of_missing_libraries(job);
    let started = services::queue_starts(job);
    if is_ready {
        faults.extend(release_held_clients(job.context, &job.settings));
    }
    let (failed, more) = start_clients(job, &due);
    faults.extend(more);
    report_unit_errors(&mut job.report, &faults);
    // A service that fails degrades the job and not the host, so the failure is settled before the wait for them.
    let failure = lasting_failure(job, standing, PendingUnits { refresh: refresh_failed, ..failed }, ending);
    services::await_at_end(job, started);
    report_unit_errors(&mut job.report, &job.services.faults);
    failure
}

fn report_unit_errors(report: &mut JobReport, faults: &[Fault]) {
    report.unit_errors.extend(faults.iter().map(Fault::to_string));
    if !faults.is_empty() && report.result != JobResult::Failed {
        report.result = JobResult::Degraded;
    }
}

/// The failed clients that the job starts although it has not stopped them. A reapply, or the end of maintenance, also
/// takes those that have failed since an earlier job restarted them.
fn failed_clients(job: &Job<'_>, earlier: Option<&Failure>) -> Vec<String> {
    let mut names = failed_without_layout(job, earlier);
    if job.services.revival != Revival::None && !job.rules().is_fresh_start {
        add_units(
            &mut names,
            failing_since_restart(job.context).into_iter().filter(|unit| !unit.is_looping).map(|unit| unit.name),
        );
    }
    names
}

/// The listed units that have failed, where this job ends a time in which the host ran without its layout: after a
/// failed boot job, or a driver reload. systemd has given up on them, so the job starts them.
fn failed_without_layout(job: &Job<'_>, earlier: Option<&Failure>) -> Vec<String> {
    let has_lacked_layout = job.rules().is_fresh_start || earlier.is_some_and(|it| it.cause >= FailureCause::Boot);
    if !has_lacked_layout || !job.context.store.is_marked(Marker::Booted) {
        return Vec::new();
    }
    let failed = failing_among(job.context, &job.settings.gated_units()).into_iter().filter(|unit| !unit.is_looping);
    let bound = job.saved().bindings();
    let names: Vec<String> = failed.map(|unit| unit.name).filter(|unit| !bound.contains_key(unit)).collect();
    watch(job.context, &names);
    names
}

/// Takes out of an earlier failure what this job's success has mended. Returns the units to try again.
fn clear_earlier_failure(job: &Job<'_>, earlier: &mut Option<Failure>, is_ready: bool) -> PendingUnits {
    let Some(failure) = earlier else { return PendingUnits::default() };
    if job.rules().is_fresh_start {
        let units = std::mem::take(&mut failure.units);
        earlier.take_if(|failure| failure.cause != FailureCause::AfterReboot);
        // A boot starts the units by itself, and a driver reload does not.
        return if job.context.store.is_marked(Marker::Booted) { units } else { PendingUnits::default() };
    }
    let may_start = job.record.permissions.manage_clients && (is_ready || failure.cause < FailureCause::Boot);
    let retried = if may_start { std::mem::take(&mut failure.units) } else { PendingUnits::default() };
    earlier.take_if(|failure| failure.units.is_empty() && (is_ready || failure.cause == FailureCause::Units));
    retried
}

/// The failure that lasts, given the job's result and what still stands of an earlier one.
fn lasting_failure(job: &Job<'_>, standing: Option<Failure>, units: PendingUnits, ending: Ending) -> Option<Failure> {
    let cause = match job.report.result {
        _ if ending == Ending::Postponed => return standing,
        JobResult::Failed if ending == Ending::AfterReboot => FailureCause::AfterReboot,
        JobResult::Failed => job.rules().failure,
        JobResult::Degraded if job.report.rollback_error.is_some() => FailureCause::Gpus,
        JobResult::Degraded => FailureCause::Units,
        _ => return standing,
    };
    let Fault { message, details, .. } = job.report.fault()?;
    let mut failure = Failure { cause, message, gpus: details.gpus, units };
    if let Some(standing) = standing {
        failure.units.add(standing.units);
        if standing.cause > failure.cause {
            failure.cause = standing.cause;
            // The journal and the history have the lesser trouble, and the state has to say why it is what it is.
            failure.message = standing.message;
            failure.gpus = standing.gpus;
        }
    }
    Some(failure)
}

fn complete_report(job: &mut Job<'_>) {
    job.enter(Phase::Done);
    add_units(&mut job.report.stopped, job.record.stopped.iter().chain(&job.record.services.stopped).cloned());
    job.report.cancelled_by = job.context.live.shared().cancelled_by.clone();
    for mig in job.gpus.observation.gpus.iter().filter_map(|gpu| gpu.mig.as_ref()) {
        mig.devices().into_iter().for_each(|(name, count)| *job.report.devices.entry(name).or_default() += count);
    }
}

/// Notes what the next boot job needs to know. A driver that went away in mid-job has lost the instances of every GPU,
/// just as at a boot.
fn note_driver(job: &mut Job<'_>) {
    let store = &job.context.store;
    if job.gpus.lost_driver() {
        return job.warn_unless(store.mark(Marker::DriverLost));
    }
    if job.rules().is_fresh_start {
        job.warn_unless(store.unmark(Marker::DriverLost));
    }
    let has_read = !job.observation().gpus.is_empty() && job.report.result != JobResult::Rebooting;
    if has_read && !store.is_marked(Marker::GpusRead) {
        job.warn_unless(store.mark(Marker::GpusRead));
    }
}
