//! Requests that change what migd remembers, and no instance.

use super::Engine;
use super::converge::{Manner, combine};
use super::job::Job;
use super::proposal::withdrawal;
use crate::host::{UnitWait, Verb};
use crate::model::{Device, Fault, FaultKind, HostState, JobKind, JobResult, Observation, OnFailure, Settings};
use crate::store::{Guard, History, Ledger, Marker, Record, StoreError};

impl Engine {
    /// Asks the running job to roll back, or else withdraws the parked one. `None` takes whichever there is.
    pub fn cancel(&self, id: Option<u64>) -> Result<(), Fault> {
        let is_meant = |job: u64| id.is_none_or(|id| id == job);
        {
            let shared = self.live.shared();
            if shared.progress.as_ref().is_some_and(|progress| is_meant(progress.id)) {
                self.live.request_cancel(&shared);
                return Ok(());
            }
        }
        let no_job =
            || Fault::new(FaultKind::NoJob, "there is no such job to cancel; `migctl history` lists those that ended");
        let ledger: Ledger = self.store.load()?;
        if ledger.running.as_ref().is_some_and(|intent| is_meant(intent.job)) {
            let message = "that job is rebooting the host, or belongs to a `migctl --direct`; interrupt it there";
            return Err(Fault::new(FaultKind::Busy, message));
        }
        ledger.parked.filter(|intent| is_meant(intent.job)).ok_or_else(no_job)?;
        self.upkeep_job()?.withdraw_parked()
    }

    /// Releases GPUs from the saved choice; all of them if none is named.
    pub fn forget(&self, devices: &[Device]) -> Result<(), Fault> {
        let mut job = self.upkeep_job()?;
        let mut left = None;
        if !devices.is_empty() {
            job.observe()?;
            let devices = devices.iter().map(|device| identify(device, &job.observation));
            let devices: Vec<Device> = devices.collect::<Result<_, _>>()?;
            left = self.store.choice()?.and_then(|saved| saved.without(&devices, &job.observation));
        }
        // A parked job would save its choice again at the next boot.
        job.withdraw_parked()?;
        self.store.save_choice(left.as_ref())?;
        if left.is_some() {
            return Ok(());
        }
        self.store.update(|ledger: &mut Ledger| ledger.alarm = None)?;
        job.close_session();
        combine(&self.release_clients(&job.settings)).map_or(Ok(()), Err)
    }

    /// Clears `failed` and `degraded`, lets every target reboot again, and discards damaged state files.
    /// Held clients start if the GPUs hold the saved choice.
    pub fn reset_failed(&self) -> Result<(), Fault> {
        let mut job = self.upkeep_job()?;
        self.discard_if_damaged::<Ledger>()?;
        self.discard_if_damaged::<History>()?;
        self.discard_if_damaged::<Guard>()?;
        self.store.update(|guard: &mut Guard| guard.spent.clear())?;
        self.store.update(|ledger: &mut Ledger| ledger.alarm = None)?;
        if self.store.is_marked(Marker::Released) || job.observe().is_err() {
            return Ok(());
        }
        job.close_session();
        if self.status_given(&Ok(job.observation.clone()), self.store.load()).state != HostState::Ready {
            return Ok(());
        }
        combine(&self.release_clients(&job.settings)).map_or(Ok(()), Err)
    }

    /// For the lock and a driver session. It is never announced, so it takes no id and leaves no record.
    fn upkeep_job(&self) -> Result<Job<'_>, Fault> {
        Job::new(self, self.usable_settings(), JobKind::Apply, "")
    }

    fn discard_if_damaged<R: Record>(&self) -> Result<(), StoreError> {
        match self.store.load::<R>() {
            Err(StoreError::Damaged { .. }) => self.store.save(&R::default()),
            _ => Ok(()),
        }
    }

    /// Lets clients start under `hold-clients`, and starts those that were held.
    pub fn release_clients(&self, settings: &Settings) -> Vec<Fault> {
        if self.store.is_marked(Marker::Released) {
            return Vec::new();
        }
        if let Err(error) = self.store.mark(Marker::Released) {
            return vec![error.into()];
        }
        if settings.boot.on_failure != OnFailure::HoldClients {
            return Vec::new();
        }
        let patience = UnitWait { timeout: settings.timeouts.unit, serial: settings.clients.serial, cancel: None };
        match self.host.held(&settings.clients.gated()) {
            Ok(held) if held.is_empty() => Vec::new(),
            Ok(held) => self.host.change_units(Verb::Start, &held, &patience),
            Err(fault) => vec![fault],
        }
    }
}

impl Job<'_> {
    /// Cancels the pending modes too, or the next reboot would bring them about.
    fn withdraw_parked(&mut self) -> Result<(), Fault> {
        let store = &self.engine.store;
        let ledger: Ledger = store.load()?;
        let Some(parked) = &ledger.parked else { return Ok(()) };
        self.observe()?;
        let targets = withdrawal(&ledger, &self.observation);
        combine(self.converge(&targets, Manner::RollBack, false).faults()).map_or(Ok(()), Err)?;
        store.update(|ledger: &mut Ledger| ledger.parked = None)?;
        Ok(store.update(|history: &mut History| {
            for report in history.jobs.iter_mut().filter(|report| report.id == parked.job) {
                report.result = JobResult::RolledBack;
                report.error = Some(Fault::new(FaultKind::Cancelled, "the job was withdrawn before its reboot"));
            }
        })?)
    }
}

/// An index means something only while its GPU is there; an address or a UUID may name one that is gone.
fn identify(device: &Device, observation: &Observation) -> Result<Device, Fault> {
    let Device::Index(index) = device else { return Ok(device.clone()) };
    let present = observation.gpus.iter().find(|gpu| gpu.index == *index).map(|gpu| gpu.address);
    let lost = || observation.lost.iter().find(|lost| lost.index == *index)?.address;
    let unknown = || {
        Fault::new(FaultKind::InvalidArgs, format!("there is no GPU {index}; name a missing GPU by its PCI address"))
    };
    present.or_else(lost).map(Device::Address).ok_or_else(unknown)
}
