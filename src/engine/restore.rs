//! Jobs that migd starts itself: at boot, after a crash and on drift. They work GPU by GPU.

use std::time::Duration;

use super::Engine;
use super::blockers::in_use;
use super::converge::{Manner, Miss, Misses, Targets, combine};
use super::job::Job;
use super::live::Backoff;
use super::reboot::Escalation;
use crate::model::{
    Fault, FaultKind, JobKind, JobReport, JobResult, Observation, Phase, RebootPolicy, Request, Settings,
};
use crate::store::{Choice, Intent, Ledger, Marker, Wants};

const OWN_NAME: &str = "migd";

impl Engine {
    /// What a starting daemon does: end an interrupted job, then run the boot job unless this boot has had it.
    pub fn start(&self) -> Result<Option<JobReport>, Fault> {
        let recovered = self.recover()?;
        if recovered.is_none() && !self.store.is_marked(Marker::Booted) {
            return self.boot();
        }
        Ok(recovered)
    }

    /// Ends the job that a crash or a power cut interrupted, if there is one.
    pub fn recover(&self) -> Result<Option<JobReport>, Fault> {
        let Some(intent) = self.store.load::<Ledger>().unwrap_or_default().running else { return Ok(None) };
        let same_boot = intent.boot_id == self.host.boot_id()?;
        if same_boot && intent.settled == Some(JobResult::Rebooting) && self.reboot_is_coming() {
            return Ok(None);
        }
        if !same_boot || intent.kind == JobKind::Boot {
            return self.boot();
        }
        let mut job = Job::new(self, self.settings_or_defaults(), JobKind::Recovery, &intent.requested_by)?;
        // Another process may have ended it while this one waited for the lock.
        if self.store.load::<Ledger>()?.running.as_ref() != Some(&intent) {
            return Ok(None);
        }
        (job.report.id, job.report.started_usec) = (intent.job, intent.started_usec);
        job.announce_start(&intent.layout);
        job.intent = intent;
        job.finish_interrupted();
        let refresh = !job.intent.old.is_empty() || job.intent.kind == JobKind::Repair;
        Ok(Some(job.finish(refresh)))
    }

    /// Whether a reboot that migd asked for is still to be expected.
    pub fn reboot_is_coming(&self) -> bool {
        const REBOOT_TIMEOUT: Duration = Duration::from_secs(600);
        let ledger: Ledger = self.store.load().unwrap_or_default();
        let asked = self.live.shared().reboot_asked;
        ledger.running.is_some_and(|intent| intent.settled == Some(JobResult::Rebooting))
            && (asked.is_some_and(|asked| asked.elapsed() < REBOOT_TIMEOUT) || self.host.is_shutting_down())
    }

    /// Reapplies the choice, after a boot or a driver reload. With nothing chosen there is no job.
    pub fn boot(&self) -> Result<Option<JobReport>, Fault> {
        if self.reboot_is_coming() {
            return Ok(None);
        }
        let mut job = Job::new(self, self.settings_or_defaults(), JobKind::Boot, OWN_NAME)?;
        let ledger: Ledger = self.store.load().unwrap_or_default();
        let saved = self.store.choice().map_err(Fault::from);
        let unfinished = ledger.running.as_ref().or(ledger.parked.as_ref()).map(|intent| intent.layout.clone());
        let saved_name =
            saved.as_ref().map_or(Some(String::new()), |saved| saved.as_ref().map(|saved| saved.layout.clone()));
        let Some(name) = saved_name.or(unfinished).or_else(|| job.settings.layout.clone()) else {
            self.store.mark(Marker::Booted)?;
            self.release_clients(&job.settings).iter().for_each(|fault| tracing::warn!("{fault}"));
            return Ok(None);
        };
        job.announce_start(&name);
        if let Err(fault) = job.run_boot(ledger, saved) {
            (job.report.result, job.report.error) = (JobResult::Failed, Some(fault));
        }
        let cut_short = job.report.result == JobResult::Failed && self.live.shared().stopping;
        if !cut_short && job.report.result != JobResult::Rebooting {
            self.store.mark(Marker::Booted).unwrap_or_else(|error| job.report.warnings.push(error.to_string()));
        }
        let refresh = !job.observation.gpus.is_empty() && !job.intent.stopped.is_empty();
        Ok(Some(job.finish(refresh)))
    }

