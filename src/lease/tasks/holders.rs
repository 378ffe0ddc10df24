//! Who holds a lease, and who keeps an ended lease's instance.

use super::units;
use crate::host::accounts::FIRST_PERSON;
use crate::lease::queue::Outcome;
use crate::lease::site::Site;
use crate::model::{Fault, Gpu, GpuInstance, Grant, MONITOR_UNITS, Process, cap_node};

/// The commands that only watch GPUs or keep them ready. The kernel cuts a command's name to 15 bytes.
const MONITORS: [&str; 7] =
    ["nv-hostengine", "dcgm-exporter", "nvidia-persiste", "nv-fabricmanage", "nvidia-smi", "nvtop", "nvitop"];

/// For each lease, the processes that have its variables, its CDI device or one of its nodes, and are no monitors.
pub fn of_leases(site: &Site, leases: Vec<(u64, Grant)>, ignored: &[u32]) -> Result<Vec<(u64, Vec<u32>)>, Fault> {
    let (ids, grants): (Vec<u64>, Vec<Grant>) = leases.into_iter().unzip();
    let mut found = site.host.grantees(&grants, ignored)?;
    found.iter_mut().for_each(|pids| pids.retain(|pid| !has_monitors_name(&site.host.describe(*pid))));
    Ok(ids.into_iter().zip(found).collect())
}

/// Why the driver refuses to destroy an instance. It counts the processes on it and those that have its own nodes open.
pub fn of_spare(site: &Site, gpu: &Gpu, instance: &GpuInstance) -> Outcome {
    let on_it: Vec<u32> = instance.users().map(|process| process.pid).collect();
    let minors = instance.cap_minor.into_iter().chain(instance.compute.iter().filter_map(|compute| compute.cap_minor));
    let openers =
        site.host.grantees(&[Grant::of_nodes(minors.map(cap_node).collect())], &[]).map(|found| found.concat());
    let (Ok(mut holders), true) = (openers, on_it.is_empty()) else {
        return Outcome::Kept { holders: on_it, restart: None };
    };
    let is_monitor = |pid: &u32| is_system_monitor(site, &site.host.describe(*pid));
    if !holders.iter().all(is_monitor) {
        holders.retain(|pid| !is_monitor(pid));
        return Outcome::Kept { holders, restart: None };
    }
    if holders.is_empty() {
        let on_gpu = site.host.open_nodes().into_iter().filter(|open| Some(open.minor) == gpu.minor);
        let is_listed = |pid: &u32| site.host.describe(*pid).unit.is_some_and(|unit| is_monitor_unit(site, &unit));
        holders = on_gpu.map(|open| open.pid).filter(is_listed).collect();
    }
    let running = site.host.running(&site.settings.leases.restart).unwrap_or_default();
    let restart =
        (!holders.is_empty() || !running.is_empty()).then(|| units::restartable(site, running).unwrap_or_default());
    Outcome::Kept { holders, restart }
}

fn has_monitors_name(process: &Process) -> bool {
    process.command.as_deref().is_some_and(|command| MONITORS.contains(&command))
}

/// Whether a process is a monitor that the administrator runs. Any user can take a monitor's name.
fn is_system_monitor(site: &Site, process: &Process) -> bool {
    process.unit.as_deref().is_some_and(|unit| is_monitor_unit(site, unit))
        || (has_monitors_name(process) && process.uid.is_some_and(|uid| uid < FIRST_PERSON))
}

fn is_monitor_unit(site: &Site, unit: &str) -> bool {
    MONITOR_UNITS.contains(&unit) || site.settings.leases.restart.iter().any(|listed| listed == unit)
}
