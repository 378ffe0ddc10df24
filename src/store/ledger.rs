//! The leases, in two files.
//!
//! `ledger.json` in the runtime folder has the full state of every lease. It can end with the boot, because no instance
//! survives one. `leases.json` in the state folder has only the terms of the leases that the next boot restores.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::disk::Lock;
use super::error::StoreError;
use super::files::{LockKind, Store};
use super::format::Format;
use crate::model::{Gpu, GpuInstance, GpuRef, LeaseName, LeaseProfile, PciAddress, Placement, ProcessId, ProfileName};

/// A lease's terms: its owner, its GPU and placement, and its time.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    pub id: u64,
    pub name: Option<LeaseName>,
    pub uid: u32,
    pub user: String,
    pub address: PciAddress,
    /// The GPU's index when it was last seen.
    pub gpu: u32,
    pub profile: ProfileName,
    pub placement: Placement,
    pub since_usec: u64,
    pub expires_usec: Option<u64>,
}

/// The state of a lease's instance. docs/development/architecture.md has the diagram.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// The instance is being created, and the owner has not been told yet. After a crash it is destroyed.
    Creating,
    Made,
    /// The instance does not exist, and has to be created again.
    Absent,
    /// The instance is being created again. After a crash that is finished.
    Restoring,
    /// The instance may still exist, and has to be destroyed.
    Destroying,
}

/// A lease in this boot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseRecord {
    #[serde(flatten)]
    pub terms: Terms,
    /// The process whose exit ends the lease.
    pub process: Option<ProcessId>,
    pub stage: Stage,
    pub device: Option<LeasedDevice>,
    /// Why its last step failed, or what keeps its instance busy.
    pub problem: Option<String>,
    pub retry: Option<Retry>,
}

/// The UUID and the device numbers of a lease's instance.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeasedDevice {
    pub uuid: Option<String>,
    pub gpu_minor: Option<u32>,
    pub cap_minors: Vec<u32>,
    /// Why other users may be able to open it.
    pub exposure: Option<String>,
}

/// When to try a lease's next step again.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retry {
    pub tries: u32,
    pub at_usec: u64,
    /// The processes in the way. When one ends, the step is tried at once.
    pub awaited: Vec<ProcessId>,
}

/// A request that waits for room.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waiter {
    /// The process that will answer it: the daemon, or a migctl that works without one.
    pub keeper: ProcessId,
    /// The request's number within that process.
    pub ticket: u64,
    pub profile: LeaseProfile,
    pub name: Option<LeaseName>,
    pub gpus: Vec<GpuRef>,
    pub uid: u32,
    pub user: String,
    pub pid: Option<u32>,
    pub since_usec: u64,
    pub until_usec: u64,
    /// How many later requests have been served ahead of it.
    pub overtaken: u32,
}

/// This boot's leases and their queue.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    pub boot_id: String,
    pub last_id: u64,
    pub leases: Vec<LeaseRecord>,
    pub waiting: Vec<Waiter>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Lasting {
    last_id: u64,
    leases: Vec<Terms>,
}

impl Format for Ledger {
    const FILE: &str = "ledger.json";
    const VERSION: u32 = 1;
}

impl Format for Lasting {
    const FILE: &str = "leases.json";
    const VERSION: u32 = 1;
}

impl LeaseRecord {
    pub fn new(terms: Terms, process: Option<ProcessId>, stage: Stage) -> Self {
        Self { terms, process, stage, device: None, problem: None, retry: None }
    }
}

impl LeasedDevice {
    pub fn of(gpu: &Gpu, instance: &GpuInstance) -> Self {
        let minors = instance.compute.iter().map(|compute| compute.cap_minor);
        Self {
            uuid: instance.compute.first().and_then(|compute| compute.uuid.clone()),
            gpu_minor: gpu.minor,
            cap_minors: [instance.cap_minor].into_iter().chain(minors).flatten().collect(),
            exposure: None,
        }
    }
}

