//! An operator's request: all of it, or none.

use std::time::Duration;

use super::Engine;
use super::blockers::{Survey, in_use, with_allocations};
use super::converge::{Manner, Misses, Targets, combine, snapshot};
use super::job::Job;
use super::live::Backoff;
use super::proposal::{Proposal, withdrawal};
use super::reboot::Escalation;
use crate::model::{Fault, FaultKind, JobKind, JobReport, JobResult, Phase, Request};
use crate::store::{Choice, Ledger, Wants};

impl Engine {
    /// Runs a job to its end. An error means that no job began; otherwise `accepted` gets its id early on.
    pub fn apply(&self, request: &Request, requested_by: &str, accepted: impl FnOnce(u64)) -> Result<JobReport, Fault> {
        let settings = self.sources.settings()?;
        self.recover()?;
        let mut job = Job::new(self, settings, JobKind::Apply, requested_by)?;
        let ledger: Ledger = self.store.load()?;
        if ledger.running.is_some() {
            let message = "an earlier job has not ended, or the host is rebooting for it; see `migctl status`";
            return Err(Fault::new(FaultKind::Busy, message));
        }
        let saved = self.store.choice()?;
        job.observe()?;
        let layout = self.find_layout(request, &job.observation)?;
        let mut proposal = self.propose(layout, request, &job.settings, saved.as_ref(), &job.observation)?;
        proposal.withdraw(&ledger, &job.observation);
        job.intent.manage_clients = request.manage_clients;
        job.rename(&proposal.name);
        job.intent.target = proposal.wants.clone();
        job.intent.choice = proposal.choice.clone();
        job.report.warnings = proposal.warnings.clone();
        let survey = job.survey(&proposal.targets, request)?;

        if !survey.changes() {
            job.report.changed = job.save_choice()?;
            job.announce_start(&proposal.name);
            job.close_verified();
            let report = job.finish(false);
            // Only now is the id on disk, so that it can never be handed out twice.
            accepted(report.id);
            return Ok(report);
        }
        if let Some(choice) = &proposal.choice {
            self.store.rehearse_choice(choice)?;
        }
        if request.manage_clients && survey.disrupts() {
            job.intent.after = self.host.present(&job.settings.clients.after)?;
        }
        // Until the GPUs may change, a crash must not look like a job to carry forward.
        job.intent.settled = Some(JobResult::RolledBack);
        job.save_intent()?;
        job.announce_start(&proposal.name);
        accepted(job.report.id);

        match job.clear_the_way(survey, &proposal.targets, request) {
            Ok(()) => job.transact(&proposal, request, saved.as_ref()),
            Err(fault) => {
                let gave_up = matches!(fault.kind, FaultKind::Cancelled | FaultKind::Unit);
                job.report.result = if gave_up { JobResult::RolledBack } else { JobResult::Refused };
                job.report.error = Some(fault);
            }
        }
        Ok(job.finish(false))
    }
}

