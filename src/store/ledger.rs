//! The leases and their queue, in three files.
//!
//! `ledger.json` in the runtime folder has the full state of every lease. It can end with the boot, because no instance
//! survives one. `queue.json` beside it has the waiting requests, so that a long queue does not slow every reader of
//! the ledger. `leases.json` in the state folder has only the leases that the next boot restores.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::disk::Lock;
use super::error::StoreError;
use super::files::{LockKind, Store};
use super::format::Format;
use super::lease_record::{Device, LeaseRecord, Spare, Waiter};
use super::ledger_v1::OldFile;
use super::usage::Charge;
use crate::model::{PciAddress, Share};

/// How many ids one synced write sets aside. A lease that no reboot brings back then waits for no disk, and a power
/// cut still cannot make an id repeat.
const IDS_PER_WRITE: u64 = 100;

/// This boot's leases.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    pub boot_id: String,
    /// The wall clock's time at the boot, as the times in this file count. If the clock steps, they all move with it.
    /// Version 1 has none.
    pub booted_usec: Option<u64>,
    pub last_id: u64,
    /// How often a request has been given a place, and how many spares have been struck off.
    pub placed: u64,
    pub struck: u64,
    pub leases: Vec<LeaseRecord>,
    pub spares: Vec<Spare>,
    /// The GPUs whose MIG was turned off for a lease, so that this is no drift.
    pub mig_off: BTreeSet<PciAddress>,
    /// The monitors that are being restarted. After a crash they are started.
    pub stopped_units: Vec<String>,
    /// The use that the files of `usage` have yet to get.
    pub charges: Vec<Charge>,
}

/// The requests that wait, in order of arrival.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waiting {
    pub boot_id: String,
    pub requests: Vec<Waiter>,
}

/// What the next boot gets.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lasting {
    /// No id up to this one is given out again.
    pub last_id: u64,
    pub leases: Vec<LeaseRecord>,
}

impl Format for Ledger {
    const FILE: &str = "ledger.json";
    const VERSION: u32 = 2;

    fn parse(text: &str, version: u32) -> serde_json::Result<Self> {
        if version > 1 {
            return serde_json::from_str(text);
        }
        let old: OldFile = serde_json::from_str(text)?;
        let (boot_id, last_id, (leases, spares)) = (old.boot_id.clone(), old.last_id(), old.leases());
        Ok(Self { boot_id, last_id, leases, spares, ..Self::default() })
    }
}

impl Format for Waiting {
    const FILE: &str = "queue.json";
    const VERSION: u32 = 1;
}

impl Format for Lasting {
    const FILE: &str = "leases.json";
    const VERSION: u32 = 2;

    fn parse(text: &str, version: u32) -> serde_json::Result<Self> {
        if version > 1 {
            return serde_json::from_str(text);
        }
        serde_json::from_str(text).map(|old: OldFile| Self { last_id: old.last_id(), leases: old.leases().0 })
    }
}

impl Ledger {
    pub fn is_empty(&self) -> bool {
        self.leases.is_empty() && self.spares.is_empty() && self.stopped_units.is_empty() && self.charges.is_empty()
    }

    pub fn lease(&self, id: u64) -> Option<&LeaseRecord> {
        self.leases.iter().find(|lease| lease.id == id)
    }

    /// The devices of the leases, and the spares.
    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.leases.iter().flat_map(|lease| &lease.devices).chain(self.spares.iter().map(|spare| &spare.device))
    }

    pub fn devices_mut(&mut self) -> impl Iterator<Item = &mut Device> {
        let spares = self.spares.iter_mut().map(|spare| &mut spare.device);
        self.leases.iter_mut().flat_map(|lease| &mut lease.devices).chain(spares)
    }

    /// What a user's leases take together.
    pub fn share_of(&self, uid: u32) -> Share {
        self.leases.iter().filter(|lease| lease.account() == Some(uid)).map(LeaseRecord::share).sum()
    }

    pub fn lasting(&self) -> Lasting {
        let leases = self.leases.iter().filter_map(LeaseRecord::after_reboot).collect();
        Lasting { last_id: self.last_id.checked_next_multiple_of(IDS_PER_WRITE).unwrap_or(u64::MAX), leases }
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
        match self.read_file::<Ledger>(&self.runtime_path::<Ledger>()) {
            Err(error) if error.is_damage() => (self.ledger_from(None, boot_id), Some(error)),
            found => (found.and_then(|found| self.ledger_from(found, boot_id)), None),
        }
    }

    /// The requests that wait beside a ledger. If their file is damaged, they join the queue anew.
    pub fn waiting(&self, ledger: &Ledger) -> Result<Vec<Waiter>, StoreError> {
        if ledger.booted_usec.is_none() {
            let old =
                self.text(&self.runtime_path::<Ledger>()).and_then(|it| serde_json::from_str::<OldFile>(&it).ok());
            return Ok(old.filter(|old| old.boot_id == ledger.boot_id).map(OldFile::waiting).unwrap_or_default());
        }
        match self.read_file::<Waiting>(&self.runtime_path::<Waiting>()) {
            Err(error) if error.is_damage() => Ok(Vec::new()),
            found => Ok(found?.filter(|it| it.boot_id == ledger.boot_id).unwrap_or_default().requests),
        }
    }

    /// What `leases.json` holds, if it can be read.
    pub fn lasting(&self) -> Option<Lasting> {
        self.read_file(&self.state_path::<Lasting>()).ok().map(Option::unwrap_or_default)
    }

    fn ledger_from(&self, found: Option<Ledger>, boot_id: impl FnOnce() -> String) -> Result<Ledger, StoreError> {
        let lasting = || self.read_file::<Lasting>(&self.state_path::<Lasting>());
        if found.is_none() && lasting()?.is_none() {
            return Ok(Ledger::default());
        }
        let boot_id = boot_id();
        if let Some(ledger) = found.filter(|ledger| ledger.boot_id == boot_id) {
            return Ok(ledger);
        }
        let Lasting { last_id, leases } = lasting()?.unwrap_or_default();
        Ok(Ledger { boot_id, last_id, leases, ..Ledger::default() })
    }
}

/// The right to write the files of the leases. One process has it at a time: the daemon for as long as it runs, and
/// otherwise a command that works without one.
pub struct LedgerLock {
    store: Store,
    _lock: Lock,
}

impl LedgerLock {
    /// Takes the lock without waiting. `None` means that another process holds it.
    pub fn try_acquire(store: &Store) -> Result<Option<Self>, StoreError> {
        Ok(store.try_lock(LockKind::Ledger)?.map(|lock| Self { store: store.clone(), _lock: lock }))
    }

    pub fn save(&self, ledger: &Ledger) -> Result<(), StoreError> {
        self.store.write_file(&self.store.runtime_path::<Ledger>(), ledger)
    }

    pub fn save_waiting(&self, waiting: &Waiting) -> Result<(), StoreError> {
        self.store.write_file(&self.store.runtime_path::<Waiting>(), waiting)
    }

    pub fn save_lasting(&self, lasting: &Lasting) -> Result<(), StoreError> {
        self.store.write_file(&self.store.state_path::<Lasting>(), lasting)
    }

    /// Empties `leases.json` if it is damaged and this boot has no ledger to rewrite it from.
    pub fn discard_damage(&self, boot_id: &str) -> Result<(), StoreError> {
        match self.store.ledger(|| boot_id.to_owned()) {
            Err(error) if error.is_damage() => self.save_lasting(&Lasting::default()),
            _ => Ok(()),
        }
    }
}
