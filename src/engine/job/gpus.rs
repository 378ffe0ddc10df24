//! A job's hold on the GPUs: its one driver session, its latest read, and what it has changed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use crate::backoff::Backoff;
use crate::engine::context::Context;
use crate::engine::leases;
use crate::engine::live::Reading;
use crate::engine::names;
use crate::engine::processes::describe_users;
use crate::engine::reading::complete;
use crate::gpu::{Driver, DriverError, DriverErrorKind, LazySession, Session};
use crate::lease::queue::Scope;
use crate::model::{Allocations, Fault, FaultKind, Gpu, Observation, PciAddress, Settings, Step};
use crate::store::{Choice, Lock, LockKind};

/// What a job has seen of the driver as a whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum DriverHealth {
    /// It has not answered yet.
    Unread,
    Answering,
    /// A session ended by itself, which a hang, a crash and a reload all do.
    Faltered,
    /// It went away, or came back without its instances.
    Reloaded,
}

/// The GPUs as one job has them: every driver call of the job goes through it.
pub struct Gpus<'e> {
    context: &'e Context,
    driver: Arc<dyn Driver>,
    session: LazySession,
    // After the session, so that it is closed before a reader may open one.
    lock: Option<Lock>,
    lease_lock: Option<Lock>,
    /// Whether the job is stored, so that leases know which GPUs to leave alone.
    is_job_stored: bool,
    /// How long a reader's session, or one of the leases, may last.
    reader_timeout: Duration,
    /// The latest read that succeeded.
    pub observation: Observation,
    /// Why the latest read failed, if it did.
    error: Option<Fault>,
    health: DriverHealth,
    /// The GPUs on which a change was tried.
    pub touched: BTreeSet<PciAddress>,
    /// The places whose instances it has destroyed. An ended lease that had one has no claim on the next instance there.
    destroyed: BTreeSet<(PciAddress, u32)>,
    /// The holders that the driver does not know of. Every read shows them.
    allocations: Allocations,
}

impl<'e> Gpus<'e> {
    pub fn new(context: &'e Context, settings: &Settings) -> Self {
        Self {
            context,
            driver: (context.driver)(settings),
            session: LazySession::default(),
            lock: None,
            lease_lock: None,
            is_job_stored: false,
            reader_timeout: settings.timeouts.driver_call,
            observation: Observation::default(),
            error: None,
            health: DriverHealth::Unread,
            touched: BTreeSet::new(),
            destroyed: BTreeSet::new(),
            allocations: Allocations::new(),
        }
    }

    /// Reads every GPU, and shares the read with this process's readers.
    pub fn observe(&mut self, saved: &Choice) -> Result<(), Fault> {
        let mut reading = self.read_all();
        let is_newly_lost = |now: &Observation| now.lost.len() > self.observation.lost.len();
        if self.health != DriverHealth::Unread && reading.as_ref().is_ok_and(is_newly_lost) {
            // A session keeps handles from its start, and a stale one makes a sound GPU look lost.
            self.session.close();
            reading = self.read_all();
        }
        let mut reading: Reading = reading.map_err(Fault::from);
        if let Ok(observation) = &mut reading {
            complete(self.context, observation, saved);
            // Readers get this read for as long as the job runs, and the job may bring lost leases back meanwhile.
            observation.lost_leases.clear();
        }
        self.context.live.update(|shared| shared.reading = Some(reading.clone()));
        self.error = reading.as_ref().err().cloned();
        let mut now = reading?;
        if self.lease_lock.is_some() && self.destroyed.is_empty() {
            leases::note_losses(self.context, &now);
        }
        now.gpus.iter_mut().for_each(|gpu| gpu.set_allocations(&self.allocations));
        if self.health == DriverHealth::Faltered && self.instances_vanished(&now) {
            self.health = DriverHealth::Reloaded;
        }
        self.health = self.health.max(DriverHealth::Answering);
        self.observation = now;
        Ok(())
    }

    /// Reads one GPU, and leaves the latest read of all as it is.
    pub fn observe_one(&mut self, address: PciAddress) -> Result<Gpu, DriverError> {
        let mut gpu = self.call(|session| session.observe_gpu(address))?;
        describe_users(&*self.context.host, &mut gpu);
        Ok(gpu)
    }

    /// The latest read as a reader would have got it.
    pub fn reading(&self) -> Reading {
        let shared = self.context.live.shared().reading.clone();
        shared.unwrap_or_else(|| Ok(self.observation.clone()))
    }

    /// Whether instances may be gone that no step destroyed, so that the boot job is due again.
    pub fn lost_driver(&self) -> bool {
        self.health == DriverHealth::Reloaded || self.error.is_some()
    }

    /// Whether the latest try at a read found no driver.
    pub fn has_no_driver(&self) -> bool {
        self.error.as_ref().is_some_and(|fault| fault.kind == FaultKind::NoDriver)
    }

    /// Marks the names anew in the latest read, and in the copy that readers get.
    pub fn mark_names(&mut self) {
        let records = names::intact(self.context, &self.observation.gpus);
        names::mark(&mut self.observation, &records);
        if let Ok(mut shared) = self.reading() {
            names::mark(&mut shared, &records);
            self.context.live.shared().reading = Some(Ok(shared));
        }
    }