impl Job<'_> {
    fn survey(&mut self, targets: &Targets, request: &Request) -> Result<Survey, Fault> {
        let observation = with_allocations(&self.observation, request);
        self.settings.clients.stop.retain(|unit| !request.keep_running.contains(unit));
        let survey = self.engine.survey(targets, &observation, &self.settings, request.manage_clients)?.all_fit()?;
        if request.expect_plan.as_ref().is_some_and(|expected| *expected != survey.digest()) {
            let message = "the plan is no longer the expected one; look at `migctl plan` again";
            return Err(Fault::new(FaultKind::PlanChanged, message));
        }
        self.planned_changes = survey.plans.iter().map(|plan| plan.steps.len()).sum();
        self.report.gpus = survey.plans.clone();
        self.report.blockers = survey.blockers.clone();
        Ok(survey)
    }

    /// Everything up to the first change. On an error no GPU has been touched.
    fn clear_the_way(&mut self, mut survey: Survey, targets: &Targets, request: &Request) -> Result<(), Fault> {
        if request.manage_clients && survey.disrupts() && self.run_before_units()? {
            self.observe()?;
            survey = self.survey(targets, request)?;
        }
        let mut backoff = Backoff::new(request.wait_idle.unwrap_or(Duration::ZERO));
        while let Some(first) = survey.blockers.first() {
            if request.wait_idle.is_some() {
                self.enter(Phase::WaitIdle);
                self.announce(format!("waiting for {first}"));
            }
            if !backoff.wait(&self.engine.live) {
                return Err(in_use(&survey.blockers, &self.report.layout));
            }
            self.check_cancel()?;
            self.observe()?;
            survey = self.survey(targets, request)?;
        }

        self.check_cancel()?;
        self.intent.old = snapshot(&self.observation, targets.keys().copied());
        self.intent.settled = None;
        self.note_clients(&survey.units);
        self.save_intent().inspect_err(|_| self.intent.stopped.clear())?;
        if survey.units.is_empty() {
            return Ok(());
        }
        self.stop_clients(&survey.units, true)?;
        self.observe()?;
        let survey = self.survey(targets, &Request { manage_clients: false, ..request.clone() })?;
        if !survey.blockers.is_empty() {
            return Err(in_use(&survey.blockers, &self.report.layout));
        }
        // A client may have changed instances as it stopped.
        self.intent.old = snapshot(&self.observation, targets.keys().copied());
        self.save_intent()
    }

    fn transact(&mut self, proposal: &Proposal, request: &Request, saved: Option<&Choice>) {
        self.start_clock();
        let misses = self.converge(&proposal.targets, Manner::AllOrNothing, !request.skip_reset);
        if let Some(fault) = combine(misses.faults()) {
            return self.handle_miss(fault, &misses, request);
        }
        self.enter(Phase::Save);
        let committed = match proposal.choice {
            Some(_) => self.save_choice().map(drop),
            None => self.settle(JobResult::Applied),
        };
        if let Err(fault) = committed {
            // The rename may have gone through although its sync did not.
            if self.engine.store.choice().is_ok_and(|now| now.as_ref() != saved) {
                self.report.rollback_error = self.engine.store.save_choice(saved).err().map(Fault::from);
            }
            return self.roll_back(fault, JobResult::RolledBack);
        }
        self.report.result = JobResult::Applied;
        self.report.changed = true;
        self.close_verified();
    }

    fn handle_miss(&mut self, fault: Fault, misses: &Misses, request: &Request) {
        if misses.any_error() {
            // A driver that lets this process read but not write shows it only at the first change.
            let is_refusal = fault.kind == FaultKind::NoPermission && self.report.driver_changes == 0;
            return self.roll_back(fault, if is_refusal { JobResult::Refused } else { JobResult::RolledBack });
        }
        let stuck = misses.wrong_modes();
        let escalation = match self.check_cancel() {
            Err(cancelled) => return self.roll_back(cancelled, JobResult::RolledBack),
            Ok(()) if request.skip_reset => Escalation::Held("`skip-reset` is set".to_owned()),
            Ok(()) => self.escalate(request.reboot.unwrap_or(self.settings.reboot)),
        };
        self.report.reboot_helps = !request.skip_reset && matches!(escalation, Escalation::Held(_));
        let (result, fault) = escalation.verdict(fault, !stuck.is_empty());
        match result {
            Some(JobResult::Rebooting) => (self.report.result, self.report.error) = (JobResult::Rebooting, Some(fault)),
            Some(result) => {
                self.left_pending = stuck;
                self.roll_back(fault, result);
            }
            None => self.roll_back(fault, JobResult::RolledBack),
        }
    }

    /// Returns every touched GPU to what it held. `result` is how the job ends if that works.
    fn roll_back(&mut self, cause: Fault, result: JobResult) {
        self.report.error = Some(cause);
        // Where the choice is the same before and after, only this tells recovery which way to go.
        let _ = self.engine.store.update(|ledger: &mut Ledger| {
            ledger.running.iter_mut().for_each(|intent| intent.settled = Some(JobResult::RolledBack));
        });
        let mut old = self.intent.old.clone();
        // An earlier parked job is withdrawn whole, not only on the GPUs that this one reached.
        let parked = self.engine.store.load().map(|ledger| withdrawal(&ledger, &self.observation)).unwrap_or_default();
        old.retain(|address, _| self.touched.contains(address) || parked.contains_key(address));
        let mut failure = self.restore(&old).err();
        if result == JobResult::RebootRequired && failure.is_none() {
            failure = self.park().err();
        }
        self.report.rollback_error = combine(self.report.rollback_error.iter().chain(&failure));
        self.report.changed = self.report.rollback_error.is_some();
        self.report.result = if self.report.changed { JobResult::Degraded } else { result };
        if result != JobResult::RebootRequired {
            self.drop_parked_unless_pending();
        }
    }

    /// Brings GPUs to `wants`, whatever a cancel says, and verifies them.
    pub fn restore(&mut self, wants: &Wants) -> Result<(), Fault> {
        self.enter(Phase::RollBack);
        self.start_clock();
        let mut failure = None;
        // The fault that ended the job may outlast it by a call or two.
        for _ in 0..2 {
            self.observe_again()?;
            let targets = Choice::default().targets_for(wants, &self.observation);
            failure = combine(self.converge(&targets, Manner::RollBack, true).faults());
            if failure.is_none() {
                break;
            }
        }
        failure.map_or(Ok(()), Err)
    }

    /// Saves the intent's choice with the placements just verified, and says whether the choice is new.
    pub fn save_choice(&mut self) -> Result<bool, Fault> {
        let Some(mut choice) = self.intent.choice.clone() else { return Ok(false) };
        choice.pin_placements(&self.intent.target, &self.observation);
        let saved = self.engine.store.choice().unwrap_or_default();
        if saved.as_ref() != Some(&choice) {
            self.engine.store.save_choice(Some(&choice))?;
        }
        Ok(!saved.is_some_and(|saved| saved.is_same(&choice)))
    }

    /// Records that the GPUs are final.
    pub fn settle(&mut self, result: JobResult) -> Result<(), Fault> {
        self.intent.settled = Some(result);
        self.save_intent().inspect_err(|_| self.intent.settled = None)
    }
}
