//! The state of the queue: what is stored, and what only the process that owns it knows.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::event::{Action, GpuTask, Request, Situation, Task};
use crate::backoff::Backoff;
use crate::lease::view;
use crate::model::{Fault, Gpu, Lease, PciAddress, ProcessId, in_usec};
use crate::store::{Device, LeaseRecord, Ledger, Waiter};

const RETRIES: Backoff = Backoff::between(Duration::from_secs(1), Duration::from_secs(60));

/// The leases, the requests that wait, and the last read of each GPU.
#[derive(Debug, Default)]
pub struct Queue {
    pub(super) ledger: Ledger,
    /// In order of arrival.
    pub(super) requests: Vec<Request>,
    /// Until when the requests that were read from the file keep their places for their processes to ask again.
    pub(super) detached_until: Option<u64>,
    pub(super) lanes: BTreeMap<PciAddress, Lane>,
    pub(super) survey: Survey,
    /// What is under way for each lease, by its id.
    pub(super) work: BTreeMap<u64, Work>,
    pub(super) is_searching: bool,
    /// The calls that have released a lease, with its id. Each is answered once the driver has been asked to destroy
    /// the lease's instances.
    pub(super) released: Vec<(u64, u64)>,
    /// The failed tries at destroying a spare, by its GPU and its start.
    pub(super) refusals: BTreeMap<(PciAddress, u32), Refused>,
    pub(super) monitors: Monitors,
    pub(super) bookkeeping: Bookkeeping,
    /// The actions of the step under way.
    pub(super) actions: Vec<Action>,
    pub(super) clock: Clock,
}

/// One GPU, and the one task that it may have at a time.
#[derive(Debug)]
pub(super) struct Lane {
    /// The last read, with its leases marked.
    pub gpu: Arc<Gpu>,
    pub task: Option<GpuTask>,
    pub busy_since: u64,
    /// How many of its tasks have ended.
    pub tasks_done: u64,
    /// Whether it is to be read again.
    pub is_stale: bool,
    /// Whether its last read failed. `trouble` says why.
    pub is_unreadable: bool,
    pub trouble: Option<Trouble>,
    /// A failure that stands only against a change of its mode, and against giving it out whole.
    pub mode_trouble: Option<Trouble>,
}

/// The state of the read of all GPUs, by which the queue learns which there are.
#[derive(Debug, Default)]
pub(super) struct Survey {
    pub is_due: bool,
    pub is_running: bool,
    pub trouble: Option<Trouble>,
    /// The last job of another process that the lanes have been read after.
    pub foreign_job: Option<u64>,
}

/// A failure, and when to try again.
#[derive(Debug, Clone)]
pub(super) struct Trouble {
    pub fault: Fault,
    pub retry: Retry,
}

/// When something that has failed is next tried.
#[derive(Debug, Clone, Default)]
pub(super) struct Retry {
    pub tries: u32,
    pub at_usec: u64,
    /// The process whose exit makes it due at once.
    pub awaited: Option<ProcessId>,
}

/// What is under way for one lease.
#[derive(Debug, Default)]
pub(super) struct Work {
    /// The call that it was granted to.
    pub call: Option<u64>,
    pub check: Check,
    /// When to look again at what holds it.
    pub retry: Retry,
    pub releases: Vec<Release>,
    /// Whether its work is to get SIGTERM, or with `true` SIGKILL, after the next check.
    pub signal: Option<bool>,
    /// Until when its work is taken to be exiting from SIGKILL.
    pub dying_until: u64,
}

/// The stage of a look at what holds a lease.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) enum Check {
    #[default]
    None,
    Due,
    Searching,
    /// These PIDs were found. Each of these GPUs has yet to finish more than so many tasks.
    Reading(Vec<u32>, Vec<(PciAddress, u64)>),
}

/// A call that releases a lease.
#[derive(Debug)]
pub(super) struct Release {
    pub call: u64,
    pub user: String,
    pub pid: Option<u32>,
    /// With `--force`, how long the call waits for the work to stop.
    pub until_usec: Option<u64>,
}

/// A failed try at destroying a spare.
#[derive(Debug, Default)]
pub(super) struct Refused {
    pub retry: Retry,
    /// If only monitors keep it, the units whose restart would free it.
    pub restart: Option<Vec<String>>,
}

/// The restart of the monitors.
#[derive(Debug, Default)]
pub(super) struct Monitors {
    /// Whether they are being stopped or started.
    pub is_changing: bool,
    pub not_before_usec: u64,
}

