//! The boot job: a job that waited for this boot, the `layout` setting, or else the saved choice.

use super::boot_setting::{adopt_setting, may_adopt_setting, save_for_this_boot};
use super::recovery_table::{Action, Observed, next_step};
use crate::engine::context::Context;
use crate::engine::job::clients::release_held_clients;
use crate::engine::job::finish::finish;
use crate::engine::job::gpu_failures::{GpuFailureKind, GpuFailures, blame_choice};
use crate::engine::job::outcome::{Ending, Outcome};
use crate::engine::job::reboot::{Escalation, escalate, is_going_down};
use crate::engine::job::rollback::restore;
use crate::engine::job::state::{Job, OWN_NAME};
use crate::engine::job::unattended::{is_postponed, reach_each, wait_for_driver};
use crate::engine::kind::{Interrupted, rules};
use crate::engine::request::target::{ProfileNames, label, withdrawal};
use crate::model::{Fault, FaultKind, Gpu, JobKind, JobReport, JobResult, PciAddress, Want};
use crate::store::{Choice, FailureCause, JobRecord, JobState, Marker, State, Wants};

/// Where a boot job's target comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Goal {
    /// The saved choice.
    Saved,
    /// The `layout` setting, which is saved once it verifies.
    Setting,
    /// A job that waited for this boot, and has now had its reboot.
    Resumed,
}

/// Reapplies the choice, after a boot or a driver reload. With nothing chosen there is no job.
pub fn boot(context: &Context) -> Result<Option<JobReport>, Fault> {
    if reboot_is_coming(context) {
        return Ok(None);
    }
    let mut job = Job::new(context, context.usable_settings(), JobKind::Boot, OWN_NAME)?;
    let Some(name) = name_of(&job) else {
        release_held_clients(context, &job.settings).iter().for_each(|fault| tracing::warn!("{fault}"));
        context.store.unmark(Marker::DriverLost).and_then(|()| context.store.mark(Marker::Booted))?;
        return Ok(None);
    };
    job.lock.guard.reserve_id(job.report.id);
    job.announce_start(&name);
    let outcome = run(&mut job);
    let ending = outcome.ending;
    let report = finish(job, outcome);
    if ending != Ending::Postponed && report.result != JobResult::Rebooting {
        context.store.mark(Marker::Booted).unwrap_or_else(|error| tracing::warn!("{error}"));
    }
    Ok(Some(report))
}

/// The layout that the boot job sets out to reach, as far as that is known before the GPUs are read. `None` if there
/// is nothing to do.
fn name_of(job: &Job<'_>) -> Option<String> {
    let State { running, parked, .. } = job.lock.guard.state();
    let rebooted = running.iter().filter(|running| running.state == JobState::Rebooting);
    let due = rebooted.chain(parked).find(|waiting| waiting.boot_id != job.record.boot_id);
    let saved = job.choice.get().ok().flatten().map(|saved| &saved.layout);
    let setting = job.settings.layout.as_ref().filter(|_| may_adopt_setting(job));
    let waiting = parked.as_ref().map(|parked| &parked.layout);
    let named = due.map(|due| &due.layout).or(saved).or(setting).or(waiting).cloned();
    let undone = || running.as_ref().map(|running| format!("{} (job {} undone)", running.layout, running.id));
    named.or_else(undone).or_else(|| job.choice.get().is_err().then(|| "(saved choice)".to_owned()))
}

/// Whether a reboot that migd asked for is still to be expected.
pub fn reboot_is_coming(context: &Context) -> bool {
    let running = context.store.load::<State>().value.running;
    running
        .is_some_and(|job| is_going_down(context, &job) && context.host.boot_id().is_ok_and(|now| now == job.boot_id))
}

