//! `cancel`, `forget` and `reset-failed`: requests that change what migd remembers, and no instance.
//! Each that changes anything enters the history, with who asked.

use super::boot::reboot_is_coming;
use super::recover::recover;
use crate::engine::context::Context;
use crate::engine::events;
use crate::engine::job::clients::{release_held_clients, start_clients};
use crate::engine::job::converge::converge;
use crate::engine::job::naming;
use crate::engine::job::outcome::Outcome;
use crate::engine::job::state::Job;
use crate::engine::kind::Strategy;
use crate::engine::leases;
use crate::engine::processes::in_use;
use crate::engine::request::parked::{cancellations, remainder};
use crate::engine::request::target::stored_targets;
use crate::model::{
    Fault, FaultKind, Gpu, GpuRef, Holding, JobKind, Lease, Observation, Phase, Remedy, Requester, join,
};
use crate::store::{Choice, Failure, FailureCause, JobRecord, Marker, NamePart, PendingUnits, State};

/// Asks the running job to roll back, ends an interrupted one, or withdraws the parked one.
/// With no id it takes whichever there is.
pub fn cancel(context: &Context, id: Option<u64>, by: &Requester) -> Result<(), Fault> {
    let is_meant = |job: u64| id.is_none_or(|id| id == job);
    if reboot_is_coming(context) {
        return Err(Fault::new(FaultKind::Busy, "the host is already rebooting, and the next boot finishes the job"));
    }
    if context.live.cancel_job(is_meant, &by.name) {
        return Ok(());
    }
    let state = context.store.load::<State>().value;
    if state.running.is_some_and(|job| is_meant(job.id)) {
        let elsewhere = "that job belongs to a `migctl --direct`; interrupt it there";
        return match recover(context) {
            Ok(Some(_)) => Ok(()),
            Err(fault) if fault.kind != FaultKind::Busy => Err(fault),
            _ => Err(Fault::new(FaultKind::Busy, elsewhere)),
        };
    }
    let no_job = || Fault::new(FaultKind::NoJob, "there is no such job to cancel").advise(Remedy::ListJobs);
    let parked = state.parked.filter(|job| is_meant(job.id)).ok_or_else(no_job)?;
    let mut job = begin(context, JobKind::Cancel, by)?;
    job.guard().flush()?;
    if job.lock.guard.state().parked.as_ref() != Some(&parked) {
        return Err(no_job());
    }
    job.rename(&parked.layout);
    withdraw_parked(&mut job, None)?;
    let failure = job.lock.guard.state().failure.clone();
    end(&mut job, failure)
}

/// Releases GPUs from the saved choice; all of them if none is named.
pub fn forget(context: &Context, devices: &[GpuRef], by: &Requester) -> Result<(), Fault> {
    leases::end_what_is_over(context);
    let mut job = begin(context, JobKind::Forget, by)?;
    context.store.refuse_later_choice()?;
    job.guard().flush()?;
    refuse_to_strand_leases(&mut job, devices)?;
    job.rename("all GPUs");
    let (mut left, mut still_parked, mut released) = (None, None, Vec::new());
    if !devices.is_empty() {
        job.observe()?;
        let mut choice = job.choice.get()?.cloned().unwrap_or_default();
        let devices = devices.iter().map(|device| identify(device, &choice, job.observation()));
        let devices: Vec<GpuRef> = devices.collect::<Result<_, _>>()?;
        job.rename(&format!("GPU {}", join(&devices, ", ")));
        choice.release(&devices, job.observation());
        let is_forgotten = |address| devices.contains(&GpuRef::Address(address));
        let parked = job.lock.guard.state().parked.as_ref();
        still_parked = parked.and_then(|parked| remainder(parked, is_forgotten, &choice, job.observation()));
        left = Some(choice).filter(|choice| choice.manages_any(job.observation()));
        released = devices;
    }
    // A parked job would save its choice again at the next boot.
    withdraw_parked(&mut job, still_parked)?;
    job.record.replaces = job.choice.get().ok().flatten().cloned().filter(|saved| Some(saved) != left.as_ref());
    job.replace_choice(left.clone())?;
    let is_released = |part: &NamePart| released.is_empty() || released.contains(&GpuRef::Address(part.address));
    naming::release(&job, |record| record.parts.iter().all(is_released))?;
    let remembered = job.lock.guard.remember_change(&job.record);
    job.warn_unless(remembered);
    let is_ready = left.as_ref().is_none_or(|left| left.holds(job.observation()));
    let failure = job.lock.guard.state().failure.clone().and_then(|failure| {
        // What is left of the choice does not answer for a target that was never saved.
        let is_answered = left.is_none() || (is_ready && failure.cause != FailureCause::AfterReboot);
        if is_answered && failure.cause != FailureCause::Units { units_failure(failure.units) } else { Some(failure) }
    });
    let may_start = is_ready && failure.as_ref().is_none_or(|failure| failure.cause == FailureCause::Units);
    end(&mut job, failure)?;
    if may_start { release_held(&job) } else { Ok(()) }
}

