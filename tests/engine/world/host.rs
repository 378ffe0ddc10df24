//! Units, processes and reboots, as far as the engine can tell. The tests of the systemd host use the real thing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use migd::gpu::sim::SimDriver;
use migd::gpu::sim::machine::{Machine, UserKind};
use migd::host::{FailingUnit, Host, OpenNode, RunningUnit, ServiceFailure, Starter, UnitWait, Verb, Work, WorkKind};
use migd::model::{Bindings, Fault, FaultKind, Grant, Process, ProcessId, ServiceState, Viewer};

use super::disk::MemoryDisk;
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
    /// The PIDs that Ctrl-Z has stopped.
    pub stopped: BTreeSet<u32>,
    pub ignores_term: BTreeSet<u32>,
    pub main_pids: BTreeMap<String, u32>,
    /// The accounts that can be looked up.
    pub user_names: BTreeMap<u32, String>,
    /// The clock of the leases.
    pub elapsed: Duration,
    /// The seconds by which the wall clock has been set.
    pub clock_step: i64,
    /// The bindings that the last reload or boot has put in force.
    pub bindings: Bindings,
    /// What each bound unit was last started with.
    pub serving: BTreeMap<String, Serving>,
    /// The compute slices without which a bound unit fails to come up.
    pub needs: BTreeMap<String, u32>,
    /// The bound units that have no process on their device.
    pub idle: BTreeSet<String>,
    /// The bound units that are slow enough for a cancel to end the wait for them.
    pub slow: BTreeSet<String>,
}

/// The devices that a bound unit found in its environment file.
#[derive(Debug, Clone, PartialEq)]
pub struct Serving {
    pub name: String,
    pub uuids: Vec<String>,
    /// The index of each GPU, with the start of the instance.
    pub places: Vec<(usize, Option<u32>)>,
}

/// Where a UUID is in the simulator, and its compute slices.
pub fn locate(machine: &Machine, uuid: &str) -> Option<(usize, Option<u32>, u32)> {
    machine.gpus.iter().enumerate().find_map(|(index, gpu)| {
        let devices = gpu.instances.iter().flat_map(|it| it.compute.iter().map(move |compute| (it, compute)));
        let mut devices = devices.filter(|(it, compute)| gpu.mig_uuid(it.id, compute.id) == uuid);
        let whole = (gpu.uuid == uuid && !gpu.enabled).then_some((index, None, 8));
        devices.next().map(|(it, compute)| (index, Some(it.start), compute.slices)).or(whole)
    })
}

pub struct FakeHost {
    pub trace: Arc<Trace>,
    pub sim: SimDriver,
    pub disk: Arc<MemoryDisk>,
    pub state: Mutex<HostState>,
}

