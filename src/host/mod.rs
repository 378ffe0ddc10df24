//! The seam between migd and the machine around the GPUs: units, processes and reboots.

pub mod accounts;
pub mod folder_watch;
mod grantees;
pub mod process_watch;
pub(crate) mod processes;
pub mod sandbox;
mod signals;
mod standalone;
pub mod systemd;
#[cfg(feature = "talos")]
pub mod talos;
pub mod uevents;
mod units;
mod visibility;
mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

use crate::model::{Bindings, Fault, FaultKind, Finding, Grant, Process, ProcessId, ServiceState, Settings, Viewer};
pub use processes::OpenNode;
pub use standalone::{Simulated, Standalone};
use units::cancelled;
pub use units::{FailingUnit, RunningUnit, ServiceFailure, Starter, UnitWait, Verb};
pub use work::{Work, WorkKind};

/// The machine around the GPUs. Every method may block, and none for ever. The provided ones read `/proc`.
pub trait Host: Send + Sync {
    /// The running units that match, with everything that stopping them stops or that would start them again,
    /// in the order in which they start.
    fn running(&self, patterns: &[String]) -> Result<Vec<RunningUnit>, Fault>;

    /// The units that match and can be started.
    fn present(&self, patterns: &[String]) -> Result<Vec<String>, Fault>;

    /// Acts on units, given in start order, and returns a fault for each that did not follow.
    fn change_units(&self, verb: Verb, units: &[String], wait: &UnitWait<'_>) -> Vec<Fault>;

    fn reboot(&self) -> Result<(), Fault>;

    /// The matching units that `hold-clients` kept from starting.
    fn held(&self, _patterns: &[String]) -> Result<Vec<String>, Fault> {
        Ok(Vec::new())
    }

    /// The matching units that start at boot and do not run now.
    fn enabled_but_down(&self, _patterns: &[String]) -> Result<Vec<String>, Fault> {
        Ok(Vec::new())
    }

    /// The matching units that have failed, or keep being restarted.
    fn failing(&self, _patterns: &[String]) -> Result<Vec<FailingUnit>, Fault> {
        Ok(Vec::new())
    }

    /// Those of `units` that are down, or have yet to finish starting.
    fn not_started(&self, units: &[String]) -> Result<Vec<String>, Fault> {
        let running = self.running(units)?;
        Ok(units.iter().filter(|name| running.iter().all(|unit| unit.name != **name)).cloned().collect())
    }

    /// Those of `units` that the host has and cannot start, because they are masked or their file is wrong.
    fn unusable(&self, _units: &[String]) -> Result<Vec<String>, Fault> {
        Ok(Vec::new())
    }

    /// Whether units can be bound to instances here.
    fn binds_units(&self) -> bool {
        false
    }

    /// Makes these the bindings in force, unless they are already. They must be those that the store gives.
    fn bind(&self, _bindings: &Bindings) -> Result<(), Fault> {
        Ok(())
    }

    /// How each of these services stands.
    fn service_states(&self, units: &[String]) -> Result<BTreeMap<String, ServiceState>, Fault> {
        Ok(units.iter().map(|unit| (unit.clone(), ServiceState::Absent)).collect())
    }

    /// What starts each of these units.
    fn starters(&self, units: &[String]) -> Result<BTreeMap<String, Starter>, Fault> {
        Ok(units.iter().map(|unit| (unit.clone(), Starter::Nothing)).collect())
    }

    /// Waits until services that have been started are all up, or until the first has failed. Returns for how long the
    /// last of them has been active. With `cancel` set it looks once.
    fn await_services(&self, _units: &[String], _cancel: &AtomicBool) -> Result<Duration, ServiceFailure> {
        Ok(Duration::ZERO)
    }

    /// Whether a unit is starting, or is about to be started.
    fn is_coming_up(&self, _unit: &str) -> bool {
        false
    }

    /// Runs a oneshot of migd's own to its end, even while the boot gate is closed.
    fn run_unit(&self, _verb: Verb, unit: &str, _wait: &UnitWait<'_>) -> Result<(), Fault> {
        Err(Fault::new(FaultKind::InvalidSettings, format!("{unit} needs systemd; run migd on the host itself")))
    }

    /// Whether the boot gate has yet to end, so that no client can start.
    fn gate_is_closed(&self) -> bool {
        false
    }

    /// The main process of a service that runs.
    fn main_process(&self, _unit: &str) -> Option<Process> {
        None
    }

    /// Takes units that migd itself has ended off the list of failed ones.
    fn clear_failed(&self, _units: &[String]) {}

    /// Whoever has asked that the host not shut down, and why.
    fn inhibitors(&self) -> Result<Vec<String>, Fault> {
        Ok(Vec::new())
    }

    fn is_shutting_down(&self) -> bool {
        false
    }

    /// Whether the bus lacks polkit, without which only root may take a lease.
    fn lacks_polkit(&self) -> bool {
        false
    }

    /// Checks of the service manager's set-up, for `migctl doctor`.
    fn findings(&self, _settings: &Settings) -> Vec<Finding> {
        Vec::new()
    }

    fn boot_id(&self) -> Result<String, Fault> {
        procfs::sys::kernel::random::boot_id()
            .map_err(|error| Fault::new(FaultKind::Storage, format!("cannot read the boot id: {error}; mount /proc")))
    }

    /// Where the host's processes are listed.
    fn proc_root(&self) -> &Path {
        Path::new("/proc")
    }

    fn describe(&self, pid: u32) -> Process {
        processes::describe(self.proc_root(), pid)
    }

    /// Whether this system is known to have no such account. It may block on the network.
    fn lacks_user(&self, name: &str) -> bool {
        self.proc_root() == Path::new("/proc") && accounts::find_user(name).is_err()
    }

    /// The name of an account. It may block on the network. Where the processes are another system's, so are their
    /// accounts.
    fn user_name(&self, uid: u32) -> Option<String> {
        (uid == 0 || self.proc_root() == Path::new("/proc")).then(|| accounts::user_name(uid))?
    }

    /// When a process of this PID namespace began, in clock ticks since the boot. `None` once it has exited.
    fn start_time(&self, pid: u32) -> Option<u64> {
        processes::start_time(pid)
    }

    /// Whether a process is stopped, as after Ctrl-Z.
    fn is_stopped(&self, pid: u32) -> bool {
        processes::is_stopped(pid)
    }

    /// The start of a process's command line.
    fn command_line(&self, pid: u32) -> Option<String> {
        processes::command_line(pid)
    }

    /// Sends SIGTERM or SIGKILL to `families` with their descendants, and to the processes `on_device`. Returns those
    /// that got it.
    fn stop_processes(
        &self,
        families: &[ProcessId],
        on_device: &[u32],
        ignored: &[u32],
        is_kill: bool,
    ) -> Vec<ProcessId> {
        signals::stop(families, on_device, ignored, is_kill)
    }

    /// The microseconds since the boot, which no change to the wall clock moves.
    fn uptime_usec(&self) -> u64 {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        Duration::try_from(time).map_or(0, |since| since.as_micros() as u64)
    }

    /// The clock that leases expire by, in microseconds since the epoch.
    fn now_usec(&self) -> u64 {
        SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64)
    }

