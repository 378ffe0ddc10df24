//! Units, processes and reboots, as far as the engine can tell. The tests of the systemd host use the real thing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use migd::gpu::sim::SimDriver;
use migd::host::{FailingUnit, Host, OpenNode, RunningUnit, UnitWait, Verb, Work, WorkKind};
use migd::model::{Fault, FaultKind, Grant, Process, Viewer};

use super::trace::Trace;

/// The one unit whose stop ends only its main process.
pub const SLURMD: &str = "slurmd.service";

#[derive(Default)]
pub struct HostState {
    pub boots: u32,
    pub installed: BTreeSet<String>,
    /// Started at boot, after the gate.
    pub enabled: BTreeSet<String>,
    pub running: BTreeSet<String>,
    pub held: Vec<String>,
    /// From a unit to the one that it requires.
    pub requires: BTreeMap<String, String>,
    /// These count as failed while they do not run.
    pub crashed: BTreeSet<String>,
    /// Effects that fail, such as `stop slurmd.service`.
    pub failing: BTreeSet<String>,
    pub processes: BTreeMap<u32, Process>,
    pub inhibitors: Vec<String>,
    /// A pod's process if it names a pod, and otherwise a Slurm step.
    pub workload: Option<Process>,
    /// From each PID that comes from a login to that login's uid.
    pub logins: BTreeMap<u32, u32>,
    pub reboot_asked: bool,
    /// `/proc` is mounted with `hidepid`, and every process is root's.
    pub hides_processes: bool,
    /// No process is seen to have a GPU's node open.
    pub hides_open_nodes: bool,
    /// The PIDs that have exited. Any other is running.
    pub exited: BTreeSet<u32>,
    /// What each PID has inherited.
    pub grants: BTreeMap<u32, Grant>,
    /// The clock of the leases.
    pub elapsed: Duration,
}

pub struct FakeHost {
    pub trace: Arc<Trace>,
    pub sim: SimDriver,
    pub state: Mutex<HostState>,
}

impl FakeHost {
    pub fn state(&self) -> MutexGuard<'_, HostState> {
        self.state.lock().unwrap()
    }

    fn attempt(&self, effect: String) -> Result<(), Fault> {
        self.trace.record(effect.clone());
        let fails = self.state().failing.contains(&effect);
        if fails { Err(Fault::new(FaultKind::Unit, format!("cannot {effect}"))) } else { Ok(()) }
    }

    fn stop(&self, name: &str) -> Result<(), Fault> {
        self.attempt(format!("stop {name}"))?;
        let mut state = self.state();
        state.running.remove(name);
        let ends = |pid| state.processes.get(&pid).is_some_and(|process| unit(name).stop_ends(process));
        self.sim.steer(|machine| machine.users.retain(|user| !ends(user.pid))).unwrap();
        let running = state.running.iter().filter(|other| state.requires.get(*other).is_some_and(|it| it == name));
        let dependents: Vec<String> = running.cloned().collect();
        drop(state);
        dependents.iter().try_for_each(|dependent| self.stop(dependent))
    }
}

/// Job steps outlive slurmd.
fn unit(name: &str) -> RunningUnit {
    RunningUnit { stop_ends_all: name != SLURMD, ..RunningUnit::new(name.to_owned()) }
}

fn matching<'a>(names: &'a BTreeSet<String>, patterns: &'a [String]) -> impl Iterator<Item = &'a String> {
    let matches = |pattern: &String, name: &str| match pattern.split_once('*') {
        Some((head, tail)) => name.starts_with(head) && name.ends_with(tail),
        None => pattern == name,
    };
    names.iter().filter(move |name| patterns.iter().any(|pattern| matches(pattern, name)))
}

impl Host for FakeHost {
    fn running(&self, patterns: &[String]) -> Result<Vec<RunningUnit>, Fault> {
        let state = self.state();
        let mut names: Vec<&String> = matching(&state.running, patterns).collect();
        while let Some(next) = state.running.iter().find(|name| {
            !names.contains(name) && state.requires.get(*name).is_some_and(|required| names.contains(&required))
        }) {
            names.push(next);
        }
        let stops_with = |name| Vec::from_iter(state.requires.get(name).filter(|it| names.contains(it)).cloned());
        Ok(names.iter().map(|name| RunningUnit { stops_with: stops_with(*name), ..unit(name) }).collect())
    }

    fn present(&self, patterns: &[String]) -> Result<Vec<String>, Fault> {
        Ok(matching(&self.state().installed, patterns).cloned().collect())
    }