/// Does the boot job's work. The `refresh` units run however it ends, because whatever writes the CDI files may have
/// run before the instances existed.
fn run(job: &mut Job<'_>) -> Outcome {
    let mut faults = Vec::from_iter(job.choice.get().err());
    let saved = job.choice.get().ok().flatten().cloned();
    let to_undo = take_over(job, saved.as_ref());
    if let Err(fault) = wait_for_driver(job) {
        let ending = if is_postponed(job, &fault) { Ending::Postponed } else { Ending::Inherited };
        return Outcome { ending, ..Outcome::missed(JobResult::Failed, fault) };
    }
    // A power cut brings a pending mode about, and a passed-through GPU would need another reboot to go back.
    if let Some(interrupted) = to_undo.filter(|interrupted| !stranded(job, &interrupted.old).is_empty()) {
        set_parked(job, Some(interrupted));
    }
    let goal = choose_goal(job, saved.as_ref(), &mut faults);
    let saved = saved.unwrap_or_default();
    let fallback = fallback(job, goal, &saved);
    let failed = reach(job, &saved, &fallback);
    let mut outcome = conclude(job, goal, &failed, &fallback, &mut faults);
    outcome.ending = if goal == Goal::Resumed { Ending::AfterReboot } else { Ending::Inherited };
    if matches!(outcome.result, JobResult::Rebooting | JobResult::RebootRequired) {
        return outcome;
    }
    let choice = job.record.choice.as_ref().unwrap_or(&saved);
    let told: Vec<PciAddress> = faults.iter().flat_map(|fault| fault.details.gpus.clone()).collect();
    let unreachable = choice.unreachable(job.observation()).into_iter().map(|gpu| gpu.fault);
    faults.extend(unreachable.filter(|fault| !fault.details.gpus.iter().any(|gpu| told.contains(gpu))));
    match Fault::combine(&faults) {
        None => outcome,
        error => Outcome { result: JobResult::Failed, error, ..outcome },
    }
}

/// Inherits the duties of a job that the boot interrupted. Returns it if it was requested and is to be undone.
fn take_over(job: &mut Job<'_>, saved: Option<&Choice>) -> Option<JobRecord> {
    let interrupted = job.lock.guard.state().running.clone()?;
    job.record.stopped.clone_from(&interrupted.stopped);
    job.record.after.clone_from(&interrupted.after);
    job.record.services.clone_from(&interrupted.services);
    let was_requested = rules(interrupted.kind).interrupted == Interrupted::RollBack;
    match next_step(&interrupted, Observed { boot_id: &job.record.boot_id, saved, is_going_down: false }).action {
        // Parked, it outlives a driver that is too late for this job.
        Action::ResumeAfterReboot => set_parked(job, Some(interrupted)),
        Action::RollForward if was_requested => {
            let remembered = job.guard().remember_change(&interrupted);
            job.warn_unless(remembered);
            record_interrupted(job, &interrupted, "after it had verified its layout, which is kept");
            set_parked(job, interrupted.still_parked.map(|rest| *rest));
        }
        Action::StayParked | Action::AwaitReboot => {}
        Action::Abandon | Action::RollBack | Action::RollForward => {
            job.warn(format!("job {}, {:?}, was interrupted", interrupted.id, interrupted.layout));
            record_interrupted(job, &interrupted, "before it had verified its layout");
            job.record.old.clone_from(&interrupted.old);
            return was_requested.then_some(interrupted);
        }
    }
    None
}

/// Enters a job in the history that a power cut, a reboot or a kill kept from doing so itself.
fn record_interrupted(job: &mut Job<'_>, interrupted: &JobRecord, when: &str) {
    let message = format!("the job was interrupted {when}; job {} took over from it", job.report.id);
    let report = JobReport {
        layout: interrupted.layout.clone(),
        started_usec: interrupted.started_usec,
        result: JobResult::Interrupted,
        error: Some(Fault::new(FaultKind::Cancelled, message)),
        stopped: interrupted.stopped.clone(),
        ..JobReport::new(interrupted.id, interrupted.kind, &interrupted.requested_by)
    };
    let stored = job.guard().record_interrupted(&report);
    job.warn_unless(stored);
}

fn set_parked(job: &mut Job<'_>, parked: Option<JobRecord>) {
    let stored = job.lock.guard.take_over(&job.record, parked.map(JobRecord::into_parked));
    job.warn_unless(stored);
}

