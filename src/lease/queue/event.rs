//! What goes into a step of the queue, and what comes out.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::claims::Claims;
use crate::model::{
    Account, Fault, Gpu, Grant, Lease, LeaseRequest, LeaseSettings, Observation, PciAddress, ProcessId,
};
use crate::store::{Charge, Choice, Device, Lifetime, Owner, Waiter};

/// Something that has happened.
#[derive(Debug)]
pub enum Event {
    /// A call, with a number that its answer will have.
    Asked(u64, Account, Wanted),
    /// This call's caller has gone, and has heard no answer.
    Left(u64),
    /// An [`Action::Grant`] could not be stored or enforced.
    Undelivered(Box<Request>, Fault),
    /// One of the processes that the queue watches may have exited.
    Exited,
    Seen(Sighting),
    /// The daemon stops, so the running leases are charged up to now.
    Stopping,
    Done(Done),
}

/// What a call asks for. `is_admin` is the right to act on other users' leases.
#[derive(Debug, Clone)]
pub enum Wanted {
    Acquire(LeaseRequest),
    /// The end of the lease or the waiting request with this name or id. With `force`, its work is stopped.
    Release {
        lease: String,
        is_admin: bool,
        force: bool,
    },
    Extend {
        lease: String,
        is_admin: bool,
        duration: Duration,
    },
}

/// A read of every GPU that a job or a reader has made, with its leases marked.
#[derive(Debug, Default)]
pub struct Sighting {
    pub observation: Observation,
    /// Whether no lease could begin or end during the read. Otherwise it only tells the queue which GPUs to read.
    pub is_certain: bool,
    /// The GPUs that a job has changed. Its read is certain for those that it still claims.
    pub changed: BTreeSet<PciAddress>,
    /// The places whose instances it has destroyed.
    pub destroyed: BTreeSet<(PciAddress, u32)>,
}

/// What the keeper is to do, once it has stored the new state.
#[derive(Debug)]
pub enum Action {
    /// Answers a request with its new lease.
    Grant(Box<Request>, Lease),
    /// Answers a release.
    Released(u64),
    /// Answers any other call.
    Answer(u64, Result<Lease, Fault>),
    /// Tells a call its position in the queue.
    Queued(u64, u32),
    /// Runs a task, whose result is to come back as [`Event::Done`].
    Start(Task),
    /// These three are entries for the journal.
    Began(Lease, &'static str),
    Ended(Lease, String),
    Troubled(Lease, String),
}

/// Work that may block.
#[derive(Debug, Clone)]
pub enum Task {
    ReadAll,
    /// A GPU has one task at a time, and each ends with a read of it.
    OnGpu(PciAddress, GpuTask),
    /// Finds who holds each of these leases without being on its devices. The `ignored` PIDs do not count.
    FindHolders {
        leases: Vec<(u64, Grant)>,
        ignored: Vec<u32>,
    },
    /// Sends SIGTERM or SIGKILL to the `families` with their descendants, and to the processes `on_device`.
    Signal {
        lease: u64,
        is_kill: bool,
        families: Vec<ProcessId>,
        on_device: Vec<u32>,
        ignored: Vec<u32>,
    },
    StopMonitors(Vec<String>),
    StartMonitors(Vec<String>),
    /// Restarts the service whose main process this is, if there is one.
    RestartService(ProcessId),
    /// Adds these to the files of `migctl usage`.
    Charge(Vec<Charge>),
    /// Finds those among these owners whose uid now has another name.
    LookUpOwners(Vec<Owner>),
}

/// Work on one GPU.
#[derive(Debug, Clone)]
pub enum GpuTask {
    Read,
    /// Makes what is missing of these devices. `is_new` says that nobody may be on them yet.
    Make {
        devices: Vec<Device>,
        may_change_mode: bool,
        is_new: bool,
    },
    Destroy(Device),
    SetMode(bool),
}

/// The result of a task.
#[derive(Debug)]
pub enum Done {
    ReadAll(Result<Observation, Fault>),
    /// The outcome, and the read of the GPU that followed it, if the driver was asked at all.
    OnGpu(PciAddress, Outcome, Option<Result<Box<Gpu>, Fault>>),
    /// The PIDs for each lease.
    Holders(Result<Vec<(u64, Vec<u32>)>, Fault>),
    Signalled(u64, Vec<ProcessId>),
    MonitorsStopped(Result<(), Fault>),
    MonitorsStarted,
    ServiceRestarted,
    Charged(Result<usize, Fault>),
    Orphans(Vec<Owner>),
}

/// How a [`GpuTask`] went.
#[derive(Debug, Clone)]
pub enum Outcome {
    Succeeded,
    /// Nothing was changed, because of this.
    NotStarted(Fault),
    /// The GPU was not as the queue knew it, and nothing was changed.
    Outdated,
    /// Nothing was changed, because the GPU cannot change its mode or be given out whole now.
    ModeRefused(Fault),
    /// The driver keeps the instance for these processes. If they are only monitors, `restart` has the units that may
    /// be restarted to free it.
    Kept {
        holders: Vec<u32>,
        restart: Option<Vec<String>>,
    },
    Failed(Fault),
}

/// Which tasks a step may start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// None, since a job has the driver to itself.
    Nothing,
    /// Those that end leases, as a job wants before it plans.
    Ending,
    /// Those that bring back missing devices, as a job wants before it starts the clients.
    Restoring,
    /// Any. Only such a step serves the waiting requests.
    All,
}

