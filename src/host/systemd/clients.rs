//! Which units a job has to stop. A stop spreads to dependents, and a later start does not undo that.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Mutex;

use super::manager::{Manager, Properties, Unit, call};
use crate::host::RunningUnit;
use crate::model::{Fault, FaultKind, GATE_UNIT, OWN_UNITS, is_glob};

/// The dependencies along which a stop spreads.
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
        let runs = unit.is_up() || (unit.has_start_job() && !is_spared);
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
        let triggers = manager.list(&properties.units(&["TriggeredBy"])).await?;
        let mut serves_one_connection = false;
        for trigger in &triggers {
            serves_one_connection |= manager.accepts_connections(trigger).await?;
        }
        queue.extend(triggers.into_iter().map(|trigger| (trigger, None)));
        if origin.is_some() {
            let dependents = manager.list(&properties.units(&STOP_REACHES)).await?;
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
    match manager.unit(name).await?.filter(Unit::is_up) {
        Some(unit) => Ok(describe(manager, &unit).await?.main_pid),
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
    let upholders = manager.list(&properties.units(&["UpheldBy"])).await?;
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
        let kill_mode = call(|| service.kill_mode()).await?;
        running.stop_ends_all = matches!(kill_mode.as_str(), "control-group" | "mixed");
        let main_pid = call(|| service.main_pid()).await?;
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