/// The GPUs whose mode differs from `wants`, and which would take a reboot to change it.
fn stranded<'j>(job: &'j Job<'_>, wants: &Wants) -> Vec<&'j Gpu> {
    let is_stranded = |gpu: &&Gpu| {
        let modes = gpu.mig.as_ref().zip(wants.get(&gpu.address));
        gpu.mode_may_need_reboot() && modes.is_some_and(|(mig, want)| mig.enabled != want.enabled_on(gpu))
    };
    job.observation().gpus.iter().filter(is_stranded).collect()
}

/// Gives the job a new target, if there is one.
fn choose_goal(job: &mut Job<'_>, saved: Option<&Choice>, faults: &mut Vec<Fault>) -> Goal {
    // A driver reload can bring a pending mode about just as a reboot does.
    let is_due = |parked: &JobRecord| {
        parked.boot_id != job.record.boot_id || withdrawal(Some(parked), job.observation()).is_empty()
    };
    if let Some(due) = job.lock.guard.state().parked.clone().filter(is_due) {
        job.rename(&due.layout);
        let spent = job.guard().spend_reboot(&due);
        job.warn_unless(spent);
        job.record.old.extend(due.old);
        job.record.target = due.target;
        job.record.choice = due.choice;
        if let Some((choice, saved)) = job.record.choice.as_mut().zip(saved) {
            // Other GPUs may have been given a layout while the job waited.
            let others = saved.placements.iter().filter(|(address, _)| !job.record.target.contains_key(address));
            choice.retire_units_of(saved);
            choice.placements.extend(others.map(|(address, placed)| (*address, placed.clone())));
        }
        job.record.replaces = due.replaces;
        job.proceed(JobState::Changing);
        return Goal::Resumed;
    }
    if faults.is_empty() && may_adopt_setting(job) {
        faults.extend(adopt_setting(job, saved).err());
    }
    if job.record.target.is_empty() { Goal::Saved } else { Goal::Setting }
}

/// What the GPUs should hold if there is no new target, or it cannot be reached. It becomes the target of `Goal::Saved`.
fn fallback(job: &mut Job<'_>, goal: Goal, saved: &Choice) -> Wants {
    let mut fallback = job.record.old.clone();
    fallback.retain(|address, _| job.observation().gpu(*address).is_some());
    fallback.extend(saved.wants(job.observation()));
    let pending = withdrawal(job.lock.guard.state().parked.as_ref(), job.observation());
    match goal {
        Goal::Saved => {
            job.left_pending = pending.into_keys().collect();
            job.record.still_parked = job.lock.guard.state().parked.clone().map(Box::new);
            job.record.target = fallback.clone();
        }
        // A new layout withdraws a job that still waits for its reboot.
        Goal::Setting => pending.into_iter().for_each(|(address, want)| _ = fallback.entry(address).or_insert(want)),
        Goal::Resumed => {}
    }
    fallback
}

fn reach(job: &mut Job<'_>, saved: &Choice, fallback: &Wants) -> GpuFailures {
    let (observation, target) = (job.observation(), &job.record.target);
    let mut wants: Wants = fallback.clone().into_iter().chain(target.clone()).collect();
    // A job that set only the mode may save instances too.
    let chosen = job.record.choice.iter().flat_map(|choice| choice.wants(observation));
    wants.extend(chosen.filter(|(address, _)| target.get(address) == Some(&Want::Keep)));
    // A card that died in the reboot is reported apart. The others may have no way back, so they get the layout.
    if target.keys().any(|address| observation.gpu(*address).is_some()) {
        wants.retain(|address, _| observation.gpu(*address).is_some());
    }
    let targets = saved.targets(&wants, ProfileNames::Stored, observation);
    reach_each(job, &targets, job.rules().strategy)
}

