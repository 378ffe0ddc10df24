//! The boot job: the saved choice, a job that waited for this boot, or the `layout` setting.

use super::Engine;
use super::converge::{Manner, Miss, Misses, combine};
use super::job::Job;
use super::proposal::withdrawal;
use super::reboot::Escalation;
use super::unattended::OWN_NAME;
use crate::model::{Fault, FaultKind, Gpu, JobKind, JobReport, JobResult, Want};
use crate::store::{Choice, Intent, Ledger, Marker, Wants};

/// The job's name where there is only an interrupted job to undo.
const UNNAMED: &str = "(as before)";

impl Engine {
    /// Reapplies the choice, after a boot or a driver reload. With nothing chosen there is no job.
    pub fn boot(&self) -> Result<Option<JobReport>, Fault> {
        if self.reboot_is_coming() {
            return Ok(None);
        }
        let mut job = Job::new(self, self.usable_settings(), JobKind::Boot, OWN_NAME)?;
        let ledger: Ledger = self.store.load().unwrap_or_default();
        let saved = self.store.choice().map_err(Fault::from);
        if saved == Ok(None) && job.settings.layout.is_none() && ledger.running.is_none() && ledger.parked.is_none() {
            self.release_clients(&job.settings).iter().for_each(|fault| tracing::warn!("{fault}"));
            self.store.mark(Marker::Booted)?;
            return Ok(None);
        }
        let name = saved.iter().flatten().map(|saved| &saved.layout).chain(&job.settings.layout).next().cloned();
        job.announce_start(name.as_deref().unwrap_or(UNNAMED));
        if let Err(fault) = job.run_boot(ledger, saved) {
            (job.report.result, job.report.error) = (JobResult::Failed, Some(fault));
        }
        // Even with no change: whatever writes the CDI files may have run before the instances existed.
        let refresh = !job.observation.gpus.is_empty();
        let postponed = job.postponed;
        let report = job.finish(refresh);
        if !postponed && report.result != JobResult::Rebooting {
            self.store.mark(Marker::Booted).unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        Ok(Some(report))
    }
}

impl Job<'_> {
    fn run_boot(&mut self, mut ledger: Ledger, saved: Result<Option<Choice>, Fault>) -> Result<(), Fault> {
        let mut faults: Vec<Fault> = saved.as_ref().err().cloned().into_iter().collect();
        let saved = saved.unwrap_or_default();
        let to_undo = self.take_over(&mut ledger, saved.as_ref());
        self.wait_for_driver()?;
        if let Some(interrupted) = to_undo.filter(|interrupted| self.cannot_undo(interrupted)) {
            self.replace_parked(&mut ledger, Some(interrupted));
        }

        // A driver reload can bring a pending mode about just as a reboot does.
        let mut pending = withdrawal(&ledger, &self.observation);
        let due = ledger.parked.filter(|parked| parked.boot_id != self.intent.boot_id || pending.is_empty());
        if let Some(due) = &due {
            self.adopt_parked(due);
            pending.clear();
        } else if faults.is_empty() {
            faults.extend(self.adopt_setting(saved.as_ref()).err());
        }
        let old = saved.unwrap_or_default();
        let mut fallback = self.intent.old.clone();
        fallback.extend(old.wants(&self.observation));
        let is_new = !self.intent.target.is_empty();
        if is_new {
            // A new layout withdraws a job that still waits for its reboot.
            pending.into_iter().for_each(|(address, target)| _ = fallback.entry(address).or_insert(target.want));
        } else {
            self.left_pending = pending.into_keys().collect();
            self.intent.target = fallback.clone();
        }

        let mut wants: Wants = fallback.clone().into_iter().chain(self.intent.target.clone()).collect();
        // A job that set only the mode may save instances too.
        let chosen = self.intent.choice.iter().flat_map(|choice| choice.wants(&self.observation));
        wants.extend(chosen.filter(|(address, _)| self.intent.target.get(address) == Some(&Want::Keep)));
        let misses = self.reach_each(&old.targets_for(&wants, &self.observation), Manner::EachGpu);
        self.report.changed = !self.touched.is_empty();
        self.follows_reboot = due.is_some();
        let has_failed = !is_new && ledger.alarm.is_some_and(|alarm| alarm.after_reboot);
        let (reboot, failure) = self.consider_reboot(&misses, self.follows_reboot || has_failed);
        if !misses.0.keys().any(|address| self.intent.target.contains_key(address)) {
            self.report.changed |= self.save_choice()?;
            self.unspend();
        } else if is_new && reboot != Some(JobResult::Rebooting) {
            // The new layout is not saved, so the GPUs have to agree with the old one.
            self.left_pending.extend(misses.wrong_modes().into_iter().filter(|_| reboot.is_some()));
            self.report.rollback_error = self.restore(&fallback).err();
        }
        if let Some(result) = reboot {
            (self.report.result, self.report.error) = (result, failure);
            return if result == JobResult::RebootRequired { self.park() } else { Ok(()) };
        }

        if is_new {
            self.engine.store.update(|ledger: &mut Ledger| ledger.parked = None)?;
        }
        let missing = self.intent.choice.as_ref().unwrap_or(&old).missing(&self.observation);
        faults.extend(failure.into_iter().chain(missing.into_iter().map(|gpu| Fault::new(FaultKind::Driver, gpu))));
        self.report.result = if self.touched.is_empty() { JobResult::Unchanged } else { JobResult::Applied };
        combine(&faults).map_or(Ok(()), Err)
    }

