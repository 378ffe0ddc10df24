//! Finds the units that should run, and do not.

use std::collections::VecDeque;
use std::time::Duration;

use super::manager::{Manager, Unit, call};
use crate::host::FailingUnit;
use crate::model::Fault;

/// How long a service that systemd has restarted must run before it no longer counts as looping.
const SETTLING_TIME: Duration = Duration::from_secs(10);

/// The matching units that have failed, or that systemd keeps restarting.
pub async fn failing(manager: &Manager, patterns: &[String]) -> Result<Vec<FailingUnit>, Fault> {
    let mut found = Vec::new();
    for unit in manager.loaded(patterns).await? {
        if unit.state == "failed" && unit.job.is_empty() {
            found.push(FailingUnit { name: unit.name, is_looping: false });
        } else if is_looping(manager, &unit).await? {
            found.push(FailingUnit { name: unit.name, is_looping: true });
        }
    }
    Ok(found)
}

async fn is_looping(manager: &Manager, unit: &Unit) -> Result<bool, Fault> {
    if unit.awaits_restart() {
        return Ok(true);
    }
    if !unit.name.ends_with(".service") || unit.state == "inactive" {
        return Ok(false);
    }
    // systemd counts only its own restarts, and a start by hand sets the count back to zero.
    let service = manager.service(unit).await?;
    if call(|| service.n_restarts()).await? == 0 {
        return Ok(false);
    }
    let has_settled = manager.properties(unit).await?.active_since().elapsed().is_ok_and(|time| time >= SETTLING_TIME);
    Ok(unit.state != "active" || !has_settled)
}

/// Those of `units` that are down, or have yet to finish starting.
pub async fn not_started(manager: &Manager, units: &[String]) -> Result<Vec<String>, Fault> {
    Ok(manager.list(units).await?.into_iter().filter(|unit| !unit.is_active()).map(|unit| unit.name).collect())
}

/// The matching units that start at boot and do not run now.
pub async fn enabled_but_down(manager: &Manager, patterns: &[String]) -> Result<Vec<String>, Fault> {
    let mut down = Vec::new();
    for unit in manager.loaded(patterns).await? {
        if !unit.is_up() && manager.properties(&unit).await?.file_state() == "enabled" {
            down.push(unit.name);
        }
    }
    Ok(down)
}

/// Whether a unit is starting or may be about to. Ubuntu's nvidia-persistenced is `static`, and udev starts it.
pub async fn is_coming_up(manager: &Manager, name: &str) -> Result<bool, Fault> {
    let Some(unit) = manager.unit(name).await?.filter(|unit| unit.loaded) else {
        return Ok(false);
    };
    let file_state = manager.properties(&unit).await?.file_state();
    Ok(unit.state == "activating" || (!unit.is_up() && ["enabled", "static"].contains(&file_state.as_str())))
}

/// The matching units that `hold-clients` kept from starting, with the enabled units that never started
/// because they require a held one.
pub async fn held(manager: &Manager, patterns: &[String]) -> Result<Vec<String>, Fault> {
    let mut queue: VecDeque<(Unit, bool)> =
        manager.list(patterns).await?.into_iter().map(|unit| (unit, false)).collect();
    let mut held = Vec::new();
    while let Some((unit, is_dependent)) = queue.pop_front() {
        if !unit.loaded || unit.is_up() || held.contains(&unit.name) {
            continue;
        }
        let properties = manager.properties(&unit).await?;
        let failed_assert = properties.get::<u64>("AssertTimestamp") != 0 && !properties.get::<bool>("AssertResult");
        let is_enabled = properties.file_state() == "enabled";
        let never_ran = properties.get::<u64>("InactiveExitTimestamp") == 0;
        let is_held = if is_dependent { is_enabled && never_ran } else { failed_assert };
        if is_held {
            held.push(unit.name);
            let dependents = properties.units(&["RequiredBy", "BoundBy"]);
            queue.extend(manager.list(&dependents).await?.into_iter().map(|unit| (unit, true)));
        }
    }
    Ok(held)
}
