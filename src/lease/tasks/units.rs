//! The two things that leases do to units: restarting monitors, and restarting a service that has lost its device.

use crate::host::{RunningUnit, UnitWait, Verb};
use crate::lease::site::Site;
use crate::model::{Fault, FaultKind, ProcessId};

/// The names of running monitors, unless stopping them would stop a service that the settings do not list.
pub fn restartable(site: &Site, running: Vec<RunningUnit>) -> Result<Vec<String>, Fault> {
    let is_other =
        |unit: &&RunningUnit| unit.name.ends_with(".service") && !site.settings.leases.restart.contains(&unit.name);
    if let Some(other) = running.iter().find(is_other) {
        let message = format!("{} would stop with the monitors; add it to leases.extend-restart if it may", other.name);
        return Err(Fault::new(FaultKind::Unit, message));
    }
    Ok(running.into_iter().map(|unit| unit.name).collect())
}

pub fn stop_monitors(site: &Site, units: &[String]) -> Result<(), Fault> {
    let running = restartable(site, site.host.running(units)?)?;
    tracing::info!("restarting {}, because a request needs the place of an instance that it keeps", running.join(", "));
    Fault::combine(&site.host.change_units(Verb::Stop, &running, &wait(site))).map_or(Ok(()), Err)
}

/// Starts units, and does not wait for them. A failure is logged.
pub fn start(site: &Site, units: &[String]) {
    site.host.change_units(Verb::QueueStart, units, &wait(site)).iter().for_each(|fault| tracing::warn!("{fault}"));
}

/// Restarts the service whose main process has lost its device, since that process would go on with a dead one.
pub fn restart_service(site: &Site, process: ProcessId) {
    let is_main = |unit: &String| site.host.main_process(unit).is_some_and(|main| main.pid == process.pid);
    let unit = site.host.describe(process.pid).unit.filter(|unit| unit.ends_with(".service") && is_main(unit));
    let Some(unit) = unit.filter(|_| site.host.start_time(process.pid) == Some(process.start_time)) else { return };
    tracing::warn!("restarting {unit}, because its lease has lost its device");
    let running = site.host.running(&[unit]).inspect_err(|fault| tracing::warn!("{fault}")).unwrap_or_default();
    let units: Vec<String> = running.into_iter().map(|unit| unit.name).collect();
    site.host.change_units(Verb::Stop, &units, &wait(site)).iter().for_each(|fault| tracing::warn!("{fault}"));
    start(site, &units);
}

fn wait(site: &Site) -> UnitWait<'static> {
    UnitWait { timeout: site.settings.timeouts.unit, serial: false, cancel: None }
}
