//! Maintenance: a time in which the units of some GPUs stay down, as for a driver upgrade.

use super::recover::recover;
use crate::engine::context::Context;
use crate::engine::holders::Holders;
use crate::engine::job::clients::stop_units;
use crate::engine::job::finish::finish;
use crate::engine::job::outcome::{Ending, Outcome};
use crate::engine::job::prepare::{note_forced, refusal, refuse_to_stop_caller};
use crate::engine::job::schedulers::{self, Whom};
use crate::engine::job::state::Job;
use crate::engine::kind::Strategy;
use crate::engine::names;
use crate::engine::processes::{for_report, open_handles};
use crate::engine::request::host_plan::HostPlan;
use crate::engine::request::stops::{dependent_work, restartable, running_clients, without_bound};
use crate::engine::request::target::Targets;
use crate::host::RunningUnit;
use crate::model::{Fault, Gpu, GpuRef, JobKind, JobReport, JobResult, Maintenance, Request, Requester, join};
use crate::store::{MaintenanceRecord, Marker, add_units};

/// Stops the units of the request's GPUs, and with all GPUs the clients. A second request adds its GPUs to the first.
pub fn begin(
    context: &Context,
    request: &Request,
    reason: &str,
    by: &Requester,
    accepted: impl FnOnce(u64),
) -> Result<JobReport, Fault> {
    let settings = context.sources.settings()?;
    recover(context)?;
    let mut job = Job::new(context, settings, JobKind::Maintenance, &by.name)?;
    job.guard().flush()?;
    job.require_no_other()?;
    // No job closes a scheduler's node for this, so each counts as one that migd does not steer.
    job.holders = Holders::new(context, &job.settings, &Request { manage_clients: false, ..request.clone() });
    job.take_holders();
    // A driver that is half upgraded cannot be read, and the whole host needs no read.
    job.observe().or_else(|fault| if request.gpus.is_empty() { Ok(()) } else { Err(fault) })?;
    let mut record = widened(&job, request, reason)?;
    let host_plan = plan(&mut job, &record.terms)?;
    refuse_to_stop_caller(&job, &host_plan, by)?;
    refusal(&job, &host_plan).map_or(Ok(()), Err)?;

    add_units(&mut record.clients, restartable(&host_plan.clients));
    add_units(&mut record.services, restartable(&host_plan.services.stop));
    job.rename("begin");
    job.begin()?;
    job.announce_start("begin");
    accepted(job.report.id);
    note_forced(&mut job, &host_plan);
    let outcome = match context.store.save_record(&record).and_then(|()| context.store.mark_maintenance()) {
        Ok(()) => stop(&mut job, &host_plan, &record.terms),
        Err(error) => Outcome::missed(JobResult::Refused, error.into()),
    };
    Ok(finish(job, outcome))
}

/// Ends maintenance, once `job` has reapplied the layout. The job's own end then starts what maintenance has stopped.
pub fn end(job: &mut Job<'_>) -> Outcome {
    let store = &job.context.store;
    let Some(record) = store.maintenance() else {
        return if job.gpus.touched.is_empty() { Outcome::unchanged(false) } else { Outcome::applied() };
    };
    add_units(&mut job.record.stopped, record.clients);
    add_units(&mut job.record.services.stopped, record.services);
    (job.services.has_started, job.is_refreshed) = (false, false);
    job.proceed(job.record.state);
    let removed = store.unmark(Marker::Maintenance).and_then(|()| store.remove_record::<MaintenanceRecord>());
    job.services.faults.extend(removed.err().map(Fault::from));
    // The driver may be a new one, so the `refresh` units must run.
    Outcome { ending: Ending::Inherited, ..Outcome::applied() }
}

