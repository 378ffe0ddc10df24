//! One job's driver session, clients, intent and report.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::converge::combine;
use super::events::{self, Event, id};
use super::live::Claim;
use super::{Engine, Reading};
use crate::gpu::{Driver, DriverError, DriverErrorKind, Session};
use crate::host::{Patience, RunningUnit, Verb};
use crate::model::{
    Fault, FaultKind, HostState, JobKind, JobReport, JobResult, Observation, PciAddress, Phase, Progress, Settings,
    Step,
};
use crate::store::{Alarm, History, Intent, Ledger};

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
        let id = history.jobs.iter().map(|job| job.id).chain(unfinished).max().unwrap_or(0).saturating_add(1);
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

    pub fn announce_start(&mut self, layout: &str) {
        self.intent.layout = layout.to_owned();
        self.report.layout = layout.to_owned();
        self.announced = true;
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

    pub fn change(&mut self, address: PciAddress, step: &Step) -> Result<(), DriverError> {
        self.touched.insert(address);
        self.call(|session| session.change(address, step))?;
        self.report.driver_changes += 1;
        Ok(())
    }

    pub fn reset(&mut self, addresses: &[PciAddress]) -> Result<(), DriverError> {
        self.session = None;
        self.driver.reset(addresses)
    }

    pub fn save_intent(&self) -> Result<(), Fault> {
        Ok(self.engine.store.update(|ledger: &mut Ledger| ledger.running = Some(self.intent.clone()))?)
    }

    pub fn change_units(&self, verb: Verb, units: &[String], timeout: Duration, cancellable: bool) -> Vec<Fault> {
        if units.is_empty() {
            return Vec::new();
        }
        let cancel = cancellable.then_some(&self.engine.live.cancel);
        self.engine.host.change_units(verb, units, &Patience { timeout, serial: self.settings.clients.serial, cancel })
    }

    /// Adds to the units that must come back. Save the intent before stopping them.
    pub fn note_clients(&mut self, units: &[RunningUnit]) {
        for unit in units {
            if !self.intent.stopped.contains(&unit.name) {
                self.intent.stopped.push(unit.name.clone());
            }
        }
    }

    pub fn stop_clients(&mut self, units: &[RunningUnit], cancellable: bool) -> Result<(), Fault> {
        if units.is_empty() {
            return Ok(());
        }
        self.enter(Phase::StopClients);
        self.outage_began.get_or_insert_with(Instant::now);
        let names: Vec<String> = units.iter().map(|unit| unit.name.clone()).collect();
        combine(&self.change_units(Verb::Stop, &names, self.settings.timeouts.unit, cancellable)).map_or(Ok(()), Err)
    }

    /// Makes the instances usable, in this order: device nodes, `refresh` units, clients, `after` units.
    fn bring_back(&mut self, refresh: bool) {
        let mut faults = Vec::new();
        if refresh || !self.intent.stopped.is_empty() {
            self.enter(Phase::StartClients);
        }
        if refresh {
            faults.extend(self.driver.create_device_nodes(&self.observation).err().map(Fault::from));
        }
        if refresh && self.intent.manage_clients {
            let failures = match self.engine.host.present(&self.settings.clients.refresh) {
                Ok(units) => self.change_units(Verb::Restart, &units, self.settings.timeouts.unit, false),
                Err(fault) => vec![fault],
            };
            // nvidia-ctk fails on a GPU with MIG on and nothing in it.
            let migs = || self.observation.gpus.iter().filter_map(|gpu| gpu.mig.as_ref());
            if migs().all(|mig| !mig.enabled) || migs().any(|mig| mig.enabled && mig.devices().is_empty()) {
                self.report.warnings.extend(failures.iter().map(Fault::to_string));
            } else {
                faults.extend(failures);
            }
        }
        faults.extend(self.change_units(Verb::Start, &self.intent.stopped, self.settings.timeouts.unit, false));
        self.report.outage_seconds = self.outage_began.map_or(0.0, |began| began.elapsed().as_secs_f64());
        if self.report.result.is_success() {
            faults.extend(self.engine.release_clients(&self.settings));
        }
        if !self.intent.after.is_empty() {
            self.enter(Phase::After);
            faults.extend(self.change_units(Verb::Restart, &self.intent.after, self.settings.timeouts.hook, false));
        }
        self.report.unit_errors = faults.iter().map(Fault::to_string).collect();
    }

    /// Keeps or clears the lasting state, as the result so far demands.
    fn update_alarm(&self, ledger: &mut Ledger) {
        let raised = |state| self.report.fault().map(|fault| Alarm { state, message: fault.message });
        match self.report.result {
            JobResult::Applied | JobResult::Unchanged => ledger.alarm = None,
            JobResult::Failed if self.intent.kind == JobKind::Boot => ledger.alarm = raised(HostState::Failed),
            JobResult::Failed | JobResult::Degraded => ledger.alarm = raised(HostState::Degraded),
            _ => {}
        }
    }

    /// Ends the job with `self.report.result`. `refresh` is for changes that an earlier process made.
    pub fn finish(mut self, refresh: bool) -> JobReport {
        // Clients open the GPUs as they start, and must not meet a handle of ours.
        self.session = None;
        let engine = self.engine;
        let reading: Reading = self.unreadable.clone().map_or_else(|| Ok(self.observation.clone()), Err);
        let rebooting = self.report.result == JobResult::Rebooting;
        if !rebooting {
            let mut ledger = engine.store.load().unwrap_or_default();
            self.update_alarm(&mut ledger);
            if self.intent.kind != JobKind::Boot {
                (engine.observer)(Event::Settled(Box::new(engine.status_given(&reading, Ok(ledger)))));
            }
            self.bring_back(refresh || !self.touched.is_empty());
        }
        if !self.report.unit_errors.is_empty() && self.report.result != JobResult::Failed {
            self.report.result = JobResult::Degraded;
        }
        self.enter(Phase::Done);
        self.report.stopped = self.intent.stopped.clone();
        self.report.seconds = self.began.elapsed().as_secs_f64();
        for mig in self.observation.gpus.iter().filter_map(|gpu| gpu.mig.as_ref()) {
            mig.devices().into_iter().for_each(|(name, count)| *self.report.devices.entry(name).or_default() += count);
        }

        // The record comes first: a crash before the intent goes repeats a finished job, and loses none.
        let mut history: History = engine.store.load().unwrap_or_default();
        history.add(&self.report);
        let recorded = engine.store.save(&history);
        let closed = engine.store.update(|ledger: &mut Ledger| {
            self.update_alarm(ledger);
            ledger.running.take_if(|_| !rebooting);
        });
        self.report
            .warnings
            .extend([recorded, closed].into_iter().filter_map(Result::err).map(|error| error.to_string()));
        engine.live.shared().reboot_asked = rebooting.then(Instant::now);
        events::log_end(&self.report);

        let status = engine.status_given(&reading, engine.store.load());
        engine.publish(&status);
        drop(self.claim);
        (engine.observer)(Event::Finished(Box::new(self.report.clone()), Box::new(status)));
        self.report
    }
}
