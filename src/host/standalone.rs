//! Hosts with no service manager.

use std::collections::BTreeSet;

use super::{Host, OpenNode, RunningUnit, UnitWait, Verb, Work};
use crate::model::{Fault, FaultKind, Grant, Process, ProcessId, Viewer};

/// A container or an image build: real processes, but no unit and no way to reboot.
pub struct Standalone;

impl Host for Standalone {
    fn running(&self, _patterns: &[String]) -> Result<Vec<RunningUnit>, Fault> {
        Ok(Vec::new())
    }

    fn present(&self, _patterns: &[String]) -> Result<Vec<String>, Fault> {
        Ok(Vec::new())
    }

    fn change_units(&self, _verb: Verb, units: &[String], _wait: &UnitWait<'_>) -> Vec<Fault> {
        let unmanaged = |unit| format!("migd cannot start {unit} without a service manager; start it by hand");
        units.iter().map(|unit| Fault::new(FaultKind::Unit, unmanaged(unit))).collect()
    }

    fn reboot(&self) -> Result<(), Fault> {
        Err(Fault::new(FaultKind::RebootRequired, "there is no service manager here to ask for a reboot"))
    }
}

/// The host around `--simulate`, which does not even read the real one.
pub struct Simulated;

impl Host for Simulated {
    fn running(&self, patterns: &[String]) -> Result<Vec<RunningUnit>, Fault> {
        Standalone.running(patterns)
    }

    fn present(&self, patterns: &[String]) -> Result<Vec<String>, Fault> {
        Standalone.present(patterns)
    }

    fn change_units(&self, verb: Verb, units: &[String], wait: &UnitWait<'_>) -> Vec<Fault> {
        Standalone.change_units(verb, units, wait)
    }

    fn reboot(&self) -> Result<(), Fault> {
        Standalone.reboot()
    }

    fn boot_id(&self) -> Result<String, Fault> {
        Ok("simulated".to_owned())
    }

    fn describe(&self, pid: u32) -> Process {
        Process::new(pid)
    }

    fn open_nodes(&self) -> Vec<OpenNode> {
        Vec::new()
    }

    fn grantees(&self, grants: &[Grant], _ignored: &[u32]) -> Result<Vec<Vec<u32>>, Fault> {
        Ok(vec![Vec::new(); grants.len()])
    }

    /// The processes on a simulated GPU are not real ones, so only a lease's own are stopped.
    fn stop_processes(&self, families: &[ProcessId], _: &[u32], ignored: &[u32], is_kill: bool) -> Vec<ProcessId> {
        Standalone.stop_processes(families, &[], ignored, is_kill)
    }

    fn work(&self) -> Vec<Work> {
        Vec::new()
    }

    fn hidden_from(&self, _viewer: &Viewer, _pids: BTreeSet<u32>) -> BTreeSet<u32> {
        BTreeSet::new()
    }

    fn holding_module(&self) -> Option<String> {
        None
    }

    fn has_nvswitch(&self) -> bool {
        false
    }
}