    fn change_units(&self, verb: Verb, units: &[String], _wait: &UnitWait<'_>) -> Vec<Fault> {
        let change = |name: &String| match verb {
            Verb::Stop => self.stop(name),
            Verb::Start => {
                self.attempt(format!("start {name}")).map(|()| _ = self.state().running.insert(name.clone()))
            }
            Verb::Restart | Verb::RunHook => self.attempt(format!("restart {name}")),
        };
        units.iter().filter_map(|name| change(name).err()).collect()
    }

    fn reboot(&self) -> Result<(), Fault> {
        self.attempt("reboot".to_owned()).map(|()| self.state().reboot_asked = true)
    }

    fn held(&self, _patterns: &[String]) -> Result<Vec<String>, Fault> {
        let state = self.state();
        Ok(state.held.iter().filter(|name| !state.running.contains(*name)).cloned().collect())
    }

    fn failing(&self, patterns: &[String]) -> Result<Vec<FailingUnit>, Fault> {
        let state = self.state();
        let failed = matching(&state.crashed, patterns).filter(|name| !state.running.contains(*name));
        Ok(failed.map(|name| FailingUnit { name: name.clone(), is_looping: false }).collect())
    }

    fn inhibitors(&self) -> Result<Vec<String>, Fault> {
        Ok(self.state().inhibitors.clone())
    }

    fn is_shutting_down(&self) -> bool {
        self.state().reboot_asked
    }

    fn boot_id(&self) -> Result<String, Fault> {
        Ok(format!("boot-{}", self.state().boots))
    }

    fn start_time(&self, pid: u32) -> Option<u64> {
        (!self.state().exited.contains(&pid)).then_some(1)
    }

    fn now_usec(&self) -> u64 {
        1_800_000_000_000_000 + self.state().elapsed.as_micros() as u64
    }

    fn describe(&self, pid: u32) -> Process {
        self.state().processes.get(&pid).cloned().unwrap_or(Process::new(pid))
    }

    fn open_nodes(&self) -> Vec<OpenNode> {
        if self.state().hides_open_nodes {
            return Vec::new();
        }
        let holders = self.sim.steer(|machine| {
            let holder = |user: &migd::gpu::sim::machine::User| {
                Some(OpenNode { minor: machine.gpu(user.slot).ok()?.minor, pid: user.pid })
            };
            machine.users.iter().filter_map(holder).collect()
        });
        holders.unwrap()
    }

    fn grantees(&self, grants: &[Grant], caller: Option<u32>) -> Result<Vec<Vec<u32>>, Fault> {
        let state = self.state();
        if state.failing.contains("search") {
            return Err(Fault::new(FaultKind::Busy, "the search hangs"));
        }
        let running = || state.grants.iter().filter(|(pid, _)| !state.exited.contains(pid) && Some(**pid) != caller);
        let holders = |grant| running().filter(|(_, given)| *given == grant).map(|(pid, _)| *pid).collect();
        Ok(grants.iter().map(holders).collect())
    }

    fn work(&self) -> Vec<Work> {
        let state = self.state();
        let scheduled = state.workload.clone().map(|process| {
            let kind = if process.pod.is_some() { WorkKind::Pod } else { WorkKind::SlurmStep };
            Work { process, kind }
        });
        let login = |(pid, uid): (&u32, &u32)| Work { process: Process::new(*pid), kind: WorkKind::Login(*uid) };
        state.logins.iter().map(login).chain(scheduled).collect()
    }

    fn login_of(&self, pid: u32) -> Option<u32> {
        self.state().logins.get(&pid).copied()
    }

    fn enabled_but_down(&self, patterns: &[String]) -> Result<Vec<String>, Fault> {
        let state = self.state();
        Ok(matching(&state.enabled, patterns).filter(|name| !state.running.contains(*name)).cloned().collect())
    }

    fn hidden_from(&self, viewer: &Viewer, pids: BTreeSet<u32>) -> BTreeSet<u32> {
        if self.state().hides_processes && *viewer != Viewer::Root { pids } else { BTreeSet::new() }
    }

    fn holding_module(&self) -> Option<String> {
        let holds = self.sim.steer(|machine| machine.host.nvidia_drm && machine.host.modeset).unwrap();
        holds.then(|| "nvidia_drm".to_owned())
    }

    fn has_nvswitch(&self) -> bool {
        self.sim.steer(|machine| machine.host.nvswitch).unwrap()
    }
}
