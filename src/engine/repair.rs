//! `drift.action = "repair"`.

use super::Engine;
use super::converge::{Manner, combine};
use super::job::Job;
use super::unattended::OWN_NAME;
use crate::model::{Fault, FaultKind, JobKind, JobReport, JobResult};
use crate::store::Ledger;

impl Engine {
    /// Mends drift wherever nothing busy is in the way. If that is nowhere, there is no job.
    pub fn repair(&self) -> Result<Option<JobReport>, Fault> {
        let mut job = Job::new(self, self.sources.settings()?, JobKind::Repair, OWN_NAME)?;
        // A failed repair raises an alarm, and so does not stop the clients again at every interval.
        let is_calm = self.store.load::<Ledger>()? == Ledger::default();
        let Some(saved) = self.store.choice()?.filter(|_| is_calm) else { return Ok(None) };
        job.observe()?;
        let mut wants = saved.wants(&job.observation);
        let survey =
            self.survey(&saved.targets_for(&wants, &job.observation), &job.observation, &job.settings, true)?;
        wants.retain(|address, _| {
            survey.plans.iter().any(|plan| plan.address == *address && !plan.steps.is_empty())
                && survey.blockers.iter().all(|blocker| blocker.address != *address)
        });
        if wants.is_empty() {
            return Ok(None);
        }
        let targets = saved.targets_for(&wants, &job.observation);
        job.intent.target = wants;
        job.intent.after = self.host.present(&job.settings.clients.after)?;
        job.rename(&saved.layout);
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
}
