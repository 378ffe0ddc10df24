//! One turn's hold on the ledger and on the driver.

use std::collections::BTreeSet;
use std::time::Duration;

use super::site::Site;
use super::{files, journal, view};
use crate::backoff::Backoff;
use crate::gpu::{DriverError, LazySession, Session};
use crate::model::{Fault, Gpu, PciAddress, Step};
use crate::store::{Choice, LeaseLock, LeaseRecord, Ledger, Retry, Stage};

const RETRIES: Backoff = Backoff::between(Duration::from_secs(1), Duration::from_secs(60));

pub struct Turn<'t> {
    pub site: &'t Site<'t>,
    pub ledger: Ledger,
    /// The saved choice, which says where the pools are.
    pub choice: Result<Choice, Fault>,
    pub has_changed: bool,
    /// The GPUs whose entry in the inventory is from this turn, with no change since.
    pub fresh: BTreeSet<PciAddress>,
    pub has_read_all: bool,
    lock: &'t LeaseLock<'t>,
    /// What the runtime folder holds.
    stored: Ledger,
    session: LazySession,
}

impl<'t> Turn<'t> {
    pub fn begin(site: &'t Site<'t>, lock: &'t LeaseLock<'t>) -> Result<Self, Fault> {
        let boot_id = site.host.boot_id()?;
        let ledger = Ledger { boot_id: boot_id.clone(), ..site.store.ledger(|| boot_id)? };
        if ledger.leases.iter().all(|lease| lease.stage == Stage::Absent)
            && let Some(error) = site.store.ledger_with_damage(String::new).1
        {
            tracing::warn!("{error}; the instances of its leases are now drift");
        }
        let choice = site.store.choice().map(Option::unwrap_or_default).map_err(Fault::from);
        let (fresh, stored) = (BTreeSet::new(), ledger.clone());
        Ok(Self {
            site,
            ledger,
            choice,
            has_changed: false,
            fresh,
            has_read_all: false,
            lock,
            stored,
            session: LazySession::default(),
        })
    }

    pub fn now(&self) -> u64 {
        self.site.host.now_usec()
    }

    // The ledger

    pub fn record(&self, id: u64) -> Option<LeaseRecord> {
        self.ledger.leases.iter().find(|lease| lease.terms.id == id).cloned()
    }

    pub fn edit(&mut self, id: u64, edit: impl FnOnce(&mut LeaseRecord)) {
        if let Some(record) = self.ledger.leases.iter_mut().find(|lease| lease.terms.id == id) {
            edit(record);
        }
    }

    /// Takes a lease off the ledger, with its files and nodes.
    pub fn remove(&mut self, record: &LeaseRecord) {
        files::remove(self.site, record);
        self.ledger.leases.retain(|lease| lease.terms.id != record.terms.id);
    }

    /// Notes why a lease's step failed, and when to try again. `awaited` are the processes in its way.
    pub fn retry_later(&mut self, id: u64, problem: String, awaited: &[u32]) {
        let Some(record) = self.record(id) else { return };
        let tries = record.retry.as_ref().map_or(0, |retry| retry.tries);
        let pause = RETRIES.after(tries);
        let awaited = awaited.iter().filter_map(|pid| self.site.identify(*pid)).collect();
        let retry = Retry { tries: tries.saturating_add(1), at_usec: self.now() + pause.as_micros() as u64, awaited };
        self.note_problem(id, problem, Some(retry));
    }

    pub fn note_problem(&mut self, id: u64, problem: String, retry: Option<Retry>) {
        self.edit(id, |record| {
            if record.problem.as_ref() != Some(&problem) {
                journal::troubled(&view::lease(record), &problem);
            }
            record.problem = Some(problem);
            record.retry = retry;
        });
    }

    /// Whether the time has come to try a lease's step again. One that has not failed is always due.
    pub fn is_due(&self, record: &LeaseRecord) -> bool {
        let has_ended = |retry: &Retry| retry.awaited.iter().any(|process| !self.site.is_running(*process));
        record.retry.as_ref().is_none_or(|retry| retry.at_usec <= self.now() || has_ended(retry))
    }