impl FakeHost {
    pub fn state(&self) -> MutexGuard<'_, HostState> {
        self.state.lock().unwrap()
    }

    pub fn exit(&self, pid: u32) {
        self.state().exited.insert(pid);
        self.sim.steer(|machine| machine.users.retain(|user| user.pid != pid)).unwrap();
    }

    fn attempt(&self, effect: String) -> Result<(), Fault> {
        self.trace.record(effect.clone());
        let fails = self.state().failing.contains(&effect);
        if fails { Err(Fault::new(FaultKind::Unit, format!("cannot {effect}"))) } else { Ok(()) }
    }

    /// Starts a unit as systemd does. A bound one needs its environment file, and has a process on its devices.
    pub fn run(&self, unit: &str) {
        let mut state = self.state();
        let Some(name) = state.bindings.get(unit).cloned().filter(|_| !state.running.contains(unit)) else {
            state.running.insert(unit.to_owned());
            return;
        };
        let file = name.as_ref().and_then(|name| self.disk.text(&format!("/run/migd/instances/{name}.env")));
        let (Some(name), Some(file)) = (name, file) else { return };
        let uuids = file.lines().find_map(|line| line.strip_prefix("CUDA_VISIBLE_DEVICES=")).unwrap();
        let uuids: Vec<String> = uuids.split(',').map(String::from).collect();
        let found =
            self.sim.steer(|machine| uuids.iter().map(|uuid| locate(machine, uuid)).collect::<Option<Vec<_>>>());
        let found = found.unwrap().unwrap_or_default();
        if found.iter().map(|(.., slices)| slices).sum::<u32>() < state.needs.get(unit).copied().unwrap_or(1) {
            state.crashed.insert(unit.to_owned());
            return;
        }
        let places: Vec<_> = found.into_iter().map(|(gpu, start, _)| (gpu, start)).collect();
        if !state.idle.contains(unit) {
            let pid = 1000 + state.processes.len() as u32;
            state.processes.insert(pid, Process { unit: Some(unit.to_owned()), ..Process::new(pid) });
            let (gpu, start) = places[0];
            self.sim.steer(|machine| machine.add_user(gpu, start, pid, UserKind::Compute).map(drop)).unwrap().unwrap();
        }
        state.crashed.remove(unit);
        state.running.insert(unit.to_owned());
        state.serving.insert(unit.to_owned(), Serving { name, uuids, places });
    }

    pub fn stop(&self, name: &str) -> Result<(), Fault> {
        self.attempt(format!("stop {name}"))?;
        let mut state = self.state();
        state.running.remove(name);
        state.serving.remove(name);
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
            Verb::Start | Verb::QueueStart => self.attempt(format!("start {name}")).map(|()| self.run(name)),
            Verb::Restart | Verb::RunHook => self.attempt(format!("restart {name}")),
        };
        units.iter().filter_map(|name| change(name).err()).collect()
    }

    fn reboot(&self) -> Result<(), Fault> {
        self.attempt("reboot".to_owned()).map(|()| self.state().reboot_asked = true)
    }

    fn binds_units(&self) -> bool {
        true
    }

    fn bind(&self, bindings: &Bindings) -> Result<(), Fault> {
        if self.state().bindings != *bindings {
            self.attempt("reload".to_owned())?;
            self.state().bindings.clone_from(bindings);
        }
        Ok(())
    }

    fn service_states(&self, units: &[String]) -> Result<BTreeMap<String, ServiceState>, Fault> {
        let host = self.state();
        let state = |unit| match unit {
            _ if host.running.contains(unit) => ServiceState::Active,
            _ if host.crashed.contains(unit) => ServiceState::Failed,
            _ if host.installed.contains(unit) => ServiceState::Stopped,
            _ => ServiceState::Absent,
        };
        Ok(units.iter().map(|unit: &String| (unit.clone(), state(unit))).collect())
    }

    fn starters(&self, units: &[String]) -> Result<BTreeMap<String, Starter>, Fault> {
        let starter = |unit| if self.state().enabled.contains(unit) { Starter::Boot } else { Starter::Nothing };
        Ok(units.iter().map(|unit: &String| (unit.clone(), starter(unit))).collect())
    }

    fn await_services(&self, units: &[String], cancel: &AtomicBool) -> Result<Duration, ServiceFailure> {
        self.trace.record(format!("await {}", units.join(" ")));
        if cancel.load(Ordering::SeqCst) && units.iter().any(|unit| self.state().slow.contains(unit)) {
            return Err(ServiceFailure { unit: None, fault: Fault::new(FaultKind::Cancelled, "cancelled") });
        }
        let down = units.iter().find(|unit| !self.state().running.contains(*unit));
        let failure = |unit: &String| Fault::new(FaultKind::Unit, format!("{unit} did not come up"));
        down.map_or(Ok(Duration::ZERO), |unit| Err(ServiceFailure { unit: Some(unit.clone()), fault: failure(unit) }))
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
        let step = self.state().clock_step * 1_000_000;
        (1_800_000_000_000_000 + self.uptime_usec()).strict_add_signed(step)
    }

    fn uptime_usec(&self) -> u64 {
        self.state().elapsed.as_micros() as u64
    }

    fn is_stopped(&self, pid: u32) -> bool {
        self.state().stopped.contains(&pid)
    }

    fn command_line(&self, _pid: u32) -> Option<String> {
        None
    }

    fn user_name(&self, uid: u32) -> Option<String> {
        self.state().user_names.get(&uid).cloned().or((uid == 0).then(|| "user0".to_owned()))
    }

    fn main_process(&self, unit: &str) -> Option<Process> {
        self.state().main_pids.get(unit).copied().map(Process::new)
    }

    fn stop_processes(&self, families: &[ProcessId], on_device: &[u32], _: &[u32], is_kill: bool) -> Vec<ProcessId> {
        let mut pids: BTreeSet<u32> = families.iter().map(|it| it.pid).chain(on_device.iter().copied()).collect();
        pids.retain(|pid| self.start_time(*pid).is_some());
        for pid in &pids {
            self.trace.record(format!("signal {} {pid}", if is_kill { "KILL" } else { "TERM" }));
            if is_kill || !self.state().ignores_term.contains(pid) {
                self.exit(*pid);
            }
        }
        pids.into_iter().map(|pid| ProcessId { pid, start_time: 1 }).collect()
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

    fn grantees(&self, grants: &[Grant], ignored: &[u32]) -> Result<Vec<Vec<u32>>, Fault> {
        let state = self.state();
        if state.failing.contains("search") {
            return Err(Fault::new(FaultKind::Busy, "the search hangs"));
        }
        let running = || state.grants.iter().filter(|(pid, _)| !state.exited.contains(pid) && !ignored.contains(pid));
        let has = |given: &Grant, grant: &Grant| {
            let variables = given.variables();
            grant.is_inherited(|name| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.as_str()))
        };
        let holders = |grant| running().filter(|(_, given)| has(given, grant)).map(|(pid, _)| *pid).collect();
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
