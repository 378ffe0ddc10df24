//! Whether units that should run do so.

use std::time::{Duration, SystemTime};

use super::manager::{Manager, Unit, bus_fault, despite_reexec};
use crate::host::FailingUnit;
use crate::model::Fault;

/// How long a service that systemd has restarted must run before it no longer counts as looping.
const SETTLING_TIME: Duration = Duration::from_secs(10);

/// The matching units that have failed, or that systemd keeps restarting.
pub async fn failing(manager: &Manager, patterns: &[String]) -> Result<Vec<FailingUnit>, Fault> {
    let mut found = Vec::new();
    for unit in manager.list(patterns).await?.into_iter().filter(|unit| unit.loaded) {
        if unit.state == "failed" && unit.job.is_empty() {
            found.push(FailingUnit { name: unit.name, is_looping: false });
        } else if is_looping(manager, &unit).await? {
            found.push(FailingUnit { name: unit.name, is_looping: true });
        }
    }
    Ok(found)
}

async fn is_looping(manager: &Manager, unit: &Unit) -> Result<bool, Fault> {
    if unit.sub_state.starts_with("auto-restart") {
        return Ok(true);
    }
    if !unit.name.ends_with(".service") || unit.state == "inactive" {
        return Ok(false);
    }
    // systemd counts only its own restarts, and a start by hand sets the count back to zero.
    let service = manager.service(unit).await?;
    if despite_reexec(|| service.n_restarts()).await.map_err(bus_fault)? == 0 {
        return Ok(false);
    }
    let started = Duration::from_micros(manager.properties(unit).await?.get("ActiveEnterTimestamp"));
    let has_settled = (SystemTime::UNIX_EPOCH + started).elapsed().is_ok_and(|time| time >= SETTLING_TIME);
    Ok(unit.state != "active" || !has_settled)
}

/// Those of `units` that are down, or have yet to finish starting.
pub async fn not_started(manager: &Manager, units: &[String]) -> Result<Vec<String>, Fault> {
    let has_started = |unit: &Unit| ["active", "reloading"].contains(&unit.state.as_str());
    Ok(manager.list(units).await?.into_iter().filter(|unit| !has_started(unit)).map(|unit| unit.name).collect())
}
