//! Which units a job has to stop. A stop spreads to dependents, and a later start does not undo that.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Mutex;

use super::manager::{Manager, Properties, Unit, bus_fault, despite_reexec};
use super::names::{GATE_UNIT, is_glob};
use crate::host::RunningUnit;
use crate::model::{Fault, FaultKind, OWN_UNITS};

const STOP_REACHES: [&str; 5] = ["RequiredBy", "RequisiteOf", "BoundBy", "ConsistsOf", "PropagatesStopTo"];

pub async fn running(manager: &Manager, patterns: &[String]) -> Result<Vec<RunningUnit>, Fault> {
    let gate_is_closed = manager.gate_is_closed().await?;
    let mut queue: VecDeque<(Unit, Option<String>)> =
        manager.list(patterns).await?.into_iter().map(|unit| (unit, None)).collect();
    let mut seen = BTreeSet::new();
    let mut found = Vec::new();
    let mut stops_with: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    while let Some((unit, stopped_through)) = queue.pop_front() {
        // A stop cancels a queued start. So a unit behind the gate is left alone, unless another's stop reaches it.
        let is_spared = gate_is_closed && stopped_through.is_none();
        let runs = unit.is_up() || (unit.job.ends_with("start") && !is_spared);
        if !runs && (!unit.loaded || is_spared) {
            if !unit.loaded && patterns.iter().any(|pattern| !is_glob(pattern) && *pattern == unit.name) {
                log_skip(&unit.name);
            }
            continue;
        }

        stops_with.entry(unit.name.clone()).or_default().extend(stopped_through.clone());
        // A unit that is down hands on the name of the running one whose stop passes through it.
        let origin = if runs { Some(unit.name.clone()) } else { stopped_through.clone() };
        if !seen.insert((unit.name.clone(), origin.clone())) {
            continue;
        }
        let properties = manager.properties(&unit).await?;
        let triggers = manager.list(&properties.get::<Vec<String>>("TriggeredBy")).await?;
        let mut serves_one_connection = false;
        for trigger in &triggers {
            serves_one_connection |= manager.accepts_connections(trigger).await?;
        }
        queue.extend(triggers.into_iter().map(|trigger| (trigger, None)));
        if origin.is_some() {
            let reached: Vec<String> = STOP_REACHES.iter().flat_map(|key| properties.get::<Vec<String>>(key)).collect();
            let dependents = manager.list(&reached).await?;
            queue.extend(dependents.into_iter().map(|dependent| (dependent, origin.clone())));
        }
        if runs {
            check_stoppable(manager, &unit, &properties, stopped_through.as_deref()).await?;
            found.push((
                RunningUnit { serves_one_connection, ..describe(manager, &unit).await? },
                properties.get("After"),
            ));
        }
    }
    for (unit, _) in &mut found {
        unit.stops_with = stops_with.remove(&unit.name).unwrap_or_default().into_iter().collect();
    }
    Ok(in_start_order(found))
}

/// The PID of a service's main process, if the service runs.
pub async fn main_pid(manager: &Manager, name: &str) -> Result<Option<u32>, Fault> {
    match manager.list(&[name.to_owned()]).await?.iter().find(|unit| unit.is_up()) {
        Some(unit) => Ok(describe(manager, unit).await?.main_pid),
        None => Ok(None),
    }
}

/// Logs that a unit is skipped. It does so once, because every plan meets the same absent defaults.
fn log_skip(unit: &str) {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if LOGGED.lock().is_ok_and(|mut logged| logged.insert(unit.to_owned())) {
        tracing::info!("skipping {unit}: it is absent or masked");
    }
}

