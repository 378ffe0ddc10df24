//! The instances of ended leases: destroying them, and restarting the monitors that keep one whose place is needed.

use std::collections::BTreeSet;
use std::time::Duration;

use super::event::{Action, GpuTask, Outcome, Scope, Situation, Task};
use super::state::{Queue, Refused};
use crate::lease::view;
use crate::model::{Fault, Gpu};
use crate::store::{Device, Spare};

/// The least time between two restarts of the monitors.
const RESTART_INTERVAL: Duration = Duration::from_secs(60);
/// The time between tries at a spare that a monitor keeps. Its room is not lost, and a try ties up its GPU for seconds.
const KEPT_RETRY: Duration = Duration::from_secs(10 * 60);

impl Queue {
    /// Takes spares off the ledger, and says whether there were any.
    pub(super) fn strike_spares(&mut self, is_gone: impl Fn(&Spare) -> bool) -> bool {
        let before = self.ledger.struck;
        for spare in self.ledger.spares.extract_if(.., |spare| is_gone(spare)) {
            self.refusals.remove(&spare.device.place());
            self.ledger.struck += 1;
        }
        self.ledger.struck != before
    }

    /// The task that destroys a GPU's next spare. A running job's GPU is left alone, unless that job asks.
    pub(super) fn next_destroy(&self, gpu: &Gpu, at: &Situation) -> Option<GpuTask> {
        let is_allowed = match at.scope {
            Scope::All => !at.claims.is_changing(gpu, at.choice),
            scope => scope == Scope::Ending,
        };
        let own = self.ledger.spares.iter().filter(|spare| is_allowed && spare.device.address == gpu.address);
        let due = own.filter(|spare| self.is_due(spare) && (at.scope == Scope::All || spare.problem.is_none()));
        Some(GpuTask::Destroy(due.min_by_key(|spare| spare.problem.is_some())?.device.clone()))
    }

    fn is_due(&self, spare: &Spare) -> bool {
        self.refusals.get(&spare.device.place()).is_none_or(|refused| self.clock.has_reached(refused.retry.at_usec))
    }

    /// Notes why an instance is still there after a try at destroying it.
    pub(super) fn note_undestroyed(&mut self, device: &Device, outcome: Outcome, at: &Situation) {
        let Some(spare) = self.ledger.spares.iter_mut().find(|spare| spare.device.place() == device.place()) else {
            return;
        };
        let (problem, holders, restart) = match outcome {
            Outcome::Kept { holders, restart } => {
                let who = if holders.is_empty() {
                    "a process that migd cannot see".to_owned()
                } else {
                    at.probe.describe(&holders)
                };
                let next = match restart {
                    Some(_) => "the next request for its profile gets it",
                    None => "it goes once that lets go",
                };
                (format!("the driver keeps the instance for {who}; {next}"), holders, restart)
            }
            Outcome::Failed(fault) => (fault.message, Vec::new(), None),
            _ => (
                "the driver reported success, and the instance is still there; see `dmesg`".to_owned(),
                Vec::new(),
                None,
            ),
        };
        if spare.problem.replace(problem.clone()).as_ref() != Some(&problem) {
            self.actions.push(Action::Troubled(view::spare(spare), problem));
        }
        let last = self.refusals.get(&device.place()).map(|refused| &refused.retry);
        let mut retry = self.clock.retry(last, Self::first_running(at, &holders));
        if restart.is_some() {
            retry.at_usec = self.clock.after(KEPT_RETRY);
        }
        self.refusals.insert(device.place(), Refused { retry, restart });
    }

    /// Stops the monitors if a request needs a place that they keep, and starts them once every spare has had a try.
    pub(super) fn restart_monitors(&mut self, is_needed: bool, at: &Situation) {
        if self.monitors.is_changing {
            return;
        }
        if !self.ledger.stopped_units.is_empty() {
            let is_pending = |spare: &Spare| {
                let lane = self.lanes.get(&spare.device.address).filter(|lane| !lane.is_unreadable);
                !self.refusals.contains_key(&spare.device.place())
                    && lane.is_some_and(|lane| !at.claims.is_changing(&lane.gpu, at.choice))
            };
            if !self.ledger.spares.iter().any(is_pending) {
                self.monitors.is_changing = true;
                self.start(Task::StartMonitors(self.ledger.stopped_units.clone()));
            }
            return;
        }
        let units: BTreeSet<&String> = self.refusals.values().flat_map(|it| it.restart.iter().flatten()).collect();
        let is_wanted = is_needed && !units.is_empty() && !at.claims.has_running_job();
        if is_wanted && self.clock.has_reached(self.monitors.not_before_usec) {
            self.ledger.stopped_units = units.into_iter().cloned().collect();
            (self.monitors.is_changing, self.monitors.not_before_usec) = (true, self.clock.after(RESTART_INTERVAL));
            self.start(Task::StopMonitors(self.ledger.stopped_units.clone()));
        }
    }

    pub(super) fn note_monitors_stopped(&mut self, outcome: Result<(), Fault>) {
        self.monitors.is_changing = false;
        match outcome {
            Ok(()) => self.refusals.clear(),
            Err(fault) => self
                .actions
                .extend(self.ledger.spares.first().map(|it| Action::Troubled(view::spare(it), fault.message))),
        }
    }
}
