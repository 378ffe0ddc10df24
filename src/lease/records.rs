//! Makes the host follow the queue after each step: the stored files, the device filter, and the files of named leases.

use super::files::NamedFiles;
use super::queue::{Queue, Situation};
use super::site::Site;
use super::view;
use crate::model::{Fault, Lease};
use crate::store::{Lasting, Ledger, LedgerLock, Waiting};

/// The ownership of the ledger, with what was last written.
pub struct Records {
    lock: LedgerLock,
    ledger: Ledger,
    waiting: Waiting,
    /// `None` if `leases.json` is damaged, or a write of it has failed.
    lasting: Option<Lasting>,
    files: NamedFiles,
    /// The failures of the last step, so that each is logged once.
    logged: Vec<Fault>,
}

/// What has failed of one step's writes. Each is tried again after the next step.
pub struct Saved {
    /// Whether clients would see a change.
    pub has_changed: bool,
    ledger: Option<Fault>,
    /// The write for the next boot, if a lease would be lost or brought back without it.
    lasting: Option<Fault>,
    access: Option<Fault>,
    files: Option<Fault>,
}

impl Saved {
    pub fn is_sound(&self) -> bool {
        self.ledger.is_none() && self.lasting.is_none() && self.files.is_none()
    }

    pub fn obstacle_to_change(&self) -> Option<&Fault> {
        self.ledger.as_ref().or(self.access.as_ref())
    }

    pub fn obstacle_to_grant(&self, lease: &Lease) -> Option<&Fault> {
        let of_lasting = self.lasting.as_ref().filter(|_| lease.pid.is_none());
        self.obstacle_to_change().or(of_lasting).or(self.files.as_ref().filter(|_| lease.name.is_some()))
    }

    /// Fails if a change to a lease would be undone by a restart or a reboot.
    pub fn check_stored(&self) -> Result<(), Fault> {
        let undone = "The change is in force, and migd goes on trying to store it; a reboot before that would undo it";
        self.ledger.as_ref().or(self.lasting.as_ref()).map_or(Ok(()), |fault| Err(fault.clone().and(undone)))
    }
}

impl Records {
    /// Takes the ledger's lock and loads the queue. `None` if another process has the lock, or if nothing `is_needed`
    /// on a host that has had no lease in this boot.
    pub fn open(site: &Site, queue: &mut Queue, at: &Situation, is_needed: bool) -> Result<Option<Self>, Fault> {
        let own_boot = || site.host.boot_id().unwrap_or_default();
        if !is_needed && site.store.ledger(own_boot).is_ok_and(|it| it.is_empty() && it.booted_usec.is_none()) {
            return Ok(None);
        }
        let Some(lock) = LedgerLock::try_acquire(&site.store)? else { return Ok(None) };
        let boot_id = site.host.boot_id()?;
        let (ledger, damage) = site.store.ledger_with_damage(|| boot_id.clone());
        damage.iter().for_each(|error| tracing::warn!("{error}; the instances of its leases are now drift"));
        let ledger = Ledger { boot_id: boot_id.clone(), ..ledger? };
        let requests = site.store.waiting(&ledger)?;
        queue.load(ledger.clone(), requests.clone(), at);
        // The first format has its queue in the ledger, and none in the queue's own file.
        let waiting = Waiting { boot_id, requests: if ledger.booted_usec.is_some() { requests } else { Vec::new() } };
        let (lasting, files) = (site.store.lasting(), NamedFiles::default());
        Ok(Some(Self { lock, ledger, waiting, lasting, files, logged: Vec::new() }))
    }

    /// Has a stored file written again if it has been damaged. That would otherwise show only at the next start, when
    /// nothing can mend it.
    pub fn look_for_damage(&mut self, site: &Site) {
        self.lasting = site.store.lasting();
        if site.store.ledger_with_damage(|| self.ledger.boot_id.clone()).0.as_ref().ok() != Some(&self.ledger) {
            self.ledger.boot_id.clear();
        }
    }

    /// Has the files of every named lease written again after the next step.
    pub fn forget_files(&mut self) {
        self.files = NamedFiles::default();
    }

    pub fn save(&mut self, site: &Site, queue: &Queue, at: &Situation) -> Saved {
        let ledger = queue.ledger();
        let is_queue_new = !queue.waiters().eq(&self.waiting.requests);
        let has_changed =
            is_queue_new || (*ledger != self.ledger && view::leases(ledger) != view::leases(&self.ledger));
        // These come first, so that as little time as possible lies between storing a grant and answering it.
        let access = queue.access(at).and_then(|access| site.driver.enforce_access(&access).err());
        let files = self.files.follow(site, ledger).err();
        // A request leaves the queue's file last, since a lease whose request is still there ends after a crash.
        let is_upgrade = self.ledger.booted_usec.is_none();
        let first = if is_upgrade { self.save_waiting(queue, is_queue_new) } else { Ok(()) };
        let stored = first.and_then(|()| self.save_ledger(ledger));
        let lasting = self.save_lasting(ledger).err();
        let stored = stored.and_then(|()| self.save_waiting(queue, is_queue_new && !is_upgrade));
        let saved = Saved { has_changed, ledger: stored.err(), lasting, access, files };
        let faults: Vec<Fault> =
            [&saved.ledger, &saved.lasting, &saved.access, &saved.files].into_iter().flatten().cloned().collect();
        faults.iter().filter(|fault| !self.logged.contains(fault)).for_each(|fault| tracing::warn!("{fault}"));
        self.logged = faults;
        saved
    }

    fn save_ledger(&mut self, ledger: &Ledger) -> Result<(), Fault> {
        if *ledger != self.ledger {
            self.lock.save(ledger)?;
            self.ledger.clone_from(ledger);
        }
        Ok(())
    }

    fn save_waiting(&mut self, queue: &Queue, is_new: bool) -> Result<(), Fault> {
        if is_new {
            let waiting =
                Waiting { boot_id: self.waiting.boot_id.clone(), requests: queue.waiters().cloned().collect() };
            self.lock.save_waiting(&waiting)?;
            self.waiting = waiting;
        }
        Ok(())
    }

    /// A full disk stops no lease that ends with its process. An id may then repeat after a reboot.
    fn save_lasting(&mut self, ledger: &Ledger) -> Result<(), Fault> {
        let lasting = ledger.lasting();
        if self.lasting.as_ref() == Some(&lasting) {
            return Ok(());
        }
        match self.lock.save_lasting(&lasting) {
            Ok(()) => self.lasting = Some(lasting),
            Err(_) if self.lasting.as_ref().is_some_and(|stored| stored.leases == lasting.leases) => {}
            Err(error) => {
                self.lasting = None;
                return Err(error.into());
            }
        }
        Ok(())
    }
}