async fn check_stoppable(
    manager: &Manager,
    unit: &Unit,
    properties: &Properties,
    stopped_through: Option<&str>,
) -> Result<(), Fault> {
    let upholders = manager.list(&properties.get::<Vec<String>>("UpheldBy")).await?;
    let obstacle = if OWN_UNITS.contains(&unit.name.as_str()) && unit.name != GATE_UNIT {
        "migd cannot work without it".to_owned()
    } else if properties.get("RefuseManualStop") {
        "it has RefuseManualStop=yes".to_owned()
    } else if properties.get("RefuseManualStart") {
        "it has RefuseManualStart=yes, so it would not come back".to_owned()
    } else if properties.get("Transient") {
        "it is transient, so it would not come back".to_owned()
    } else if !unit.loaded {
        "it is masked or its file is gone, so it would not come back".to_owned()
    } else if let Some(upholder) = upholders.iter().find(|upholder| upholder.is_up()) {
        format!("{} upholds it and would start it again", upholder.name)
    } else {
        return Ok(());
    };
    let route = stopped_through.map(|client| format!(", which stops with {client},")).unwrap_or_default();
    let next = "stop it yourself, or change that unit or [clients]";
    let message = format!("{}{route} cannot be stopped: {obstacle}; {next}", unit.name);
    Err(Fault::new(FaultKind::Unit, message))
}

async fn describe(manager: &Manager, unit: &Unit) -> Result<RunningUnit, Fault> {
    let mut running = RunningUnit::new(unit.name.clone());
    if unit.name.ends_with(".service") {
        let service = manager.service(unit).await?;
        let kill_mode = despite_reexec(|| service.kill_mode()).await.map_err(bus_fault)?;
        running.stop_ends_all = matches!(kill_mode.as_str(), "control-group" | "mixed");
        let main_pid = despite_reexec(|| service.main_pid()).await.map_err(bus_fault)?;
        running.main_pid = Some(main_pid).filter(|pid| *pid != 0);
    }
    Ok(running)
}

/// Sorts units by their `After=`. systemd orders only the jobs that it already has, so they are queued in its own
/// order.
fn in_start_order(mut waiting: Vec<(RunningUnit, Vec<String>)>) -> Vec<RunningUnit> {
    let mut ordered = Vec::new();
    while !waiting.is_empty() {
        let is_free = |after: &Vec<String>| waiting.iter().all(|(other, _)| !after.contains(&other.name));
        // From the back, so that units with no order among them stop as they are listed.
        let next = waiting.iter().rposition(|(_, after)| is_free(after)).unwrap_or(0);
        ordered.push(waiting.remove(next).0);
    }
    ordered
}

/// The matching units that start at boot and do not run now.
pub async fn enabled_but_down(manager: &Manager, patterns: &[String]) -> Result<Vec<String>, Fault> {
    let mut down = Vec::new();
    for unit in manager.list(patterns).await?.into_iter().filter(|unit| unit.loaded && !unit.is_up()) {
        if manager.properties(&unit).await?.get::<String>("UnitFileState") == "enabled" {
            down.push(unit.name);
        }
    }
    Ok(down)
}

/// Whether a unit is starting or may be about to. Ubuntu's nvidia-persistenced is `static`, and udev starts it.
pub async fn is_coming_up(manager: &Manager, name: &str) -> Result<bool, Fault> {
    let Some(unit) = manager.list(&[name.to_owned()]).await?.into_iter().find(|unit| unit.loaded) else {
        return Ok(false);
    };
    let file_state = manager.properties(&unit).await?.get::<String>("UnitFileState");
    Ok(unit.state == "activating" || (!unit.is_up() && ["enabled", "static"].contains(&file_state.as_str())))
}

/// The matching units that `hold-clients` kept from starting, with the enabled units that never started because they require a held one.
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
        let is_enabled = properties.get::<String>("UnitFileState") == "enabled";
        let never_ran = properties.get::<u64>("InactiveExitTimestamp") == 0;
        let is_held = if is_dependent { is_enabled && never_ran } else { failed_assert };
        if is_held {
            held.push(unit.name);
            let dependents = ["RequiredBy", "BoundBy"].map(|key| properties.get::<Vec<String>>(key)).concat();
            queue.extend(manager.list(&dependents).await?.into_iter().map(|unit| (unit, true)));
        }
    }
    Ok(held)
}
