//! Stops a lease's work with signals.

use std::collections::{BTreeMap, BTreeSet};

use procfs::process::all_processes;
use rustix::process::{Signal, pidfd_send_signal};

use super::processes::{pidfd, start_time};
use crate::model::ProcessId;

/// Sends SIGTERM or SIGKILL to `families` with all their descendants, and to the processes `on_device`. Returns those
/// that got it.
pub fn stop(families: &[ProcessId], on_device: &[u32], ignored: &[u32], is_kill: bool) -> Vec<ProcessId> {
    let mut children: BTreeMap<u32, Vec<ProcessId>> = BTreeMap::new();
    for stat in all_processes().into_iter().flatten().flatten().filter_map(|process| process.stat().ok()) {
        let child = ProcessId { pid: stat.pid.unsigned_abs(), start_time: stat.starttime };
        children.entry(stat.ppid.unsigned_abs()).or_default().push(child);
    }
    let mut open: Vec<ProcessId> =
        families.iter().copied().filter(|it| start_time(it.pid) == Some(it.start_time)).collect();
    let mut found = BTreeSet::new();
    while let Some(process) = open.pop() {
        found.insert(process);
        open.extend(children.remove(&process.pid).unwrap_or_default());
    }
    found.extend(on_device.iter().filter_map(|pid| Some(ProcessId { pid: *pid, start_time: start_time(*pid)? })));
    let is_spared = |pid: u32| pid <= 1 || pid == std::process::id() || ignored.contains(&pid);
    let signals: &[Signal] = if is_kill { &[Signal::KILL] } else { &[Signal::TERM, Signal::CONT] };
    found.into_iter().filter(|process| !is_spared(process.pid) && send(*process, signals).is_some()).collect()
}

fn send(process: ProcessId, signals: &[Signal]) -> Option<()> {
    let pidfd = pidfd(process).ok()??;
    signals.iter().try_for_each(|signal| pidfd_send_signal(&pidfd, *signal)).ok()
}
