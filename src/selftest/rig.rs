//! What the checks work with: one GPU at a time, through a session that is opened again whenever it ends.

use super::slots::spell;
use super::timings::Timings;
use crate::gpu::{Driver, DriverError, DriverErrorKind, Measurements, SAMPLE_WINDOW, Session};
use crate::model::{Fault, FaultKind, Gpu, Mig, Observation, PciAddress, PlacedInstance, Step, Timing, Want, join};
use crate::plan::{differences, plan_gpu};

/// Told what is under way and how much of the whole is done, before every change. An error ends the test.
pub type Watcher<'a> = &'a mut dyn FnMut(&str, f64) -> Result<(), Fault>;

/// One trial, which starts from an empty GPU with MIG on.
pub struct Case {
    /// The profiles and the places.
    pub name: String,
    pub run: Box<dyn FnOnce(&mut Rig) -> Outcome>,
}

impl Case {
    pub fn new(name: impl ToString, run: impl FnOnce(&mut Rig) -> Outcome + 'static) -> Self {
        Self { name: name.to_string(), run: Box::new(run) }
    }

    /// A case on one instance, and named after it.
    pub fn of(instance: PlacedInstance, run: impl FnOnce(&mut Rig, PlacedInstance) -> Outcome + 'static) -> Self {
        Self::new(spell(std::slice::from_ref(&instance)), move |rig| run(rig, instance))
    }
}

/// How a case, or a part of one, ends.
pub type Outcome<T = ()> = Result<T, Stop>;

/// Why a case ends early.
pub enum Stop {
    /// The driver did not do what was expected.
    Failed(String),
    /// The whole test ends, with no verdict on the driver.
    Halted(Fault),
}

impl Stop {
    pub fn failure(outcome: Outcome) -> Result<Option<String>, Fault> {
        match outcome {
            Ok(()) => Ok(None),
            Err(Self::Failed(why)) => Ok(Some(why)),
            Err(Self::Halted(fault)) => Err(fault),
        }
    }
}

impl From<DriverError> for Stop {
    fn from(error: DriverError) -> Self {
        match error.kind {
            DriverErrorKind::NotLoaded | DriverErrorKind::VersionMismatch | DriverErrorKind::NoPermission => {
                Self::Halted(error.into())
            }
            _ => Self::Failed(error.message),
        }
    }
}

pub fn expect(holds: bool, otherwise: impl FnOnce() -> String) -> Outcome {
    if holds { Ok(()) } else { Err(Stop::Failed(otherwise())) }
}

/// The driver as the cases use it, with every call timed.
pub struct Rig<'a> {
    driver: &'a dyn Driver,
    session: Option<Box<dyn Session>>,
    timings: Timings,
    watcher: Watcher<'a>,
    progress: (String, f64),
    address: PciAddress,
    /// The last read, until the next change.
    known: Option<Gpu>,
}

impl<'a> Rig<'a> {
    pub fn new(driver: &'a dyn Driver, watcher: Watcher<'a>) -> Self {
        let address = PciAddress { domain: 0, bus: 0, device: 0, function: 0 };
        Self {
            driver,
            session: None,
            timings: Timings::default(),
            watcher,
            progress: Default::default(),
            address,
            known: None,
        }
    }

    /// Makes this the GPU under test.
    pub fn select(&mut self, address: PciAddress) {
        self.address = address;
        self.known = None;
    }

    pub fn announce(&mut self, activity: String, fraction: f64) {
        self.progress = (activity, fraction);
    }

    pub fn finish(mut self) -> Vec<Timing> {
        self.close();
        self.timings.summarize()
    }

    /// A second client of the GPU.
    pub fn other_session(&mut self) -> Outcome<Box<dyn Session>> {
        let mut session = self.timings.time("open", || self.driver.open())?;
        session.observe_gpu(self.address)?;
        Ok(session)
    }

    pub fn close(&mut self) {
        self.known = None;
        if let Some(session) = self.session.take() {
            self.timings.time("close", || drop(session));
        }
    }

    fn call<T>(
        &mut self,
        work: impl FnOnce(&mut dyn Session, &mut Timings) -> Result<T, DriverError>,
    ) -> Result<T, DriverError> {
        let mut session = self.session.take().map_or_else(|| self.timings.time("open", || self.driver.open()), Ok)?;
        let result = work(&mut *session, &mut self.timings);
        let is_over =
            |error: &DriverError| matches!(error.kind, DriverErrorKind::SessionLost | DriverErrorKind::GpuLost);
        if !result.as_ref().is_err_and(is_over) {
            self.session = Some(session);
        }
        result
    }