/// What a step may ask about the host. No answer blocks.
pub trait Probe {
    /// `None` once the process has exited.
    fn start_time(&self, pid: u32) -> Option<u64>;
    fn is_stopped(&self, pid: u32) -> bool;
    /// Processes in words that any user may read.
    fn describe(&self, pids: &[u32]) -> String;
    fn is_layout_name(&self, name: &str) -> bool;
}

/// The time, and everything else that a step reads and does not own.
pub struct Situation<'a> {
    pub now_usec: u64,
    /// The wall clock's time less the time since the boot. It changes only when the clock steps.
    pub booted_usec: u64,
    pub settings: &'a LeaseSettings,
    /// The saved choice, which says where the pools are. It is empty if it cannot be read.
    pub choice: &'a Choice,
    pub choice_fault: Option<&'a Fault>,
    pub claims: &'a Claims,
    /// The id of the last job that has ended, if another process ran it.
    pub foreign_job: Option<u64>,
    pub scope: Scope,
    /// Whether this process is about to give up the queue, so that use is charged without delay.
    pub is_leaving: bool,
    pub probe: &'a dyn Probe,
}

impl Situation<'_> {
    pub(super) fn identify(&self, pid: u32) -> Option<ProcessId> {
        Some(ProcessId { pid, start_time: self.probe.start_time(pid)? })
    }

    pub(super) fn is_running(&self, process: ProcessId) -> bool {
        self.identify(process.pid) == Some(process)
    }
}

/// A request for a lease, from its arrival until it is answered.
#[derive(Debug, Clone)]
pub struct Request {
    pub(super) waiter: Waiter,
    /// `None` for one that was read from the file, until its process asks again.
    pub(super) caller: Option<Caller>,
    /// The same for all requests that the same places would serve.
    pub(super) kind: Arc<str>,
    /// Whether its lease is in the ledger, and its devices are being made.
    pub(super) is_placed: bool,
    /// Whether it has had to wait.
    pub(super) is_queued: bool,
    /// The serial of the last lease that was placed before this request began to keep places.
    pub(super) keeps_since: u64,
    /// Why its lease could not be delivered, and when it may have another.
    pub(super) setback: Option<(Fault, u64)>,
}

/// Whoever waits for a request's answer, and the terms that they ask for.
#[derive(Debug, Clone)]
pub(super) struct Caller {
    pub call: u64,
    pub lifetime: Lifetime,
    pub duration: Option<Duration>,
    /// The position that it was last told.
    pub position: u32,
}

impl Request {
    pub(super) fn new(waiter: Waiter, caller: Option<Caller>) -> Self {
        let kind = format!("{} {:?} {}", waiter.demand, waiter.gpus, waiter.job.is_some()).into();
        Self { is_queued: waiter.id != 0, waiter, caller, kind, is_placed: false, keeps_since: 0, setback: None }
    }

    /// The number of the call that waits for it.
    pub fn call(&self) -> Option<u64> {
        self.caller.as_ref().map(|caller| caller.call)
    }
}
