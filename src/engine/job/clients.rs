//! Takes the clients down and brings them back.

use std::time::{Duration, Instant};

use super::Job;
use crate::engine::converge::combine;
use crate::host::{RunningUnit, UnitWait, Verb};
use crate::model::{Fault, FaultKind, Phase};
use crate::store::Owed;

impl Job<'_> {
    /// Runs the administrator's `before` units, and says whether there were any.
    pub fn run_before_units(&mut self) -> Result<bool, Fault> {
        let units = self.engine.host.present(&self.settings.clients.before)?;
        if units.is_empty() {
            return Ok(false);
        }
        self.enter(Phase::Before);
        let veto = combine(&self.change_units(Verb::RunHook, &units, self.settings.timeouts.hook, true));
        if veto.is_some() {
            self.end_before_units();
        }
        self.check_cancel()?;
        veto.map_or(Ok(true), |fault| {
            Err(Fault::new(FaultKind::Vetoed, format!("a `before` unit vetoed the job: {fault}")))
        })
    }

    /// A drain that went on by itself would end after the resume.
    pub fn end_before_units(&mut self) {
        let units = self.engine.host.present(&self.settings.clients.before).unwrap_or_default();
        let failures = self.change_units(Verb::Stop, &units, self.settings.timeouts.unit, false);
        self.report.warnings.extend(failures.into_iter().map(|fault| fault.message));
    }

    fn change_units(&self, verb: Verb, units: &[String], timeout: Duration, cancellable: bool) -> Vec<Fault> {
        if units.is_empty() {
            return Vec::new();
        }
        let cancel = cancellable.then_some(&self.engine.live.cancel);
        self.engine.host.change_units(verb, units, &UnitWait { timeout, serial: self.settings.clients.serial, cancel })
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
    /// Returns the part that failed.
    pub(super) fn bring_back(&mut self, due: &Owed, release: bool) -> Owed {
        if due.refresh || !due.clients.is_empty() {
            self.enter(Phase::StartClients);
        }
        let mut faults = if due.refresh { self.refresh() } else { Vec::new() };
        let mut owed = Owed { refresh: !faults.is_empty(), ..Owed::default() };
        if release {
            faults.extend(self.engine.release_clients(&self.settings));
        }
        let failures = self.change_units(Verb::Start, &due.clients, self.settings.timeouts.unit, false);
        self.report.outage_seconds = self.outage_began.map_or(0.0, |began| began.elapsed().as_secs_f64());
        if !failures.is_empty() {
            let running = self.engine.host.running(&due.clients).unwrap_or_default();
            let is_down = |name: &&String| running.iter().all(|unit| unit.name != **name);
            owed.clients = due.clients.iter().filter(is_down).cloned().collect();
            faults.extend(failures);
        }
        if !due.after.is_empty() {
            self.enter(Phase::After);
            let failures = self.change_units(Verb::Restart, &due.after, self.settings.timeouts.hook, false);
            if !failures.is_empty() {
                owed.after.clone_from(&due.after);
            }
            faults.extend(failures);
        }
        self.report.unit_errors = faults.iter().map(Fault::to_string).collect();
        owed
    }

    fn refresh(&mut self) -> Vec<Fault> {
        let mut faults = Vec::from_iter(self.driver.create_device_nodes(&self.observation).err().map(Fault::from));
        if !self.intent.manage_clients {
            return faults;
        }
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
        faults
    }
}