    pub fn read_all(&mut self) -> Result<Observation, DriverError> {
        self.call(|session, timings| timings.time("read-all", || session.observe()))
    }

    pub fn read_gpu(&mut self, address: PciAddress) -> Result<Gpu, DriverError> {
        self.call(|session, timings| timings.time("read-gpu", || session.observe_gpu(address)))
    }

    /// The GPU under test, as it is after the last change.
    pub fn gpu(&mut self) -> Outcome<Gpu> {
        let gpu = self.known.take().map_or_else(|| self.read_gpu(self.address), Ok)?;
        Ok(self.known.insert(gpu).clone())
    }

    pub fn mig(&mut self) -> Outcome<Mig> {
        Ok(self.gpu()?.mig.unwrap_or_default())
    }

    /// Whether the GPU under test has performance counters, and its figures.
    pub fn measure(&mut self) -> Outcome<(bool, Measurements)> {
        let gpu = self.address;
        let has_counters = self.call(|session, timings| timings.time("sample", || session.sample(gpu)))?;
        if has_counters {
            std::thread::sleep(SAMPLE_WINDOW);
        }
        Ok((has_counters, self.call(|session, timings| timings.time("measure", || session.measure(gpu)))?))
    }

    /// Makes a change that the driver may refuse, and gives its refusal.
    pub fn attempt(&mut self, step: &Step) -> Outcome<Option<DriverError>> {
        (self.watcher)(&self.progress.0, self.progress.1).map_err(Stop::Halted)?;
        self.known = None;
        let address = self.address;
        match self.call(|session, timings| timings.time_change(step, || session.change(address, step))) {
            Ok(()) => Ok(None),
            Err(error) => match error.kind {
                DriverErrorKind::Other | DriverErrorKind::Unsupported | DriverErrorKind::InUse => Ok(Some(error)),
                _ => Err(error.into()),
            },
        }
    }

    /// Checks that the driver refuses every one of these steps, and that none left a trace.
    pub fn expect_refusals(&mut self, steps: impl IntoIterator<Item = Step>) -> Outcome {
        let before = self.mig()?.placed();
        for step in steps {
            let refusal = self.attempt(&step)?;
            expect(refusal.is_some(), || format!("the planner refuses to {step}, but the driver did it"))?;
        }
        expect(self.mig()?.placed() == before, || "a change that the driver refused was made all the same".to_owned())
    }

    /// Brings the GPU to `want` by the planner's steps, and gives the read that confirms it.
    pub fn reach(&mut self, want: &Want) -> Outcome<Gpu> {
        let plan = plan_gpu(&self.gpu()?, want, &[]).map_err(|fault| Stop::Failed(fault.message))?;
        if !plan.blockers.is_empty() {
            let message = format!("in use by {}; keep work off the GPU, and test again", join(&plan.blockers, "; "));
            return Err(Stop::Halted(Fault::new(FaultKind::InUse, message)));
        }
        for step in &plan.steps {
            match step {
                Step::SetMode { enabled } => self.set_mode(*enabled)?,
                _ => self.attempt(step)?.map_or(Ok(()), Err)?,
            }
        }
        let gpu = self.gpu()?;
        let found = differences(&gpu, want);
        expect(found.is_empty(), || format!("the driver reported success, but {}", found.join("; ")))?;
        Ok(gpu)
    }

    pub fn hold(&mut self, instances: &[PlacedInstance]) -> Outcome<Gpu> {
        self.reach(&Want::Placed(instances.to_vec()))
    }

    /// Empties the GPU and turns MIG on. A second try gets past a passing fault, or a process that has just come.
    pub fn clear(&mut self) -> Outcome<Gpu> {
        match self.hold(&[]) {
            Err(Stop::Failed(_)) => self.hold(&[]),
            outcome => outcome,
        }
    }

    /// Resets the GPU if that is what the mode waits for. A mode that still waits is cancelled, so none is left pending.
    fn set_mode(&mut self, enabled: bool) -> Outcome {
        let mut refusal = self.attempt(&Step::SetMode { enabled })?;
        let waits = |mig: Mig| mig.enabled != enabled && mig.pending == enabled;
        if refusal.is_none() && waits(self.mig()?) {
            self.close();
            refusal = self.timings.time("reset", || self.driver.reset(&[self.address])).err();
        }
        if waits(self.mig()?) {
            self.attempt(&Step::SetMode { enabled: !enabled })?;
            let cause = refusal.map_or("a reset did not help".to_owned(), |error| error.message);
            return Err(Stop::Failed(format!(
                "the MIG mode waits for a reboot, which a self-test never does: {cause}"
            )));
        }
        Ok(refusal.map_or(Ok(()), Err)?)
    }
}
