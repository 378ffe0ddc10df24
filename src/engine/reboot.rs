//! The last resort: at most one reboot for a target, and never because a GPU is busy.

use super::blockers::user_lists;
use super::events::id;
use super::job::Job;
use super::proposal::withdrawal;
use super::{digest, join};
use crate::model::{Fault, FaultKind, JobResult, RebootPolicy};
use crate::store::{Guard, Intent, Ledger};

pub enum Escalation {
    Rebooting,
    /// migd may not reboot now, for this reason.
    Held(String),
    /// This target has had its reboot.
    Spent,
}

impl Escalation {
    /// The job's result, unless it simply failed, and what to tell the operator.
    pub fn verdict(self, miss: Fault, mode_is_wrong: bool) -> (Option<JobResult>, Fault) {
        let with = |kind, next: &str| Fault::new(kind, format!("{miss}\n{next}"));
        match self {
            Self::Rebooting => {
                (Some(JobResult::Rebooting), with(FaultKind::RebootRequired, "the host is rebooting to finish the job"))
            }
            Self::Held(reason) if mode_is_wrong => {
                let next = format!(
                    "reboot to finish the job, or withdraw it with `migctl cancel`; migd does not reboot because {reason}"
                );
                (Some(JobResult::RebootRequired), with(FaultKind::RebootRequired, &next))
            }
            Self::Held(reason) => {
                (None, with(miss.kind, &format!("a reboot may help; migd does not reboot because {reason}")))
            }
            Self::Spent => {
                let next = "a reboot did not help before, so there is no other; mend the cause, then run `migctl reset-failed`";
                (None, with(miss.kind, next))
            }
        }
    }
}

impl Job<'_> {
    pub fn escalate(&mut self, policy: RebootPolicy) -> Escalation {
        let guard = match self.engine.store.load::<Guard>() {
            Ok(guard) => guard,
            Err(error) => return Escalation::Held(error.to_string()),
        };
        // An entry from this very boot is a reboot that never came.
        if guard.spent.get(&digest(&self.intent.target)).is_some_and(|boot| *boot != self.intent.boot_id) {
            return Escalation::Spent;
        }
        if let Some(objection) = self.objection(policy) {
            return Escalation::Held(objection);
        }
        let asked = self.spend(&self.intent).and_then(|()| self.settle(JobResult::Rebooting)).and_then(|()| {
            let job = self.report.id;
            tracing::warn!(message_id = id::REBOOTING, migd_job = job, "job {job}: rebooting to finish the layout");
            self.engine.host.reboot()
        });
        match asked {
            Ok(()) => Escalation::Rebooting,
            Err(fault) => {
                self.intent.settled = None;
                let _ = self.save_intent();
                self.unspend();
                Escalation::Held(fault.message)
            }
        }
    }

    fn objection(&mut self, policy: RebootPolicy) -> Option<String> {
        if let Err(cancelled) = self.check_cancel() {
            return Some(cancelled.message);
        }
        let host = &self.engine.host;
        match policy {
            RebootPolicy::Never => return Some("`reboot` is \"never\"".to_owned()),
            RebootPolicy::IfIdle => {
                let gpu_job = user_lists(&mut self.observation).flatten().next().cloned();
                if let Some(work) = gpu_job.or_else(|| host.workload()) {
                    return Some(format!("work is running: {work}"));
                }
            }
            RebootPolicy::Always => {}
        }
        match host.inhibitors() {
            Ok(inhibitors) if inhibitors.is_empty() => None,
            Ok(inhibitors) => Some(format!("shutdown is inhibited by {}", join(inhibitors, ", "))),
            Err(fault) => Some(fault.message),
        }
    }

    pub fn spend(&self, intent: &Intent) -> Result<(), Fault> {
        let spend = |guard: &mut Guard| _ = guard.spent.insert(digest(&intent.target), intent.boot_id.clone());
        Ok(self.engine.store.update(spend)?)
    }

    /// A guard that cannot be updated stays strict, which is the safe side.
    pub fn unspend(&self) {
        let _ = self.engine.store.update(|guard: &mut Guard| _ = guard.spent.remove(&digest(&self.intent.target)));
    }

    /// The target has verified: it may have a reboot again, and nothing waits for one.
    pub fn close_verified(&mut self) {
        self.unspend();
        let dropped = self.engine.store.update(|ledger: &mut Ledger| ledger.parked = None);
        self.report.warnings.extend(dropped.err().map(|error| error.to_string()));
    }

    /// Keeps the job for the next boot.
    pub fn park(&mut self) -> Result<(), Fault> {
        self.intent.settled = Some(JobResult::RebootRequired);
        let parked = Intent { stopped: Vec::new(), after: Vec::new(), ..self.intent.clone() };
        Ok(self.engine.store.update(|ledger: &mut Ledger| {
            ledger.parked = Some(parked);
            ledger.running = Some(self.intent.clone());
        })?)
    }

    /// A failed job withdraws an earlier parked one only if it got as far as cancelling its pending modes.
    pub fn drop_parked_unless_pending(&self) {
        let _ = self.engine.store.update(|ledger: &mut Ledger| {
            if withdrawal(ledger, &self.observation).is_empty() {
                ledger.parked = None;
            }
        });
    }
}
