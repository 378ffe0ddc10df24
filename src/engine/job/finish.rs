//! The end of every job, whatever its result.

use std::time::Instant;

use super::Job;
use crate::engine::Reading;
use crate::engine::events::{self, Event};
use crate::model::{HostState, JobKind, JobReport, JobResult, Phase};
use crate::store::{Alarm, History, Ledger};

impl Job<'_> {
    /// Keeps or clears the lasting state, as the result so far demands.
    fn update_alarm(&self, ledger: &mut Ledger) {
        let raised = |state| self.report.fault().map(|fault| Alarm { state, message: fault.message });
        match self.report.result {
            JobResult::Applied | JobResult::Unchanged => ledger.alarm = None,
            JobResult::Failed if self.intent.kind == JobKind::Boot => ledger.alarm = raised(HostState::Failed),
            JobResult::Failed | JobResult::Degraded => ledger.alarm = raised(HostState::Degraded),
            _ => {}
        }
    }

    /// Ends the job with `self.report.result`. `refresh` is for changes that an earlier process made.
    pub fn finish(mut self, refresh: bool) -> JobReport {
        // Clients open the GPUs as they start, and must not meet a handle of ours.
        self.close_session();
        let engine = self.engine;
        let reading: Reading = self.unreadable.clone().map_or_else(|| Ok(self.observation.clone()), Err);
        let rebooting = self.report.result == JobResult::Rebooting;
        if !rebooting {
            let mut ledger = engine.store.load().unwrap_or_default();
            self.update_alarm(&mut ledger);
            let status = engine.status_given(&reading, Ok(ledger));
            // A repair may have had to leave a busy GPU as it was.
            let is_partial = self.intent.kind == JobKind::Repair && status.state != HostState::Ready;
            // At boot the gate opens only once the `refresh` units are queued ahead of the clients.
            if self.intent.kind != JobKind::Boot {
                (engine.observer)(Event::Settled(Box::new(status)));
            }
            self.bring_back(refresh || !self.touched.is_empty(), self.report.result.is_success() && !is_partial);
        }
        if !self.report.unit_errors.is_empty() && self.report.result != JobResult::Failed {
            self.report.result = JobResult::Degraded;
        }
        self.enter(Phase::Done);
        self.report.stopped = self.intent.stopped.clone();
        self.report.seconds = self.began.elapsed().as_secs_f64();
        for mig in self.observation.gpus.iter().filter_map(|gpu| gpu.mig.as_ref()) {
            mig.devices().into_iter().for_each(|(name, count)| *self.report.devices.entry(name).or_default() += count);
        }

        // The record comes first: a crash before the intent goes repeats a finished job, and loses none.
        let mut history: History = engine.store.load().unwrap_or_default();
        history.add(&self.report);
        let recorded = engine.store.save(&history);
        let closed = engine.store.update(|ledger: &mut Ledger| {
            self.update_alarm(ledger);
            ledger.running.take_if(|_| !rebooting);
        });
        self.report
            .warnings
            .extend([recorded, closed].into_iter().filter_map(Result::err).map(|error| error.to_string()));
        engine.live.shared().reboot_asked = rebooting.then(Instant::now);
        events::log_end(&self.report);

        let status = engine.status_given(&reading, engine.store.load());
        engine.publish(&status);
        drop(self.claim);
        (engine.observer)(Event::Finished(Box::new(self.report.clone()), Box::new(status)));
        self.report
    }
}
