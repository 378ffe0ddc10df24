//! The state of bound units, and the wait for them to come up.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use super::manager::{Manager, Unit, call};
use crate::host::{ServiceFailure, Starter, cancelled};
use crate::model::{Fault, FaultKind, ServiceState};

/// How long a service must have been active to count as up.
const SETTLING_TIME: Duration = Duration::from_secs(2);
/// How often systemd may restart a starting service. One that needs more is taken to loop.
const MOST_RESTARTS: u32 = 2;
const POLL: Duration = Duration::from_millis(100);
/// The targets that want nearly every enabled service. Asking them spares a call for each service.
const USUAL_TARGETS: [&str; 2] = ["multi-user.target", "default.target"];

fn state(unit: &Unit) -> ServiceState {
    match unit.state.as_str() {
        _ if unit.is_active() => ServiceState::Active,
        _ if unit.awaits_restart() => ServiceState::Restarting,
        "activating" => ServiceState::Starting,
        _ if !unit.loaded => ServiceState::Absent,
        "failed" => ServiceState::Failed,
        _ => ServiceState::Stopped,
    }
}

/// A unit that is asked for by an alias is `Absent`, because its processes would not be known for its own.
pub async fn states(manager: &Manager, units: &[String]) -> Result<BTreeMap<String, ServiceState>, Fault> {
    let mut states: BTreeMap<_, _> = units.iter().map(|unit| (unit.clone(), ServiceState::Absent)).collect();
    for unit in manager.list(units).await? {
        states.entry(unit.name.clone()).and_modify(|known| *known = state(&unit));
    }
    Ok(states)
}

pub async fn starters(manager: &Manager, units: &[String]) -> Result<BTreeMap<String, Starter>, Fault> {
    let mut wanted = Vec::new();
    for target in manager.list(&USUAL_TARGETS.map(String::from)).await? {
        wanted.extend(manager.wants(&target).await?);
    }
    let mut starters = BTreeMap::new();
    for unit in manager.loaded(units).await? {
        let starter = if wanted.contains(&unit.name) { Starter::Boot } else { starter(manager, &unit).await? };
        starters.insert(unit.name, starter);
    }
    Ok(starters)
}

async fn starter(manager: &Manager, unit: &Unit) -> Result<Starter, Fault> {
    let properties = manager.properties(unit).await?;
    let others = properties.units(&["WantedBy", "RequiredBy", "BoundBy", "UpheldBy", "TriggeredBy"]);
    let is_enabled = properties.file_state().starts_with("enabled");
    Ok(match is_enabled || others.iter().any(|other| other.ends_with(".target")) {
        true => Starter::Boot,
        false if others.is_empty() => Starter::Nothing,
        false => Starter::OtherUnit,
    })
}

/// Waits until each unit has been active for [`SETTLING_TIME`]. systemd itself ends a start that outlasts the unit's
/// `TimeoutStartSec=`. The same limit holds here for a unit that waits for its turn, or that is restarted.
pub async fn await_up(manager: &Manager, units: &[String], cancel: &AtomicBool) -> Result<Duration, ServiceFailure> {
    let of_wait = |fault| ServiceFailure { unit: None, fault };
    let (mut waiting, mut last_active) = (units.to_vec(), None);
    let (began, mut last_progress) = (Instant::now(), Instant::now());
    while !waiting.is_empty() {
        let listed = manager.list(&std::mem::take(&mut waiting)).await.map_err(of_wait)?;
        // One that waits for its turn may be ordered after another of these.
        if listed.iter().any(|unit| state(unit) == ServiceState::Starting) {
            last_progress = Instant::now();
        }
        for unit in listed {
            match progress(manager, &unit, began, last_progress).await.map_err(of_wait)? {
                Start::Up(since) => last_active = last_active.max(Some(since)),
                Start::UnderWay => waiting.push(unit.name),
                Start::Failed(cause) => {
                    let message = format!("{0} did not come up: {cause}; see `journalctl -u {0}`", unit.name);
                    return Err(ServiceFailure { unit: Some(unit.name), fault: Fault::new(FaultKind::Unit, message) });
                }
            }
        }
        if !waiting.is_empty() {
            if cancel.load(Ordering::SeqCst) {
                return Err(of_wait(cancelled()));
            }
            tokio::time::sleep(POLL).await;
        }
    }
    Ok(last_active.and_then(|since| since.elapsed().ok()).unwrap_or_default())
}

/// How far a service's start has come.
enum Start {
    /// It has been active since then.
    Up(SystemTime),
    UnderWay,
    Failed(String),
}

async fn progress(manager: &Manager, unit: &Unit, began: Instant, last_progress: Instant) -> Result<Start, Fault> {
    let (state, is_queued) = (state(unit), unit.has_start_job());
    if state == ServiceState::Absent {
        return Ok(Start::Failed("it is absent or masked".to_owned()));
    }
    if state == ServiceState::Active {
        let since = manager.properties(unit).await?.active_since();
        // An error means that the clock was set back.
        if since.elapsed().map_or(true, |time| time >= SETTLING_TIME) {
            return Ok(Start::Up(since));
        }
    }
    let service = manager.service(unit).await?;
    let restarts = call(|| service.n_restarts()).await?;
    let limit = Duration::from_micros(call(|| service.timeout_start_u_sec()).await?);
    let is_late = |since: Instant| since.elapsed() > limit;
    Ok(Start::Failed(match state {
        _ if restarts > MOST_RESTARTS || (state == ServiceState::Restarting && is_late(began)) => {
            "it keeps failing and restarting".to_owned()
        }
        _ if state.runs() => return Ok(Start::UnderWay),
        _ if (is_queued || unit.state == "deactivating") && !is_late(last_progress) => return Ok(Start::UnderWay),
        _ if is_queued => format!("it still waits for another unit after {}", humantime::format_duration(limit)),
        ServiceState::Failed => {
            format!("it failed with {}", call(|| service.result()).await?)
        }
        _ => "it has ended, or a unit or a condition that it needs has failed".to_owned(),
    }))
}