    /// Mends drift wherever nothing busy is in the way. If that is nowhere, there is no job.
    pub fn repair(&self) -> Result<Option<JobReport>, Fault> {
        let mut job = Job::new(self, self.sources.settings()?, JobKind::Repair, OWN_NAME)?;
        let ledger: Ledger = self.store.load()?;
        let (Some(saved), None, None) = (self.store.choice()?, ledger.running, ledger.parked) else { return Ok(None) };
        job.observe()?;
        let mut targets = saved.targets_for(&saved.wants(&job.observation), &job.observation);
        let survey = self.survey(&targets, &job.observation, &job.settings, true)?;
        let is_free = |address| survey.blockers.iter().all(|blocker| blocker.address != address);
        targets.retain(|address, _| {
            survey.plans.iter().any(|plan| plan.address == *address && !plan.steps.is_empty()) && is_free(*address)
        });
        if targets.is_empty() {
            return Ok(None);
        }
        job.intent.after = self.host.present(&job.settings.clients.after)?;
        job.intent.layout.clone_from(&saved.layout);
        job.save_intent()?;
        job.announce_start(&saved.layout);
        (job.report.result, job.report.error) = match job.run_before_units().and_then(|_| job.observe()) {
            Err(fault) => (JobResult::Refused, Some(fault)),
            Ok(()) => match combine(job.reach_each(&targets, Manner::EachGpu).faults()) {
                None => (JobResult::Applied, None),
                Some(fault) if job.touched.is_empty() && fault.kind == FaultKind::InUse => {
                    (JobResult::Refused, Some(fault))
                }
                failure => (JobResult::Failed, failure),
            },
        };
        job.report.changed = !job.touched.is_empty();
        Ok(Some(job.finish(false)))
    }

    pub fn check_settings(&self) -> Result<(), Fault> {
        self.sources.settings().map(drop)
    }

    /// A typo in the settings must not cost the saved layout, nor allow a reboot that they forbade.
    pub fn settings_or_defaults(&self) -> Settings {
        self.sources.settings().unwrap_or_else(|_| Settings { reboot: RebootPolicy::Never, ..self.sources.defaults() })
    }
}

impl Intent {
    /// Saving the choice is the point of no return.
    fn is_committed(&self, saved: Option<&Choice>) -> bool {
        match self.settled {
            Some(result) => result == JobResult::Applied,
            None => self.choice.as_ref().zip(saved).is_some_and(|(own, saved)| own.is_same(saved)),
        }
    }
}

