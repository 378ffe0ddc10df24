//! Finds Talos's services by name, and follows them through a stop or a start.

use std::time::{Duration, Instant};

use futures_util::future::join_all;

use super::machined::{Machined, Service};
use crate::host::{UnitWait, Verb, cancelled};
use crate::model::{Fault, FaultKind, matches_unit};

/// The pause between looks at a service. machined's own client polls too. This happens only while a job waits for a
/// service.
const RECHECK: Duration = Duration::from_millis(50);

impl Service {
    /// Running, or on its way there by itself.
    pub fn is_up(&self) -> bool {
        matches!(self.state.as_str(), "Starting" | "Waiting" | "Preparing" | "Running")
    }

    fn last_event(&self) -> &str {
        self.events.as_ref().and_then(|log| log.events.last()).map_or("", |event| &event.msg)
    }
}

/// The services that match, in the order of the patterns. Settings give every name a `.service`, which Talos's lack.
pub fn matching(services: Vec<Service>, patterns: &[String]) -> Vec<Service> {
    let matches = |pattern: &String, id: &str| matches_unit(pattern.strip_suffix(".service").unwrap_or(pattern), id);
    let rank = |service: Service| Some((patterns.iter().position(|pattern| matches(pattern, &service.id))?, service));
    let mut found: Vec<(usize, Service)> = services.into_iter().filter_map(rank).collect();
    found.sort_by_key(|(rank, _)| *rank);
    found.into_iter().map(|(_, service)| service).collect()
}

#[derive(Debug, PartialEq, Eq)]
enum Progress {
    Done,
    Pending,
    /// Talos will run it once another service, which is down, is back.
    Queued,
    Failed,
}

fn progress(verb: Verb, service: &Service, all: &[Service]) -> Progress {
    let event = service.last_event();
    let is_awaited = |other: &Service| event.contains(&format!("service \"{}\"", other.id));
    match (verb, service.state.as_str()) {
        (Verb::Stop, "Initialized" | "Finished" | "Failed" | "Skipped") => Progress::Done,
        (Verb::Stop, _) => Progress::Pending,
        (_, "Finished" | "Skipped") | (Verb::Start | Verb::QueueStart, "Running") => Progress::Done,
        (_, "Failed") => Progress::Failed,
        // A program that exits with an error never shows as `Failed`: Talos retries it for ever.
        (_, "Waiting") if event.starts_with("Error running") => Progress::Failed,
        (_, "Waiting") if all.iter().any(|other| !other.is_up() && is_awaited(other)) => Progress::Queued,
        _ => Progress::Pending,
    }
}

pub async fn change(machined: &Machined, verb: Verb, ids: &[String], wait: &UnitWait<'_>) -> Vec<Fault> {
    let mut faults = Vec::new();
    for batch in wait.batches(&verb.in_order(ids)) {
        let outcomes = join_all(batch.iter().map(|id| change_one(machined, verb, id, wait))).await;
        faults.extend(outcomes.into_iter().filter_map(Result::err));
        if verb == Verb::Stop && !faults.is_empty() {
            break;
        }
    }
    faults
}

async fn change_one(machined: &Machined, verb: Verb, id: &str, wait: &UnitWait<'_>) -> Result<(), Fault> {
    let (doing, failed) = match verb {
        Verb::Stop => ("stopping", format!("{id} did not stop")),
        Verb::Start | Verb::QueueStart => ("starting", format!("{id} did not start")),
        Verb::Restart | Verb::RunHook => ("running", format!("{id} did not finish")),
    };
    let failure = |cause| Fault::new(FaultKind::Unit, format!("{failed}: {cause}; see `talosctl logs {id}`"));
    let began = Instant::now();
    tracing::info!("{doing} {id}");
    machined.request(verb, id).await.map_err(|fault| fault.within(&failed))?;
    loop {
        let all = machined.services().await.map_err(|fault| fault.within(&failed))?;
        let service = all.iter().find(|service| service.id == id);
        let service = service.ok_or_else(|| failure("Talos no longer lists it".to_owned()))?;
        match progress(verb, service, &all) {
            Progress::Done => return Ok(()),
            Progress::Failed => return Err(failure(service.last_event().to_owned())),
            // ext-nvidia-cdi-gen waits for a client that the job starts only afterwards.
            // But while the job can be cancelled this is a `before` service, whose verdict counts.
            Progress::Queued if wait.cancel.is_none() => {
                tracing::info!("{id} is queued: {}", service.last_event());
                return Ok(());
            }
            Progress::Queued | Progress::Pending => {}
        }
        if wait.is_cancelled() {
            return Err(cancelled());
        }
        if began.elapsed() >= wait.timeout {
            let limit = humantime::format_duration(wait.timeout);
            return Err(failure(format!("it is still {} after {limit} ({})", service.state, service.last_event())));
        }
        tokio::time::sleep(RECHECK).await;
    }
}

#[cfg(test)]
mod tests {
    use super::super::machined::{Event, Events};
    use super::*;

    fn service(id: &str, state: &str, event: &str) -> Service {
        let events = ["Starting service", event].map(|msg| Event { msg: msg.to_owned() }).into();
        Service { id: id.to_owned(), state: state.to_owned(), events: Some(Events { events }) }
    }

    #[test]
    fn patterns_give_the_order_and_may_carry_a_unit_type() {
        let all = ["cri", "ext-a", "ext-b", "ext-z"].map(|id| service(id, "Running", "")).into();
        let found = matching(all, &["ext-z.service", "absent.service", "ext-*"].map(str::to_owned));
        assert_eq!(found.iter().map(|service| service.id.as_str()).collect::<Vec<_>>(), ["ext-z", "ext-a", "ext-b"]);
    }

    #[test]
    fn the_state_and_the_last_event_give_the_progress() {
        let all = [service("ext-up", "Running", ""), service("ext-down", "Finished", "")];
        for (verb, state, event, expected) in [
            (Verb::Stop, "Stopping", "", Progress::Pending),
            (Verb::Stop, "Failed", "", Progress::Done),
            (Verb::Start, "Running", "", Progress::Done),
            (Verb::Start, "Failed", "", Progress::Failed),
            (Verb::Restart, "Running", "", Progress::Pending),
            (Verb::Restart, "Finished", "", Progress::Done),
            (Verb::Restart, "Waiting", "Error running Containerd(ext-x), going to restart", Progress::Failed),
            (Verb::Restart, "Waiting", r#"Waiting for service "ext-up" to be "up""#, Progress::Pending),
            (Verb::Restart, "Waiting", r#"Waiting for service "ext-down" to be "up""#, Progress::Queued),
        ] {
            assert_eq!(progress(verb, &service("ext-x", state, event), &all), expected, "{verb:?} {state} {event}");
        }
    }
}
