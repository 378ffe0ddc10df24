//! What the jobs that migd starts itself have in common: nobody is there to refuse, so they work GPU by GPU.

use super::blockers::in_use;
use super::converge::{Manner, Miss, Misses, Targets};
use super::job::Job;
use super::live::Backoff;
use crate::model::{Fault, FaultKind, Phase};

/// Who asked for such a job.
pub const OWN_NAME: &str = "migd";

impl Job<'_> {
    pub fn wait_for_driver(&mut self) -> Result<(), Fault> {
        let mut backoff = Backoff::new(self.settings.boot.driver_timeout);
        while let Err(fault) = self.observe() {
            self.enter(Phase::WaitDriver);
            if fault.kind == FaultKind::NoPermission || !backoff.wait(&self.engine.live) {
                return Err(fault);
            }
            self.postponed = self.engine.live.shared().stopping;
            self.check_cancel()?;
        }
        self.enter(Phase::Plan);
        Ok(())
    }

    /// Stops whichever clients are running, and takes each GPU as far as it will go.
    pub fn reach_each(&mut self, targets: &Targets, manner: Manner) -> Misses {
        let mut open = targets.clone();
        let mut misses = Misses::default();
        if let Err(fault) = self.prepare_each(&mut open, &mut misses) {
            misses.0.extend(open.into_keys().map(|address| (address, Miss::Error(fault.clone()))));
            return misses;
        }
        self.start_clock();
        misses.0.extend(self.converge(&open, manner, true).0);
        misses
    }

    /// Moves the GPUs that cannot be worked on from `open` to `misses`, so that no client stops in vain.
    fn prepare_each(&mut self, open: &mut Targets, misses: &mut Misses) -> Result<(), Fault> {
        let mut observation = self.observation.clone();
        observation.gpus.iter_mut().for_each(|gpu| self.overlook_pending(gpu));
        let survey = self.engine.survey(open, &observation, &self.settings, self.intent.manage_clients)?;
        misses.0.extend(survey.misfits.iter().map(|(address, fault)| (*address, Miss::Error(fault.clone()))));
        for plan in survey.plans.iter().filter(|plan| !plan.blockers.is_empty()) {
            misses.0.insert(plan.address, Miss::Error(in_use(&plan.blockers, &self.report.layout)));
        }
        open.retain(|address, _| !misses.0.contains_key(address));
        let workable = survey.plans.iter().filter(|plan| open.contains_key(&plan.address));
        let changes: usize = workable.map(|plan| plan.steps.len()).sum();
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
        self.stop_clients(&survey.units, false)?;
        if survey.units.is_empty() { Ok(()) } else { self.observe_again() }
    }
}