/// The maintenance that is under way, if any, with the request's GPUs added.
fn widened(job: &Job<'_>, request: &Request, reason: &str) -> Result<MaintenanceRecord, Fault> {
    let observation = job.observation();
    let is_known = |device: &GpuRef| {
        observation.gpus.iter().any(|gpu| device.matches(gpu))
            || observation.lost.iter().any(|lost| lost.address.is_some() && device.matches_lost(lost))
    };
    GpuRef::require_readable(&request.gpus, is_known, &observation.lost)?;
    let present = observation.gpus.iter().filter(|gpu| request.gpus.iter().any(|device| device.matches(gpu)));
    let lost = observation.lost.iter().filter(|lost| request.gpus.iter().any(|device| device.matches_lost(lost)));
    let mut gpus: Vec<_> = present.map(|gpu| gpu.address).chain(lost.filter_map(|lost| lost.address)).collect();
    let (requested_by, since_usec) = (job.report.requested_by.clone(), job.report.started_usec);
    let mut terms = Maintenance { gpus: Vec::new(), reason: reason.to_owned(), requested_by, since_usec };
    let Some(earlier) = job.context.store.record::<MaintenanceRecord>()? else {
        return Ok(MaintenanceRecord { terms: Maintenance { gpus, ..terms }, ..MaintenanceRecord::default() });
    };
    if !gpus.is_empty() && !earlier.terms.is_for_whole_host() {
        gpus.extend(&earlier.terms.gpus);
        gpus.sort();
        gpus.dedup();
        terms.gpus = gpus;
    }
    if reason.is_empty() {
        terms.reason.clone_from(&earlier.terms.reason);
    }
    Ok(MaintenanceRecord { terms: Maintenance { since_usec: earlier.terms.since_usec, ..terms }, ..earlier })
}

/// The units to stop, and the work that their stop would harm.
fn plan(job: &mut Job<'_>, terms: &Maintenance) -> Result<HostPlan, Fault> {
    let mut host_plan = HostPlan::default();
    host_plan.stops_all = terms.is_for_whole_host();
    if host_plan.stops_all {
        schedulers::ask(job, Whom::Unasked)?;
    }
    let (host, settings, permissions) = (job.host(), &job.settings.clients, &job.record.permissions);
    let withheld = job.context.store.names().into_iter().filter(|record| names::is_withheld(record, Some(terms)));
    let services: Vec<String> = withheld.flat_map(|record| record.units).collect();
    if !services.is_empty() {
        host_plan.services.stop = running_clients(host, &services, permissions)?;
    }
    if host_plan.stops_all {
        let patterns = without_bound(host, settings.stoppable(), job.saved().bindings().keys())?;
        host_plan.clients = running_clients(host, &patterns, permissions)?;
        host_plan.clients.retain(|client| host_plan.services.stop.iter().all(|unit| unit.name != client.name));
    }
    let work = dependent_work(host, &host_plan.stopping().cloned().collect::<Vec<_>>(), settings, job.observation());
    work.into_iter().filter(|(unit, _)| !services.contains(unit)).for_each(|(_, it)| host_plan.add_blocker(it));
    Ok(job.with_objections(host_plan, &Targets::new()))
}

/// Stops the units, and warns of whatever still has the GPUs open. The job's end removes the files of their names.
fn stop(job: &mut Job<'_>, host_plan: &HostPlan, terms: &Maintenance) -> Outcome {
    let units: Vec<RunningUnit> = host_plan.stopping().cloned().collect();
    job.report.stopped = units.iter().map(|unit| unit.name.clone()).collect();
    job.gpus.release();
    let stopped = stop_units(job, &units, Strategy::EachGpu);
    job.services.faults.extend(stopped.err());
    let gpus: Vec<&Gpu> = job.observation().gpus.iter().filter(|gpu| terms.covers(gpu.address)).collect();
    let left = for_report(job.host(), &open_handles(job.host(), &gpus));
    if !left.is_empty() {
        job.warn(format!("migd stops no process, and these still have a GPU open: {}", join(left, "; ")));
    }
    Outcome::applied()
}