impl Job<'_> {
    /// Takes an interrupted job forward if its choice was saved, and back if not.
    fn finish_interrupted(&mut self) {
        let saved = self.engine.store.choice().unwrap_or_default();
        let interrupted =
            Fault::new(FaultKind::Cancelled, "migd was interrupted in the middle of the job; apply again");
        let (wants, result, error) = match self.intent.settled {
            Some(JobResult::RebootRequired) => {
                let fault = Fault::new(
                    FaultKind::RebootRequired,
                    "reboot to finish the job, or withdraw it with `migctl cancel`",
                );
                (Wants::new(), JobResult::RebootRequired, Some(fault))
            }
            _ if self.intent.kind == JobKind::Repair => (Wants::new(), JobResult::Applied, None),
            _ if self.intent.is_committed(saved.as_ref()) => (self.intent.target.clone(), JobResult::Applied, None),
            Some(JobResult::Rebooting) => {
                self.unspend();
                self.intent.choice = None;
                self.intent.settled = None;
                (self.intent.old.clone(), JobResult::RolledBack, Some(interrupted))
            }
            _ => (self.intent.old.clone(), JobResult::RolledBack, Some(interrupted)),
        };
        let saved = saved.unwrap_or_default();
        let failure = self.wait_for_driver().err().or_else(|| {
            let wants = if self.intent.kind == JobKind::Repair { saved.wants(&self.observation) } else { wants };
            let targets = saved.targets_for(&wants, &self.observation);
            self.enter(Phase::RollBack);
            combine(self.reach_each(&targets, Manner::RollBack).faults())
        });
        match result {
            JobResult::Applied if failure.is_none() => self.close_verified(),
            JobResult::RolledBack if !self.intent.old.is_empty() => self.drop_parked_unless_pending(),
            _ => {}
        }
        self.report.changed = failure.is_some() || result == JobResult::Applied;
        self.report.result = if failure.is_some() { JobResult::Degraded } else { result };
        (self.report.error, self.report.rollback_error) = (error, failure);
    }

    fn wait_for_driver(&mut self) -> Result<(), Fault> {
        let mut backoff = Backoff::new(self.settings.boot.driver_timeout);
        loop {
            let Err(fault) = self.observe() else {
                self.enter(Phase::Plan);
                return Ok(());
            };
            self.enter(Phase::WaitDriver);
            if fault.kind == FaultKind::NoPermission || !backoff.wait(&self.engine.live) {
                return Err(fault);
            }
            self.check_cancel()?;
        }
    }

    /// Stops whichever clients are running, and takes each GPU as far as it will go.
    fn reach_each(&mut self, targets: &Targets, manner: Manner) -> Misses {
        let mut open = targets.clone();
        let mut misses = Misses::default();
        if let Err(fault) = self.prepare_each(&mut open, &mut misses, manner) {
            misses.0.extend(open.into_keys().map(|address| (address, Miss::Error(fault.clone()))));
            return misses;
        }
        self.start_clock();
        misses.0.extend(self.converge(&open, manner, true).0);
        misses
    }

    /// Moves the GPUs that cannot be worked on from `open` to `misses`, so that no client stops in vain.
    fn prepare_each(&mut self, open: &mut Targets, misses: &mut Misses, manner: Manner) -> Result<(), Fault> {
        let survey = self.engine.survey(open, &self.observation, &self.settings, self.intent.manage_clients)?;
        misses.0.extend(survey.misfits.iter().map(|(address, fault)| (*address, Miss::Error(fault.clone()))));
        for plan in survey.plans.iter().filter(|plan| !plan.blockers.is_empty()) {
            misses.0.insert(plan.address, Miss::Error(in_use(&plan.blockers)));
        }
        open.retain(|address, _| !misses.0.contains_key(address));
        let changes: usize =
            survey.plans.iter().filter(|plan| open.contains_key(&plan.address)).map(|plan| plan.steps.len()).sum();
        self.planned_changes += changes;
        (self.report.gpus, self.report.blockers) = (survey.plans, survey.blockers);
        if changes == 0 {
            return Ok(());
        }
        self.note_clients(&survey.units);
        match self.save_intent() {
            // The saved choice is intent enough when no unit has to be remembered, so a full disk costs no layout.
            Err(fault) if survey.units.is_empty() => self.report.warnings.push(fault.message),
            saved => saved?,
        }
        self.stop_clients(&survey.units, manner != Manner::RollBack)?;
        if survey.units.is_empty() { Ok(()) } else { self.observe_again() }
    }

    fn run_boot(&mut self, ledger: Ledger, saved: Result<Option<Choice>, Fault>) -> Result<(), Fault> {
        let mut faults: Vec<Fault> = saved.as_ref().err().cloned().into_iter().collect();
        let saved = saved.unwrap_or_default();
        let due = self.take_over(ledger, saved.as_ref())?;
        self.wait_for_driver()?;

        let old = saved.clone().unwrap_or_default();
        let mut fallback = self.intent.old.clone();
        fallback.extend(old.wants(&self.observation));
        let mut wants = fallback.clone();
        if let Some(due) = &due {
            (self.intent.target, self.intent.choice) = (due.target.clone(), due.choice.clone());
            self.rename(&due.layout);
        } else if faults.is_empty() {
            faults.extend(self.adopt_setting(saved.as_ref()).err());
        }
        wants.extend(self.intent.target.clone());
        let is_new = !self.intent.target.is_empty();
        if !is_new {
            self.intent.target = wants.clone();
        }

        let chosen = self.intent.choice.clone().unwrap_or_else(|| old.clone());
        let misses = self.reach_each(&old.targets_for(&wants, &self.observation), Manner::EachGpu);
        self.report.changed = !self.touched.is_empty();
        let mut failure = combine(misses.faults());
        let only_errors = misses.0.values().all(|miss| matches!(miss, Miss::Error(_)));
        if let Some(miss) = failure.clone().filter(|_| !only_errors) {
            // The boot after a reboot never reboots, whoever asked for that one.
            let escalation = if due.is_some() { Escalation::Spent } else { self.escalate(self.settings.reboot) };
            let (result, fault) = escalation.verdict(miss, !misses.wrong_modes().is_empty());
            if let Some(result) = result {
                if result == JobResult::RebootRequired {
                    self.park()?;
                }
                (self.report.result, self.report.error) = (result, Some(fault));
                return Ok(());
            }
            failure = Some(fault);
        }

        if !misses.0.keys().any(|address| self.intent.target.contains_key(address)) {
            self.report.changed |= self.save_choice()?;
            self.unspend();
        } else if is_new && self.check_cancel().is_ok() {
            // The new layout is not saved, so the GPUs have to agree with the old one.
            self.report.rollback_error = self.restore(&fallback).err();
        }
        let missing = chosen.missing(&self.observation).into_iter().map(|gpu| Fault::new(FaultKind::Driver, gpu));
        faults.extend(failure.into_iter().chain(missing));
        if due.is_some() && !self.engine.live.shared().stopping {
            self.engine.store.update(|ledger: &mut Ledger| ledger.parked = None)?;
        }
        self.report.result = if self.touched.is_empty() { JobResult::Unchanged } else { JobResult::Applied };
        combine(&faults).map_or(Ok(()), Err)
    }

    /// Inherits an interrupted job's duties, and returns the job that was waiting for this boot.
    fn take_over(&mut self, mut ledger: Ledger, saved: Option<&Choice>) -> Result<Option<Intent>, Fault> {
        let running = ledger.running.take();
        if let Some(interrupted) = &running {
            (self.intent.stopped, self.intent.after) = (interrupted.stopped.clone(), interrupted.after.clone());
            if interrupted.settled == Some(JobResult::Rebooting) && interrupted.boot_id != self.intent.boot_id {
                ledger.parked = Some(interrupted.clone());
            } else if interrupted.kind == JobKind::Boot || !interrupted.is_committed(saved) {
                self.intent.old = interrupted.old.clone();
            } else {
                ledger.parked = None;
            }
        }
        let due = ledger.parked.clone().filter(|parked| parked.boot_id != self.intent.boot_id);
        if let Some(due) = &due {
            self.intent.old.extend(due.old.clone());
            self.report.warnings.extend(self.spend(due).err().map(|fault| fault.message));
        }
        // From here on the parked job outlives any end of this one, even a driver that never comes.
        if running.is_some() {
            let kept = self.engine.store.save(&Ledger { running: Some(self.intent.clone()), ..ledger });
            self.report.warnings.extend(kept.err().map(|error| error.to_string()));
        }
        Ok(due)
    }

    /// Makes the `layout` setting this job's target, if nothing is saved or it changed since the save.
    fn adopt_setting(&mut self, saved: Option<&Choice>) -> Result<(), Fault> {
        let Some(now) = self.engine.configured(&self.settings, &saved.cloned().unwrap_or_default()) else {
            return Ok(());
        };
        let is_current = |saved: &Choice| {
            let then = saved.configured.as_ref().filter(|then| then.name == now.name);
            then.is_some_and(|then| saved.layout != now.name || then.definition == now.definition)
        };
        if saved.is_some_and(is_current) {
            return Ok(());
        }
        self.rename(&now.name);
        let request = Request::new(now.name);
        // A dead GPU is reported apart, and must not keep the layout from the others.
        let healthy = Observation { lost: Vec::new(), ..self.observation.clone() };
        let layout = self.engine.find_layout(&request, &healthy)?;
        let proposal = self.engine.propose(layout, &request, &self.settings, saved, &healthy)?;
        let survey = self.engine.survey(&proposal.targets, &healthy, &self.settings, true)?.all_fit()?;
        if survey.plans.iter().any(|plan| !plan.blockers.is_empty()) {
            return Err(in_use(&survey.blockers));
        }
        self.report.warnings.extend(proposal.warnings);
        (self.intent.target, self.intent.choice) = (proposal.wants, proposal.choice);
        Ok(())
    }

    fn rename(&mut self, layout: &str) {
        self.intent.layout = layout.to_owned();
        self.report.layout = layout.to_owned();
    }
}
