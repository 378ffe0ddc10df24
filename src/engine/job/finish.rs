//! The end of every job, whatever its result.

use std::time::Instant;

use super::Job;
use crate::engine::Reading;
use crate::engine::events::{self, Event};
use crate::model::{HostState, JobKind, JobReport, JobResult, Phase};
use crate::store::{Alarm, History, Ledger, Owed, StoreError};

impl Job<'_> {
    /// Whether the job, if it succeeds, answers what an earlier one left wrong.
    fn clears(&self, alarm: &Alarm) -> bool {
        match self.intent.kind {
            JobKind::Boot => !alarm.after_reboot,
            _ => self.intent.manage_clients || alarm.owed.is_empty(),
        }
    }

    /// The lasting state, given the result so far and the earlier alarm that still stands.
    fn alarm(&self, standing: Option<Alarm>, mut owed: Owed) -> Option<Alarm> {
        let state = match self.report.result {
            _ if self.postponed => return standing,
            JobResult::Failed if self.intent.kind == JobKind::Boot => HostState::Failed,
            JobResult::Failed | JobResult::Degraded => HostState::Degraded,
            _ => return standing,
        };
        let mut after_reboot = self.follows_reboot && state == HostState::Failed;
        if let Some(standing) = standing {
            after_reboot |= standing.after_reboot;
            owed.add(standing.owed);
        }
        Some(Alarm { state, message: self.report.fault()?.message, after_reboot, owed })
    }

    /// A damaged history begins anew. One that a later migd wrote is left alone.
    fn record(&self) -> Result<(), StoreError> {
        let mut history: History = match self.engine.store.load() {
            Err(StoreError::Damaged { .. }) => History::default(),
            loaded => loaded?,
        };
        history.add(&self.report);
        self.engine.store.save(&history)
    }

    /// Ends the job with `self.report.result`. `refresh` is for changes that an earlier process made.
    pub fn finish(mut self, refresh: bool) -> JobReport {
        // Clients open the GPUs as they start, and must not meet a handle of ours.
        self.close_session();
        let engine = self.engine;
        let reading: Reading = self.unreadable.clone().map_or_else(|| Ok(self.observation.clone()), Err);
        let rebooting = self.report.result == JobResult::Rebooting;
        let mut ledger: Ledger = engine.store.load().unwrap_or_default();
        let cleared = ledger.alarm.take_if(|alarm| self.report.result.is_success() && self.clears(alarm));
        let standing = ledger.alarm.take();
        let mut owed = Owed::default();
        if !rebooting {
            ledger.alarm = self.alarm(standing.clone(), Owed::default());
            let status = engine.status_given(&reading, Ok(ledger));
            // A repair may have had to leave a busy GPU as it was.
            let is_partial = self.intent.kind == JobKind::Repair && status.state != HostState::Ready;
            // At boot the gate opens only once the `refresh` units are queued ahead of the clients.
            if self.intent.kind != JobKind::Boot {
                (engine.observer)(Event::Settled(Box::new(status)));
            }
            let mut due = Owed {
                refresh: refresh || !self.touched.is_empty(),
                clients: self.intent.stopped.clone(),
                after: self.intent.after.clone(),
            };
            // A boot starts the units by itself.
            cleared.into_iter().filter(|_| self.intent.kind != JobKind::Boot).for_each(|alarm| due.add(alarm.owed));
            owed = self.bring_back(&due, self.report.result.is_success() && !is_partial);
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
        let recorded = self.record();
        let closed = engine.store.update(|ledger: &mut Ledger| {
            ledger.alarm = self.alarm(standing, owed);
            if self.postponed {
                let intent = ledger.running.get_or_insert_with(|| self.intent.clone());
                (intent.stopped, intent.after) = Default::default();
            } else if !rebooting {
                ledger.running = None;
            }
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