impl Ledger {
    pub fn is_empty(&self) -> bool {
        self.leases.is_empty() && self.waiting.is_empty()
    }

    /// The terms of the leases that a reboot is to bring back.
    pub fn lasting(&self) -> Vec<Terms> {
        let lasting = self.leases.iter().filter(|lease| lease.process.is_none() && lease.stage != Stage::Destroying);
        lasting.map(|lease| lease.terms.clone()).collect()
    }
}

impl Store {
    /// Reads the ledger of the boot that `boot_id` returns. If that boot has none yet, it is built from `leases.json`.
    pub fn ledger(&self, boot_id: impl FnOnce() -> String) -> Result<Ledger, StoreError> {
        self.ledger_with_damage(boot_id).0
    }

    /// Like `ledger`. It also returns the error if `ledger.json` is damaged and was therefore ignored.
    pub fn ledger_with_damage(
        &self,
        boot_id: impl FnOnce() -> String,
    ) -> (Result<Ledger, StoreError>, Option<StoreError>) {
        match self.read_file::<Ledger>(&self.ledger_path()) {
            Err(error) if error.is_damage() => (self.ledger_from(None, boot_id), Some(error)),
            found => (found.and_then(|found| self.ledger_from(found, boot_id)), None),
        }
    }

    fn ledger_from(&self, found: Option<Ledger>, boot_id: impl FnOnce() -> String) -> Result<Ledger, StoreError> {
        let lasting = || self.read_file::<Lasting>(&self.lasting_path());
        if found.is_none() && lasting()?.is_none() {
            return Ok(Ledger::default());
        }
        let boot_id = boot_id();
        if let Some(ledger) = found.filter(|ledger| ledger.boot_id == boot_id) {
            return Ok(ledger);
        }
        let Lasting { last_id, leases } = lasting()?.unwrap_or_default();
        let leases = leases.into_iter().map(|terms| LeaseRecord::new(terms, None, Stage::Absent)).collect();
        Ok(Ledger { boot_id, last_id, leases, waiting: Vec::new() })
    }

    fn ledger_path(&self) -> PathBuf {
        self.paths().runtime.join(Ledger::FILE)
    }

    fn lasting_path(&self) -> PathBuf {
        self.paths().state.join(Lasting::FILE)
    }
}

/// Holds the lease lock, which allows changing leases and their instances. One thread of one process holds it at a
/// time.
pub struct LeaseLock<'s> {
    store: &'s Store,
    _lock: Lock,
}

impl<'s> LeaseLock<'s> {
    /// Takes the lock without waiting. `None` means that another holds it.
    pub fn try_acquire(store: &'s Store) -> Result<Option<Self>, StoreError> {
        Ok(store.try_lock(LockKind::Leases)?.map(|lock| Self { store, _lock: lock }))
    }

    /// Writes `ledger.json`.
    pub fn save(&self, ledger: &Ledger) -> Result<(), StoreError> {
        self.store.write_file(&self.store.ledger_path(), ledger)
    }

    /// Makes the lasting leases durable, unless their file has them already.
    pub fn save_lasting(&self, ledger: &Ledger) -> Result<(), StoreError> {
        let (path, leases) = (self.store.lasting_path(), ledger.lasting());
        match self.store.read_file::<Lasting>(&path) {
            Ok(found) if found.as_ref().map_or(&[][..], |found| &found.leases) == leases => Ok(()),
            Err(error) if !error.is_damage() => Err(error),
            _ => self.store.write_file(&path, &Lasting { last_id: ledger.last_id, leases }),
        }
    }

    /// Empties `leases.json` if it is damaged and this boot has no ledger to rewrite it from.
    pub fn discard_damage(&self, boot_id: &str) -> Result<(), StoreError> {
        match self.store.ledger(|| boot_id.to_owned()) {
            Err(error) if error.is_damage() => self.save_lasting(&Ledger::default()),
            _ => Ok(()),
        }
    }
}
