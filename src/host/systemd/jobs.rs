//! Queues unit jobs and waits for them.

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::Instant;
use zbus::OwnedObjectPath;

use super::manager::{Manager, Unit, bus_fault, call, despite_reexec};
use crate::host::{UnitWait, Verb, cancelled};
use crate::model::{Fault, FaultKind, GATE_UNIT};

/// How often a wait looks for a cancel, and for a job whose signal was lost in a reload of systemd.
const RECHECK: Duration = Duration::from_millis(250);

pub async fn run(manager: &Manager, verb: Verb, units: &[String], wait: &UnitWait<'_>) -> Result<Vec<Fault>, Fault> {
    let mut units = verb.in_order(units);
    // A live trigger undoes a stop, and a socket refuses to start once its service runs.
    units.sort_by_key(|unit| ![".socket", ".timer", ".path"].iter().any(|kind| unit.ends_with(kind)));

    let waits = match verb {
        Verb::Stop | Verb::RunHook => true,
        Verb::QueueStart => false,
        Verb::Start | Verb::Restart => !manager.gate_is_closed().await?,
    };
    let mut faults = Vec::new();
    for batch in wait.batches(&units) {
        faults.extend(run_batch(manager, verb, batch, waits.then_some(wait)).await?);
        if verb == Verb::Stop && !faults.is_empty() {
            break;
        }
    }
    // A host that shuts down refuses every start, and its next boot makes up for it.
    if matches!(verb, Verb::Start | Verb::QueueStart | Verb::Restart)
        && !faults.is_empty()
        && manager.is_stopping().await?
    {
        faults.retain(|fault| fault.kind == FaultKind::Cancelled);
    }
    Ok(faults)
}

pub async fn run_batch(
    manager: &Manager,
    verb: Verb,
    units: &[String],
    wait: Option<&UnitWait<'_>>,
) -> Result<Vec<Fault>, Fault> {
    let mut removals = manager.proxy.receive_job_removed().await.map_err(bus_fault)?;
    let results = std::sync::Mutex::new(HashMap::new());
    let result_of = |job: &OwnedObjectPath| results.lock().ok()?.get(job).cloned();
    let arrived = tokio::sync::Notify::new();
    // An unread signal stream stalls the whole connection, so it is drained beside every call.
    let drain = async {
        while let Some(signal) = removals.next().await {
            if let (Ok(args), Ok(mut results)) = (signal.args(), results.lock()) {
                results.insert(args.job, args.result);
                arrived.notify_one();
            }
        }
    };
    let work = async {
        let mut faults = Vec::new();
        let mut jobs = Vec::new();
        for unit in units {
            match despite_reexec(|| queue(manager, verb, unit)).await {
                Ok(job) => jobs.push((unit, job)),
                Err(error) => faults.push(failure(verb, unit, &error.to_string())),
            }
        }
        let Some(wait) = wait else { return Ok(faults) };
        let deadline = Instant::now() + wait.timeout;
        while jobs.iter().any(|(_, job)| result_of(job).is_none()) && Instant::now() < deadline {
            if wait.is_cancelled() {
                return Ok(vec![cancelled()]);
            }
            let quiet = tokio::time::timeout(RECHECK, arrived.notified()).await.is_err();
            if quiet && no_job_can_advance(manager, verb, units).await? {
                break;
            }
        }
        let mut unfinished = if verb == Verb::RunHook { still_running(manager, units).await? } else { Vec::new() };
        while !unfinished.is_empty() && Instant::now() < deadline {
            if wait.is_cancelled() {
                return Ok(vec![cancelled()]);
            }
            tokio::time::sleep(RECHECK).await;
            unfinished = still_running(manager, units).await?;
        }
        let limit = humantime::format_duration(wait.timeout);
        let unfinished = unfinished.into_iter().map(|unit| {
            Fault::new(FaultKind::Unit, format!("{unit} has not ended after {limit}; see `journalctl -u {unit}`"))
        });
        faults.extend(unfinished);
        // `done` also covers an unmet condition or a revived unit, so the unit's state is checked too.
        for state in manager.list(units).await? {
            let Some((unit, job)) = jobs.iter().find(|(unit, _)| **unit == state.name) else { continue };
            let cause = match result_of(job) {
                None if !state.job.is_empty() && Instant::now() < deadline => {
                    format!("it is ordered after {GATE_UNIT}, which waits for this job")
                }
                None if !state.job.is_empty() => format!("it is still {} after {limit}", state.state),
                _ if verb == Verb::Stop && state.is_up() => "something started it again".to_owned(),
                _ if verb == Verb::Stop => continue,
                // Older releases of systemd call an unmet ExecCondition= "skipped".
                Some(result) if result != "done" && result != "skipped" => format!("its job ended as {result:?}"),
                _ if state.state == "failed" => "it failed".to_owned(),
                _ => continue,
            };
            faults.push(failure(verb, unit, &cause));
        }
        Ok(faults)
    };
    match futures_util::future::select(pin!(work), pin!(drain)).await {
        futures_util::future::Either::Left((faults, _)) => faults,
        futures_util::future::Either::Right(_) => Err(bus_fault(zbus::Error::Failure("the bus went away".to_owned()))),
    }
}

/// The services whose start job is done although their command still runs. systemd calls a unit with no `Type=` started
/// as soon as it has forked, so only the command's end tells whether it has done its work.
async fn still_running(manager: &Manager, units: &[String]) -> Result<Vec<String>, Fault> {
    let mut found = Vec::new();
    for unit in manager.list(units).await? {
        let has_ended = unit.is_down() || unit.sub_state == "exited";
        if !has_ended && unit.name.ends_with(".service") {
            let service = manager.service(&unit).await?;
            let kind = call(|| service.type_property()).await?;
            found.extend(["simple", "exec", "idle"].contains(&kind.as_str()).then_some(unit.name));
        }
    }
    Ok(found)
}

/// Whether every job has ended, or has not begun and may be held by the gate.
async fn no_job_can_advance(manager: &Manager, verb: Verb, units: &[String]) -> Result<bool, Fault> {
    let mut queued = manager.list(units).await?;
    queued.retain(|unit| !unit.job.is_empty());
    let none_began = queued.iter().all(Unit::is_down);
    Ok(queued.is_empty() || (verb == Verb::RunHook && none_began && manager.gate_is_closed().await?))
}

async fn queue(manager: &Manager, verb: Verb, unit: &str) -> zbus::Result<OwnedObjectPath> {
    let proxy = &manager.proxy;
    if verb == Verb::Stop {
        return proxy.stop_unit(unit.to_owned(), "replace".to_owned()).await;
    }
    // Clears the start rate limit, which a few applies in a row would reach. A unit not in memory has none.
    let _ = proxy.reset_failed_unit(unit.to_owned()).await;
    // A target would also pull in units that were not running.
    let mode = if matches!(verb, Verb::Start | Verb::QueueStart) && unit.ends_with(".target") {
        "ignore-dependencies"
    } else {
        "replace"
    };
    match verb {
        Verb::Restart | Verb::RunHook => proxy.restart_unit(unit.to_owned(), mode.to_owned()).await,
        _ => proxy.start_unit(unit.to_owned(), mode.to_owned()).await,
    }
}

fn failure(verb: Verb, unit: &str, cause: &str) -> Fault {
    let action = if verb == Verb::Stop { "stop" } else { "start" };
    Fault::new(FaultKind::Unit, format!("{unit} did not {action}: {cause}; see `journalctl -u {unit}`"))
}