    pub fn change(&mut self, address: PciAddress, step: &Step, meanwhile: &mut dyn FnMut()) -> Result<(), DriverError> {
        self.touched.insert(address);
        self.call(|session| session.change_while(address, step, meanwhile))?;
        if let Step::DestroyInstance { start, .. } = step {
            self.destroyed.insert((address, *start));
        }
        Ok(())
    }

    /// Has the leases follow this job's changes. Returns a warning for each lease that lacks a device.
    pub fn update_leases(&self, scope: Scope) -> Vec<String> {
        leases::follow_job(self.context, &self.observation, &self.touched, &self.destroyed, scope)
    }

    pub fn reset(&mut self, addresses: &[PciAddress]) -> Result<(), DriverError> {
        self.session.close();
        self.driver.reset(addresses)
    }

    /// Hands over the driver, for sessions of the caller's own in which these GPUs change. Readers stay locked out.
    pub fn lend(&mut self, addresses: &[PciAddress]) -> Arc<dyn Driver> {
        self.session.close();
        self.lock_out_readers();
        self.prepare_mode_changes(addresses);
        self.touched.extend(addresses);
        self.driver.clone()
    }

    pub fn create_device_nodes(&self) -> Result<(), DriverError> {
        self.driver.create_device_nodes(&self.observation)
    }

    /// Replaces the holders that the driver does not know of, in the latest read and in all that follow.
    pub fn set_allocations(&mut self, allocations: Allocations) {
        self.observation.gpus.iter_mut().for_each(|gpu| gpu.set_allocations(&allocations));
        self.allocations = allocations;
    }

    /// Closes the session, and lets readers and leases in. The next call opens a new one.
    pub fn release(&mut self) {
        self.session.close();
        self.lock = None;
        self.lease_lock = None;
    }

    /// Lets leases go on beside the job, whose stored record now keeps them off its GPUs.
    pub fn admit_leases(&mut self) {
        self.is_job_stored = true;
        self.lease_lock = None;
    }

    /// Holds leases off if a second session would block a change of these GPUs' modes.
    pub fn prepare_mode_changes(&mut self, addresses: &[PciAddress]) {
        if addresses.iter().any(|address| self.observation.gpu(*address).is_some_and(Gpu::mode_needs_reset)) {
            self.lock_out_leases();
        }
    }

    /// Lets leases in again once the modes are set.
    pub fn end_mode_changes(&mut self) {
        if self.is_job_stored {
            self.lease_lock = None;
        }
    }

    pub fn lock_out_leases(&mut self) {
        if self.lease_lock.is_none() {
            self.lease_lock = leases::lock(self.context, self.reader_timeout);
        }
    }

    fn read_all(&mut self) -> Result<Observation, DriverError> {
        if !self.is_job_stored {
            self.lock_out_leases();
        }
        let mut observation = leases::read_marked(self.context, || self.call(|session| session.observe()))?;
        for gpu in &mut observation.gpus {
            for instance in gpu.mig.iter_mut().flat_map(|mig| &mut mig.instances) {
                let is_replaced = self.destroyed.contains(&(gpu.address, instance.placement.start));
                instance.lease.take_if(|lease| is_replaced && lease.has_ended());
            }
        }
        Ok(observation)
    }

    fn call<T>(&mut self, call: impl FnOnce(&mut dyn Session) -> Result<T, DriverError>) -> Result<T, DriverError> {
        self.lock_out_readers();
        let answer = self.session.call(&*self.driver, call);
        if self.health != DriverHealth::Unread {
            self.health = answer.as_ref().err().and_then(health_after).map_or(self.health, |now| now.max(self.health));
        }
        answer
    }

    /// Waits for the readers that are under way. One that outstays its deadline is no reason to give up.
    fn lock_out_readers(&mut self) {
        let mut backoff = Backoff::new(self.reader_timeout);
        while self.lock.is_none() && !self.session.is_open() {
            let Ok(lock) = self.context.store.try_lock(LockKind::DriverAlone) else { return };
            self.lock = lock;
            match backoff.next_pause() {
                Some(pause) if self.lock.is_none() => std::thread::sleep(pause),
                _ => return,
            }
        }
    }

    fn instances_vanished(&self, now: &Observation) -> bool {
        let has_instances = |gpu: &Gpu| gpu.instances().next().is_some();
        let untouched = self.observation.gpus.iter().filter(|gpu| !self.touched.contains(&gpu.address));
        untouched
            .filter(|gpu| has_instances(gpu))
            .any(|gpu| now.gpu(gpu.address).is_some_and(|gpu| !has_instances(gpu)))
    }
}

/// What an error that ends its session says of the driver. `None` for one that leaves the session usable.
fn health_after(error: &DriverError) -> Option<DriverHealth> {
    match error.kind {
        DriverErrorKind::SessionLost => Some(DriverHealth::Faltered),
        DriverErrorKind::NotLoaded | DriverErrorKind::VersionMismatch => Some(DriverHealth::Reloaded),
        _ => None,
    }
}