    /// The processes that have a GPU's node open, apart from this process and its children.
    fn open_nodes(&self) -> Vec<OpenNode> {
        processes::open_nodes(self.proc_root())
    }

    /// For each grant, the processes that inherited its variables or whose container has its CDI device. A process
    /// stands for its descendants. Neither the `ignored` PIDs nor migctl count.
    fn grantees(&self, grants: &[Grant], ignored: &[u32]) -> Result<Vec<Vec<u32>>, Fault> {
        grantees::find(self.proc_root(), grants, ignored)
    }

    /// The processes that a reboot would end for good: Slurm steps, pods, containers, and those of logins.
    fn work(&self) -> Vec<Work> {
        work::all(self.proc_root())
    }

    /// The uid of the user from whose login a process comes, if it comes from one.
    fn login_of(&self, pid: u32) -> Option<u32> {
        work::login_of(self.proc_root(), pid)
    }

    /// Those of `pids` that `/proc` would hide from `viewer`.
    fn hidden_from(&self, viewer: &Viewer, pids: BTreeSet<u32>) -> BTreeSet<u32> {
        visibility::hidden_from(self.proc_root(), viewer, pids)
    }

    /// The kernel module that is seen to hold every GPU, if one does. `nvidia_drm` takes them only with `modeset=1`.
    fn holding_module(&self) -> Option<String> {
        let modeset = std::fs::read_to_string("/sys/module/nvidia_drm/parameters/modeset").ok()?;
        (modeset.trim() == "Y").then(|| "nvidia_drm".to_owned())
    }

    /// Whether an NVSwitch links the GPUs.
    fn has_nvswitch(&self) -> bool {
        std::fs::read_dir("/proc/driver/nvidia-nvswitch/devices").is_ok_and(|mut devices| devices.next().is_some())
    }
}
