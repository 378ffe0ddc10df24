//! Takes the clients down and brings them back.

use std::time::{Duration, Instant};

use super::Job;
use crate::engine::converge::combine;
use crate::host::{Patience, RunningUnit, Verb};
use crate::model::{Fault, FaultKind, Phase};

impl Job<'_> {
    /// Runs the administrator's `before` units, and says whether there were any.
    pub fn run_before_units(&mut self) -> Result<bool, Fault> {
        let units = self.engine.host.present(&self.settings.clients.before)?;
        if units.is_empty() {
            return Ok(false);
        }
        self.enter(Phase::Before);
        let veto = combine(&self.change_units(Verb::Restart, &units, self.settings.timeouts.hook, true));
        self.check_cancel()?;
        veto.map_or(Ok(true), |fault| {
            Err(Fault::new(FaultKind::Vetoed, format!("a `before` unit vetoed the job: {fault}")))
        })
    }

    fn change_units(&self, verb: Verb, units: &[String], timeout: Duration, cancellable: bool) -> Vec<Fault> {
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
    pub(super) fn bring_back(&mut self, refresh: bool, release: bool) {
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
        if release {
            faults.extend(self.engine.release_clients(&self.settings));
        }
        faults.extend(self.change_units(Verb::Start, &self.intent.stopped, self.settings.timeouts.unit, false));
        self.report.outage_seconds = self.outage_began.map_or(0.0, |began| began.elapsed().as_secs_f64());
        if !self.intent.after.is_empty() {
            self.enter(Phase::After);
            faults.extend(self.change_units(Verb::Restart, &self.intent.after, self.settings.timeouts.hook, false));
        }
        self.report.unit_errors = faults.iter().map(Fault::to_string).collect();
    }
}