    /// Returns the result if the job ends with a reboot, made or asked for, and what went wrong.
    fn consider_reboot(&mut self, misses: &Misses, follows_reboot: bool) -> (Option<JobResult>, Option<Fault>) {
        match combine(misses.faults()) {
            Some(miss) if misses.0.values().any(|miss| !matches!(miss, Miss::Error(_))) => {
                // The boot after a reboot never reboots, whoever asked for that one.
                let escalation = if follows_reboot {
                    Escalation::Spent
                } else if !self.intent.old.is_empty() {
                    Escalation::Held("it is undoing an interrupted job".to_owned())
                } else {
                    self.escalate(self.settings.reboot)
                };
                let (result, fault) = escalation.verdict(miss, !misses.wrong_modes().is_empty());
                (result, Some(fault))
            }
            failure => (None, failure),
        }
    }

    /// Inherits an interrupted job's duties. One that rebooted the host is parked, and so outlives a late driver.
    fn take_over(&mut self, ledger: &mut Ledger, saved: Option<&Choice>) -> Option<Intent> {
        let interrupted = ledger.running.take()?;
        (self.intent.stopped, self.intent.after) = (interrupted.stopped.clone(), interrupted.after.clone());
        if interrupted.settled == Some(JobResult::Rebooting) && interrupted.boot_id != self.intent.boot_id {
            self.replace_parked(ledger, Some(interrupted));
        } else if interrupted.kind == JobKind::Apply && interrupted.is_committed(saved) {
            self.replace_parked(ledger, None);
        } else if interrupted.settled != Some(JobResult::RebootRequired) {
            self.report.warnings.push(format!("job {}, {:?}, was interrupted", interrupted.job, interrupted.layout));
            self.intent.old.clone_from(&interrupted.old);
            return Some(interrupted);
        }
        None
    }

    fn replace_parked(&mut self, ledger: &mut Ledger, parked: Option<Intent>) {
        ledger.parked = parked;
        let kept = self.engine.store.save(&Ledger { running: Some(self.intent.clone()), ..ledger.clone() });
        self.report.warnings.extend(kept.err().map(|error| error.to_string()));
    }

    /// A power cut brings a pending mode about, and a passed-through GPU would need another reboot to go back.
    fn cannot_undo(&self, interrupted: &Intent) -> bool {
        let is_stuck = |gpu: &Gpu| {
            let mig = gpu.mig.as_ref().filter(|mig| gpu.virtualized && mig.mode_needs_reset);
            mig.zip(interrupted.old.get(&gpu.address)).is_some_and(|(mig, old)| mig.enabled != old.enabled())
        };
        interrupted.kind == JobKind::Apply && self.observation.gpus.iter().any(is_stuck)
    }

    fn adopt_parked(&mut self, parked: &Intent) {
        self.intent.old.extend(parked.old.clone());
        (self.intent.target, self.intent.choice) = (parked.target.clone(), parked.choice.clone());
        self.rename(&parked.layout);
        let recorded = self.spend(parked).and_then(|()| self.save_intent());
        self.report.warnings.extend(recorded.err().map(|fault| fault.message));
    }
}
