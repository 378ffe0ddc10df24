//! Keeps the host's state true to its clients after a job: one that dies is a problem, and one that has come up is none.

use super::context::Context;
use super::lock::JobLock;
use crate::host::FailingUnit;
use crate::model::Fault;
use crate::store::{Failure, FailureCause, State};

/// Notes clients that a job is about to restart, so that their failure from now on makes the host `degraded`.
/// One that is failing already is left out, because the job is not the cause.
pub fn watch_unless_failing(context: &Context, units: &[String]) {
    let watched = context.store.watched_clients();
    let mut new: Vec<String> = units.iter().filter(|unit| !watched.contains(unit)).cloned().collect();
    let failing = failing_among(context, &new);
    new.retain(|unit| failing.iter().all(|failing| failing.name != *unit));
    watch(context, &new);
}

/// Notes clients that a job starts.
pub fn watch(context: &Context, units: &[String]) {
    context.store.watch_clients(units).unwrap_or_else(|error| tracing::warn!("{error}"));
}

/// The clients that a job has restarted in this boot, and that have since failed or begun to loop.
pub fn failing_since_restart(context: &Context) -> Vec<FailingUnit> {
    let mut failing = failing_among(context, &context.store.watched_clients());
    // One that has since been bound is a service, whose failure is not the host's.
    failing.retain(|unit| context.store.names().iter().all(|record| !record.units.contains(&unit.name)));
    failing
}

/// The failing units that match. If the service manager cannot be asked there are none, and `doctor` reports that.
pub fn failing_among(context: &Context, patterns: &[String]) -> Vec<FailingUnit> {
    if patterns.is_empty() { Vec::new() } else { context.host.failing(patterns).unwrap_or_default() }
}

/// Clears a failure that is only about clients which had not started, once all of them have.
pub fn clear_mended_failure(context: &Context) -> Result<(), Fault> {
    let is_mended = |failure: &Failure| {
        let units = &failure.units;
        (failure.cause == FailureCause::Units && !units.refresh && units.after.is_empty() && !units.clients.is_empty())
            && context.host.not_started(&units.clients).is_ok_and(|down| down.is_empty())
    };
    let Some(mended) = context.store.load::<State>().value.failure.filter(is_mended) else { return Ok(()) };
    Ok(JobLock::take(context)?.guard.clear_failure(&mended)?)
}
