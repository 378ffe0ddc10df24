//! One job: its driver session, its intent and its report.

mod clients;
mod finish;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use super::Engine;
use super::events::{Event, id};
use super::live::Claim;
use crate::gpu::{Driver, DriverError, DriverErrorKind, Session};
use crate::model::{
    Fault, FaultKind, Gpu, JobKind, JobReport, JobResult, Observation, PciAddress, Phase, Progress, Settings, Step,
};
use crate::store::{History, Intent, Ledger};

pub struct Job<'e> {
    pub engine: &'e Engine,
    pub settings: Settings,
    /// The latest read.
    pub observation: Observation,
    pub intent: Intent,
    pub report: JobReport,
    /// GPUs on which a change was tried.
    pub touched: BTreeSet<PciAddress>,
    /// GPUs whose pending mode waits for a reboot, and so is not to be cancelled.
    pub left_pending: BTreeSet<PciAddress>,
    /// The changes that the plan holds, for the progress figure.
    pub planned_changes: usize,
    /// The job is the second half of one that rebooted the host.
    pub follows_reboot: bool,
    /// The daemon is stopping before the job could begin, and the next one is to run it.
    pub postponed: bool,
    driver: Arc<dyn Driver>,
    session: Option<Box<dyn Session>>,
    /// Why the latest read failed.
    unreadable: Option<Fault>,
    announced: bool,
    began: Instant,
    phase: (Phase, Instant),
    clock: Option<Instant>,
    outage_began: Option<Instant>,
    // Last, so that the session is closed before anyone else may open one.
    claim: Claim<'e>,
}