/// Refuses while any of these GPUs, or of all, has a leased instance. Where the driver is gone, so are those.
fn refuse_to_strand_leases(job: &mut Job<'_>, devices: &[GpuRef]) -> Result<(), Fault> {
    job.gpus.lock_out_leases();
    if leases::ledger(job.context).is_ok_and(|ledger| !ledger.leases.is_empty()) {
        job.observe().or_else(|fault| if fault.kind == FaultKind::NoDriver { Ok(()) } else { Err(fault) })?;
    }
    let is_named = |gpu: &&Gpu| GpuRef::selects(devices, gpu);
    let named = job.observation().gpus.iter().filter(is_named);
    let blockers: Vec<Holding> = named.flat_map(Gpu::leases).map(Lease::holding).collect();
    if blockers.is_empty() { Ok(()) } else { Err(in_use(job.host(), &blockers, "")) }
}

/// Clears `failed` and `degraded`, lets every target reboot again, and discards damaged state files.
/// Held clients start if the GPUs hold the saved choice.
pub fn reset_failed(context: &Context, by: &Requester) -> Result<(), Fault> {
    let mut job = begin(context, JobKind::ResetFailed, by)?;
    leases::discard_damage(context)?;
    context.store.unwatch_clients()?;
    let mut down = PendingUnits::default();
    if job.guard().reset()? {
        // The damaged file may have been all that knew of the clients which a job had stopped.
        down.clients = job.host().enabled_but_down(&job.settings.clients.stoppable())?;
    }
    let is_held = !context.store.is_marked(Marker::Released);
    let is_ready = (is_held || !down.is_empty()) && job.observe().is_ok() && job.holds_saved_choice();
    job.gpus.release();
    let mut faults = Vec::new();
    if is_ready {
        faults.extend(release_held(&job).err());
        let (failed, more) = start_clients(&mut job, &down);
        faults.extend(more);
        down = failed;
    }
    end(&mut job, units_failure(down))?;
    Fault::combine(&faults).map_or(Ok(()), Err)
}

/// Takes the lock, once an interrupted job has been ended. One that is rebooting the host would outlive the edit.
fn begin<'e>(context: &'e Context, kind: JobKind, by: &Requester) -> Result<Job<'e>, Fault> {
    recover(context)?;
    let mut job = Job::new(context, context.usable_settings(), kind, &by.name)?;
    job.require_no_other()?;
    job.record.permissions.reset = false;
    Ok(job)
}

fn end(job: &mut Job<'_>, failure: Option<Failure>) -> Result<(), Fault> {
    job.gpus.release();
    job.enter(Phase::Done);
    Outcome::applied().write_to(&mut job.report);
    let unstored = job.lock.guard.end(&job.report, None, failure);
    unstored.into_iter().for_each(|error| job.warn(error));
    events::log_edit(&job.report);
    Ok(job.guard().flush()?)
}

/// The failure of a host on which only these units are amiss, if there are any.
fn units_failure(units: PendingUnits) -> Option<Failure> {
    let refresh = units.refresh.then(|| "the `refresh` units".to_owned());
    let names = join(refresh.iter().chain(&units.clients).chain(&units.after), ", ");
    let message = format!("these units have not been restarted yet: {names}");
    (!units.is_empty()).then(|| Failure { cause: FailureCause::Units, message, gpus: Vec::new(), units })
}

fn release_held(job: &Job<'_>) -> Result<(), Fault> {
    Fault::combine(&release_held_clients(job.context, &job.settings)).map_or(Ok(()), Err)
}

/// Drops all of the parked job but `rest`, and cancels the pending modes that the next reboot would bring about.
fn withdraw_parked(job: &mut Job<'_>, rest: Option<JobRecord>) -> Result<(), Fault> {
    let Some(parked) = job.lock.guard.state().parked.clone() else { return Ok(()) };
    match job.observe() {
        Ok(()) => {
            let targets = stored_targets(&cancellations(&parked, rest.as_ref(), job.observation()));
            converge(job, &targets, Strategy::RollBack).fault().map_or(Ok(()), Err)?;
        }
        // Or a host whose cards are all gone could never be rid of the job.
        Err(fault) if fault.kind == FaultKind::NoDriver => job.warn(format!("a mode may still be pending: {fault}")),
        Err(fault) => return Err(fault),
    }
    match rest {
        Some(rest) => Ok(job.guard().set_parked(Some(rest))?),
        None => Ok(job.lock.guard.withdraw_parked(&job.report.requested_by)?),
    }
}

/// The lasting name of a GPU that is there, lost, or known to the choice. An index means something only while its
/// GPU is counted.
fn identify(device: &GpuRef, saved: &Choice, observation: &Observation) -> Result<GpuRef, Fault> {
    let present = observation.gpus.iter().find(|gpu| device.matches(gpu)).map(|gpu| gpu.address);
    let lost = || observation.lost.iter().filter(|lost| device.matches_lost(lost)).find_map(|lost| lost.address);
    match present.or_else(lost) {
        Some(address) => Ok(GpuRef::Address(address)),
        None if saved.knows(device) => Ok(device.clone()),
        None => {
            let message = format!("there is no GPU {device} on this host or in the saved layout");
            Err(Fault::new(FaultKind::InvalidArgs, message).advise(Remedy::ListGpus))
        }
    }
}