/// Saves a target that verified, and answers one that did not with a reboot or the fallback. Whatever makes the job
/// fail is added to `faults`.
fn conclude(job: &mut Job<'_>, goal: Goal, failed: &GpuFailures, fallback: &Wants, faults: &mut Vec<Fault>) -> Outcome {
    let mut outcome = if job.gpus.touched.is_empty() { Outcome::unchanged(false) } else { Outcome::applied() };
    let (reboot, error) = consider_reboot(job, goal, failed);
    if !job.record.target.keys().any(|address| failed.contains(address)) {
        match job.save_choice().or_else(|fault| save_for_this_boot(job, fault)) {
            Ok(is_new) => outcome.changed |= is_new,
            Err(fault) => {
                faults.push(fault);
                return outcome;
            }
        }
        job.lock.guard.refund_reboot(&job.record.target);
    } else if goal != Goal::Saved && reboot != Some(JobResult::Rebooting) {
        if reboot.is_some() {
            job.left_pending.extend(failed.wrong_modes());
        }
        outcome.rollback_error = fall_back(job, failed, fallback).err();
    }
    if let Some(result) = reboot {
        if result == JobResult::RebootRequired
            && let Err(unstored) = job.lock.guard.park(&mut job.record)
        {
            faults.push(unstored.into());
            return outcome;
        }
        return Outcome { result, error, ..outcome };
    }
    if goal != Goal::Saved {
        let dropped = job.guard().set_parked(None);
        job.warn_unless(dropped);
    }
    faults.splice(..0, error);
    outcome
}

/// Returns the result if the job ends with a reboot, made or asked for, and what went wrong.
fn consider_reboot(job: &mut Job<'_>, goal: Goal, failed: &GpuFailures) -> (Option<JobResult>, Option<Fault>) {
    let Some(fault) = failed.fault() else { return (None, None) };
    let mut hopeless = failed.misfits();
    let stuck: Vec<PciAddress> =
        failed.iter().filter(|(_, kind, _)| *kind != GpuFailureKind::Error).map(|(gpu, ..)| gpu).collect();
    if stuck.is_empty() {
        return (None, Some(blame_choice(job, fault, hopeless)));
    }
    let failure = job.lock.guard.state().failure.as_ref();
    let failed_after_reboot = failure.is_some_and(|failure| failure.cause == FailureCause::AfterReboot);
    // The boot after a reboot never reboots, whoever asked for that one.
    let escalation = if goal == Goal::Resumed || (goal == Goal::Saved && failed_after_reboot) {
        Escalation::Spent
    } else if !job.record.old.is_empty() {
        Escalation::Declined("it is undoing an interrupted job".to_owned())
    } else {
        escalate(job, failed)
    };
    if matches!(escalation, Escalation::Spent) {
        hopeless.extend(stuck);
    }
    match escalation.verdict(fault, failed) {
        (None, fault) => (None, Some(blame_choice(job, fault, hopeless))),
        (result, fault) => (result, Some(fault)),
    }
}

/// Takes the GPUs to `fallback` after a miss. The new layout is not saved, so the GPUs have to agree with the old one.
/// A GPU that has reached the new one and cannot go back without another reboot keeps it, and has it saved.
fn fall_back(job: &mut Job<'_>, failed: &GpuFailures, fallback: &Wants) -> Result<(), Fault> {
    let mut fallback = fallback.clone();
    let mut choice = job.choice.get()?.cloned().unwrap_or_default();
    let mut warnings = Vec::new();
    for gpu in stranded(job, &fallback) {
        if let Some((layout, want)) = job.record.choice.as_ref().and_then(|new| new.decides(gpu))
            && job.record.target.contains_key(&gpu.address)
            && !failed.contains(&gpu.address)
        {
            fallback.remove(&gpu.address);
            choice = choice.with_gpu(gpu, layout, want);
            choice.pin_placements(&[(gpu.address, want.clone())].into(), job.observation());
            let place = label(job.observation(), gpu.address);
            warnings.push(format!("{place} keeps {layout:?}, because going back would take another reboot"));
        }
    }
    choice.retire_units_of(job.saved());
    let saved = if warnings.is_empty() { Ok(()) } else { job.replace_choice(Some(choice)) };
    job.report.warnings.extend(warnings);
    restore(job, &fallback).and(saved)
}
