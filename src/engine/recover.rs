//! Ends the job that a crash interrupted: forward if its choice was saved, and back if not.

use std::time::Duration;

use super::Engine;
use super::converge::{Manner, combine};
use super::job::Job;
use crate::model::{Fault, FaultKind, JobKind, JobReport, JobResult, Phase};
use crate::store::{Choice, Intent, Ledger, Marker, Wants};

/// After this long, a reboot that logind accepted is taken not to be coming.
const REBOOT_TIMEOUT: Duration = Duration::from_secs(600);

impl Engine {
    /// What a starting daemon does: end an interrupted job, then run the boot job unless this boot has had it.
    pub fn start(&self) -> Result<Option<JobReport>, Fault> {
        let recovered = self.recover()?;
        let has_booted =
            self.store.is_marked(Marker::Booted) || recovered.as_ref().is_some_and(|job| job.kind == JobKind::Boot);
        if has_booted { Ok(recovered) } else { Ok(self.boot()?.or(recovered)) }
    }

    /// After a power cut, the boot job takes over what was interrupted.
    pub fn recover(&self) -> Result<Option<JobReport>, Fault> {
        let Some(intent) = self.store.load::<Ledger>().unwrap_or_default().running else { return Ok(None) };
        if self.reboot_is_coming() {
            return Ok(None);
        }
        if intent.boot_id != self.host.boot_id()? || intent.kind == JobKind::Boot {
            return self.boot();
        }
        let mut job = Job::new(self, self.usable_settings(), JobKind::Recovery, &intent.requested_by)?;
        // Another process may have ended it while this one waited for the lock.
        if self.store.load::<Ledger>()?.running.as_ref() != Some(&intent) {
            return Ok(None);
        }
        (job.report.id, job.report.started_usec) = (intent.job, intent.started_usec);
        job.announce_start(&intent.layout);
        job.intent = intent;
        job.finish_interrupted();
        let may_have_changed = !job.intent.old.is_empty() || job.intent.kind == JobKind::Repair;
        Ok(Some(job.finish(may_have_changed)))
    }

    /// Whether a reboot that migd asked for is still to be expected.
    pub fn reboot_is_coming(&self) -> bool {
        let is_ours = |intent: &Intent| {
            intent.settled == Some(JobResult::Rebooting) && self.host.boot_id().is_ok_and(|boot| boot == intent.boot_id)
        };
        let asked = self.live.shared().reboot_asked;
        self.store.load::<Ledger>().is_ok_and(|ledger| ledger.running.as_ref().is_some_and(is_ours))
            && (asked.is_some_and(|asked| asked.elapsed() < REBOOT_TIMEOUT) || self.host.is_shutting_down())
    }
}

impl Intent {
    /// Saving the choice is the point of no return.
    pub(super) fn is_committed(&self, saved: Option<&Choice>) -> bool {
        match self.settled {
            Some(result) => result == JobResult::Applied,
            None => self.choice.as_ref().zip(saved).is_some_and(|(own, saved)| own.is_same(saved)),
        }
    }
}

impl Job<'_> {
    fn finish_interrupted(&mut self) {
        let saved = self.engine.store.choice().unwrap_or_default();
        let (wants, result, error) = if self.intent.settled == Some(JobResult::RebootRequired) {
            let next = "reboot to finish the job, or withdraw it with `migctl cancel`";
            (Wants::new(), JobResult::RebootRequired, Some(Fault::new(FaultKind::RebootRequired, next)))
        } else if self.intent.kind == JobKind::Repair || self.intent.is_committed(saved.as_ref()) {
            (self.intent.target.clone(), JobResult::Applied, None)
        } else {
            if self.intent.settled == Some(JobResult::Rebooting) {
                self.unspend();
                self.intent.settled = Some(JobResult::RolledBack);
            }
            let cause = "migd was interrupted in the middle of the job; apply again";
            (self.intent.old.clone(), JobResult::RolledBack, Some(Fault::new(FaultKind::Cancelled, cause)))
        };

        if self.intent.old.is_empty() && !self.intent.after.is_empty() {
            self.end_before_units();
        }
        let failure = self.wait_for_driver().err().or_else(|| {
            if result == JobResult::RolledBack {
                self.enter(Phase::RollBack);
            }
            let targets = saved.clone().unwrap_or_default().targets_for(&wants, &self.observation);
            combine(self.reach_each(&targets, Manner::RollBack).faults())
        });
        match result {
            JobResult::Applied if failure.is_none() => {
                // The crash may have come between the choice's rename and its sync.
                if self.intent.choice.is_some() {
                    self.report
                        .warnings
                        .extend(self.engine.store.save_choice(saved.as_ref()).err().map(|error| error.to_string()));
                }
                self.close_verified();
            }
            JobResult::RolledBack if !wants.is_empty() => self.drop_parked_unless_pending(),
            _ => {}
        }
        self.report.changed = failure.is_some() || result == JobResult::Applied;
        self.report.result = if failure.is_some() { JobResult::Degraded } else { result };
        (self.report.error, self.report.rollback_error) = (error, failure);
    }
}