/// The times of the work that no caller waits for.
#[derive(Debug, Default)]
pub(super) struct Bookkeeping {
    pub is_charging: bool,
    /// When the ledger's charges are to be written.
    pub write_usec: Option<u64>,
    pub has_write_failed: bool,
    pub has_looked_up_owners: bool,
}

/// The time of a step. It remembers the earliest later time that the step has asked about, which is when the next is due.
#[derive(Debug, Default)]
pub(super) struct Clock {
    pub now: u64,
    pub next: Cell<Option<u64>>,
}

impl Clock {
    pub fn has_reached(&self, time: u64) -> bool {
        if time > self.now {
            self.next.set(Some(self.next.get().map_or(time, |next| next.min(time))));
        }
        time <= self.now
    }

    pub fn after(&self, duration: Duration) -> u64 {
        self.now.saturating_add(in_usec(duration))
    }

    /// The retry that follows `last`.
    pub fn retry(&self, last: Option<&Retry>, awaited: Option<ProcessId>) -> Retry {
        let tries = last.map_or(0, |last| last.tries);
        Retry { tries: tries.saturating_add(1), at_usec: self.after(RETRIES.after(tries)), awaited }
    }

    /// Notes a failure in place of an earlier one.
    pub fn note(&self, trouble: &mut Option<Trouble>, fault: Fault) {
        *trouble = Some(Trouble { fault, retry: self.retry(trouble.as_ref().map(|it| &it.retry), None) });
    }

    /// The failure, until it is time to try again.
    pub fn standing<'t>(&self, trouble: &'t Option<Trouble>) -> Option<&'t Fault> {
        trouble.as_ref().filter(|it| !self.has_reached(it.retry.at_usec)).map(|it| &it.fault)
    }
}

impl Queue {
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// The requests that are to be stored.
    pub fn waiters(&self) -> impl Iterator<Item = &Waiter> {
        self.requests.iter().filter(|request| request.is_queued).map(|request| &request.waiter)
    }

    /// The last read of each GPU that can be read.
    pub fn gpus(&self) -> Vec<Arc<Gpu>> {
        self.lanes.values().filter(|lane| !lane.is_unreadable).map(|lane| lane.gpu.clone()).collect()
    }

    /// When the next step is due, if no event comes first.
    pub fn next_step_usec(&self) -> Option<u64> {
        self.clock.next.get()
    }

    /// The processes whose exit calls for a step.
    pub fn watched(&self) -> Vec<ProcessId> {
        let bound = self.ledger.leases.iter().filter(|lease| lease.ending.is_none()).filter_map(LeaseRecord::process);
        let retries = self.work.values().map(|it| &it.retry).chain(self.refusals.values().map(|it| &it.retry));
        let detached = self.requests.iter().find(|it| it.caller.is_none()).and_then(|it| it.waiter.asker);
        bound.chain(retries.filter_map(|retry| retry.awaited)).chain(detached).collect()
    }

    /// Whether a task on a GPU is under way.
    pub fn is_using_driver(&self) -> bool {
        self.survey.is_running || self.lanes.values().any(|lane| lane.task.is_some())
    }

    pub(super) fn lease_mut(&mut self, id: u64) -> Option<&mut LeaseRecord> {
        self.ledger.leases.iter_mut().find(|lease| lease.id == id)
    }

    pub(super) fn lease_ids(&self) -> Vec<u64> {
        self.ledger.leases.iter().map(|lease| lease.id).collect()
    }

    pub(super) fn leased_on(&self, address: PciAddress) -> impl Iterator<Item = &Device> {
        self.ledger.leases.iter().flat_map(|lease| &lease.devices).filter(move |device| device.address == address)
    }

    pub(super) fn start(&mut self, task: Task) {
        self.actions.push(Action::Start(task));
    }

    pub(super) fn answer(&mut self, call: u64, answer: Result<Lease, Fault>) {
        self.actions.push(Action::Answer(call, answer));
    }

    /// Sets a lease's problem, and says whether it had none before. The journal hears of each new one.
    pub(super) fn note_problem(&mut self, id: u64, problem: String) -> bool {
        let Some(lease) = self.lease_mut(id).filter(|it| it.problem.as_ref() != Some(&problem)) else { return false };
        let is_first = lease.problem.replace(problem.clone()).is_none();
        let shown = view::lease(lease);
        self.actions.push(Action::Troubled(shown, problem));
        is_first
    }

    /// A process among `pids` whose exit can be awaited.
    pub(super) fn first_running(at: &Situation, pids: &[u32]) -> Option<ProcessId> {
        pids.iter().find_map(|pid| at.identify(*pid))
    }
}