impl<'e> Job<'e> {
    /// Takes the lock. Nobody hears of the job until `announce_start`.
    pub fn new(engine: &'e Engine, settings: Settings, kind: JobKind, requested_by: &str) -> Result<Self, Fault> {
        let began = Instant::now();
        let claim = engine.claim(settings.timeouts.driver_call)?;
        let history: History = engine.store.load().unwrap_or_default();
        let ledger: Ledger = engine.store.load().unwrap_or_default();
        let unfinished = ledger.running.iter().chain(&ledger.parked).map(|intent| intent.job);
        let recorded = history.jobs.iter().map(|job| job.id).chain(unfinished);
        let id = recorded.fold(engine.live.shared().last_job, u64::max).saturating_add(1);
        let started_usec = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64);
        let intent = Intent {
            job: id,
            kind,
            layout: String::new(),
            requested_by: requested_by.to_owned(),
            started_usec,
            boot_id: engine.host.boot_id()?,
            old: Default::default(),
            target: Default::default(),
            choice: None,
            manage_clients: true,
            stopped: Vec::new(),
            after: Vec::new(),
            settled: None,
        };
        let report = JobReport {
            id,
            kind,
            layout: String::new(),
            requested_by: requested_by.to_owned(),
            started_usec,
            result: JobResult::Unchanged,
            changed: false,
            error: None,
            rollback_error: None,
            unit_errors: Vec::new(),
            blockers: Vec::new(),
            warnings: Vec::new(),
            gpus: Vec::new(),
            stopped: Vec::new(),
            driver_changes: 0,
            devices: Default::default(),
            seconds: 0.0,
            phase_seconds: Default::default(),
            outage_seconds: 0.0,
            reboot_helps: false,
            changed_usec: None,
        };
        Ok(Self {
            engine,
            driver: (engine.driver)(&settings),
            settings,
            observation: Observation::default(),
            intent,
            report,
            touched: BTreeSet::new(),
            left_pending: BTreeSet::new(),
            planned_changes: 0,
            follows_reboot: false,
            postponed: false,
            session: None,
            unreadable: None,
            announced: false,
            began,
            phase: (Phase::Plan, began),
            clock: None,
            outage_began: None,
            claim,
        })
    }

    pub fn rename(&mut self, layout: &str) {
        self.intent.layout = layout.to_owned();
        self.report.layout = layout.to_owned();
    }

    pub fn announce_start(&mut self, layout: &str) {
        self.rename(layout);
        self.announced = true;
        {
            let mut shared = self.engine.live.shared();
            shared.last_job = shared.last_job.max(self.report.id);
        }
        let JobReport { id, kind, requested_by, .. } = &self.report;
        tracing::info!(
            message_id = id::JOB_STARTED,
            migd_job = id,
            migd_layout = layout,
            "job {id}: {kind} of {layout:?}, requested by {requested_by}"
        );
        self.announce(String::new());
    }

    pub fn enter(&mut self, phase: Phase) {
        let (left, since) = std::mem::replace(&mut self.phase, (phase, Instant::now()));
        *self.report.phase_seconds.entry(left).or_default() += since.elapsed().as_secs_f64();
        if phase != left && phase != Phase::Done {
            self.announce(String::new());
        }
    }

    pub fn announce(&self, activity: String) {
        let share = f64::from(self.report.driver_changes) / (self.planned_changes + 1) as f64;
        let progress = Progress {
            id: self.report.id,
            layout: self.report.layout.clone(),
            phase: self.phase.0,
            fraction: share.min(0.99),
            activity,
        };
        if self.announced {
            self.engine.live.shared().progress = Some(progress.clone());
            (self.engine.observer)(Event::Progress(progress));
        }
    }

    pub fn check_cancel(&self) -> Result<(), Fault> {
        if !self.engine.live.is_cancelled() {
            return Ok(());
        }
        let cause = if self.engine.live.shared().stopping { "migd was stopped" } else { "the job was cancelled" };
        Err(Fault::new(FaultKind::Cancelled, cause))
    }

    /// Gives the changes that follow the whole of `timeouts.job`.
    pub fn start_clock(&mut self) {
        self.clock = Some(Instant::now());
    }

    pub fn check_deadline(&self) -> Result<(), Fault> {
        let limit = self.settings.timeouts.job;
        if self.clock.is_none_or(|clock| clock.elapsed() < limit) {
            return Ok(());
        }
        let limit = humantime::format_duration(limit);
        Err(Fault::new(
            FaultKind::TimedOut,
            format!("the changes took more than {limit}; check `dmesg`, or raise timeouts.job"),
        ))
    }

    fn call<T>(&mut self, call: impl FnOnce(&mut dyn Session) -> Result<T, DriverError>) -> Result<T, DriverError> {
        let mut session = self.session.take().map_or_else(|| self.driver.open(), Ok)?;
        let answer = call(session.as_mut());
        let is_over =
            |error: &DriverError| matches!(error.kind, DriverErrorKind::SessionLost | DriverErrorKind::NotLoaded);
        if !answer.as_ref().is_err_and(is_over) {
            self.session = Some(session);
        }
        answer
    }

    pub fn observe(&mut self) -> Result<(), Fault> {
        let mut reading = self.call(|session| session.observe()).map_err(Fault::from);
        reading.iter_mut().for_each(|observation| self.engine.name_users(observation));
        self.engine.live.shared().reading = Some(reading.clone());
        self.unreadable = reading.as_ref().err().cloned();
        self.observation = reading?;
        Ok(())
    }

    /// Once GPUs have changed, one failed read is not enough to give up on knowing their state.
    pub fn observe_again(&mut self) -> Result<(), Fault> {
        self.observe().or_else(|_| self.observe())
    }

    /// Hides a pending mode that waits for a reboot, so that no plan cancels it.
    pub fn overlook_pending(&self, gpu: &mut Gpu) {
        if let Some(mig) = gpu.mig.as_mut().filter(|_| self.left_pending.contains(&gpu.address)) {
            mig.pending = mig.enabled;
        }
    }

    pub fn change(&mut self, address: PciAddress, step: &Step) -> Result<(), DriverError> {
        self.touched.insert(address);
        self.call(|session| session.change(address, step))?;
        self.report.driver_changes += 1;
        self.report.changed_usec = SystemTime::UNIX_EPOCH.elapsed().ok().map(|since| since.as_micros() as u64);
        Ok(())
    }

    pub fn close_session(&mut self) {
        self.session = None;
    }

    pub fn reset(&mut self, addresses: &[PciAddress]) -> Result<(), DriverError> {
        self.close_session();
        self.driver.reset(addresses)
    }

    pub fn save_intent(&self) -> Result<(), Fault> {
        Ok(self.engine.store.update(|ledger: &mut Ledger| ledger.running = Some(self.intent.clone()))?)
    }
}