    /// Stores the ledger. A full disk costs only the next boot its news, so that is logged.
    pub fn save(&mut self) -> Result<(), Fault> {
        if self.ledger != self.stored {
            self.lock.save(&self.ledger)?;
            if self.ledger.lasting() != self.stored.lasting() {
                self.lock.save_lasting(&self.ledger).unwrap_or_else(|error| tracing::warn!("{error}"));
            }
            self.note_stored();
        }
        Ok(())
    }

    /// Makes a change that must be stored, and durably if a lasting lease begins or ends. On an error nothing has changed.
    pub fn commit(&mut self, change: impl FnOnce(&mut Self)) -> Result<(), Fault> {
        let before = self.ledger.clone();
        change(self);
        let mut saved = self.lock.save(&self.ledger);
        if self.ledger.lasting() != before.lasting() {
            saved = saved.and_then(|()| self.lock.save_lasting(&self.ledger));
        }
        if let Err(error) = saved {
            self.ledger = before;
            // Either write may have gone through.
            let _ = (self.lock.save(&self.ledger), self.lock.save_lasting(&self.ledger));
            return Err(error.into());
        }
        self.note_stored();
        Ok(())
    }

    fn note_stored(&mut self) {
        let clients_see = |ledger| view::list(ledger, self.site.host);
        self.has_changed = self.has_changed || clients_see(&self.ledger) != clients_see(&self.stored);
        self.stored.clone_from(&self.ledger);
    }

    // The driver

    pub fn enforce_access(&self) -> Result<(), Fault> {
        files::enforce_access(self.site, self.choice.as_ref().map_err(Fault::clone)?, &self.ledger)
    }

    /// A fresh read of one GPU.
    pub fn read(&mut self, address: PciAddress) -> Result<Gpu, DriverError> {
        let mut gpu = self.call(|session| session.observe_gpu(address))?;
        self.take_in(&mut gpu);
        self.site.inventory.update(&gpu);
        Ok(gpu)
    }

    pub fn read_all(&mut self) -> Result<(), DriverError> {
        self.has_read_all = true;
        let mut observation = self.call(|session| session.observe())?;
        observation.gpus.iter_mut().for_each(|gpu| self.take_in(gpu));
        self.site.inventory.replace(&observation.gpus);
        Ok(())
    }

    pub fn change(&mut self, address: PciAddress, steps: &[Step]) -> Result<(), DriverError> {
        self.fresh.remove(&address);
        steps.iter().try_for_each(|step| self.call(|session| session.change(address, step)))
    }

    /// Notes the leases whose instances something else has destroyed. One that is bound to a process is of no more
    /// use to it, and any other is to come back.
    pub fn note_losses(&mut self, gpu: &Gpu) {
        let own = self.ledger.leases.iter().filter(|lease| lease.terms.address == gpu.address);
        for record in own.cloned().collect::<Vec<_>>() {
            let instance = view::instance_of(&record, gpu);
            let stage = match (record.stage, instance) {
                (Stage::Made, Some(instance)) if !instance.compute.is_empty() => Stage::Made,
                (Stage::Made, _) if record.process.is_some() => Stage::Destroying,
                (Stage::Made, Some(_)) => Stage::Restoring,
                (Stage::Made, None) => Stage::Absent,
                (stage, _) => stage,
            };
            if stage != record.stage {
                files::remove(self.site, &record);
                let report = if stage == Stage::Destroying { journal::ended } else { journal::troubled };
                report(&view::lease(&record), "its instance is gone");
            }
            self.edit(record.terms.id, |lease| {
                if stage != lease.stage {
                    *lease = LeaseRecord::new(record.terms.clone(), record.process, stage);
                }
                lease.terms.gpu = gpu.index;
            });
            if stage == Stage::Destroying && instance.is_none() {
                self.remove(&record);
            }
        }
    }

    fn take_in(&mut self, gpu: &mut Gpu) {
        self.note_losses(gpu);
        view::mark(gpu, &self.ledger);
        self.fresh.insert(gpu.address);
    }

    fn call<T>(&mut self, call: impl FnOnce(&mut dyn Session) -> Result<T, DriverError>) -> Result<T, DriverError> {
        self.session.call(&*self.site.driver, call)
    }
}
