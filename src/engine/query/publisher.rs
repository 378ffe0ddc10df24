//! Tells the journal, and the files of `[publish]`, how the host stands.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::names::{refresh_services, units_of};
use super::status::{redact_status, status};
use crate::engine::context::Context;
use crate::engine::events;
use crate::engine::live::busy;
use crate::engine::lock::{LockOwner, lock_owner};
use crate::model::{PublishSettings, Status, Viewer};
use crate::publish::{self, Jobs};
use crate::store::{History, JobState, State};

/// Publishes unless a job runs, or has run since the status was made. What a job publishes at its end is newer.
pub fn publish_if_idle(context: &Context, status: &Status) {
    let _no_job = match lock_owner(context) {
        LockOwner::Nobody(Some(lock)) => lock,
        // This is how a job of `migctl --direct` comes to show.
        LockOwner::Other(_) => {
            refresh_metrics(context);
            return;
        }
        _ => return,
    };
    let last_job = context.store.load::<History>().value.reports().rfind(|job| job.kind.is_layout_job());
    if status.last_job.as_ref().map(|job| job.id) == last_job.map(|job| job.id) {
        publish(context, status);
    }
}

/// Logs a new state, and writes the files of `[publish]`.
pub fn publish(context: &Context, status: &Status) {
    if context.live.shared().logged_state.replace(status.state) != Some(status.state) {
        events::log_state(status);
    }
    let PublishSettings { metrics_file, features_file, status_file } = context.usable_settings().publish;
    let is_set = |path: &_| [&metrics_file, &features_file, &status_file].iter().any(|it| it.as_ref() == Some(path));
    locked(&context.unpublished).retain(|path, _| is_set(path));
    if let Some(path) = &metrics_file {
        let mut shown = locked(&context.in_metrics);
        let history = context.store.load::<History>().value;
        write_metrics(context, path, status, &history);
        *shown = Some((status.clone(), last_ended(&history)));
    }
    if let Some(path) = &features_file {
        write(context, path, &publish::node_features(status));
    }
    if let Some(path) = &status_file {
        let mut status = status.clone();
        redact_status(context, &mut status, &Viewer::Anyone);
        write(context, path, &(serde_json::to_string_pretty(&status).unwrap_or_default() + "\n"));
    }
}

/// Writes the metrics file with the GPUs as it last showed them, and the services and the running job as they are now.
/// `false` means that another process has ended a job since, so that the GPUs must be read again.
pub fn refresh_metrics(context: &Context) -> bool {
    let Some(path) = context.usable_settings().publish.metrics_file else { return true };
    let mut shown = locked(&context.in_metrics);
    let history = context.store.load::<History>().value;
    match &mut *shown {
        Some((_, job)) if *job != last_ended(&history) => return false,
        Some((status, _)) => {
            refresh_services(context, &mut status.names);
            write_metrics(context, &path, status, &history);
        }
        // The daemon's first job has not ended, and the file is still that of the last boot.
        None if lock_owner(context).activity().is_some() => {
            let reading = context.live.shared().reading.clone().unwrap_or_else(|| Err(busy()));
            write_metrics(context, &path, &status(context, &reading), &history);
        }
        None => {}
    }
    last_ended(&context.store.load().value) == last_ended(&history)
}

pub fn units_in_metrics(context: &Context) -> Vec<String> {
    let shown = locked(&context.in_metrics);
    shown.iter().filter(|_| context.host.binds_units()).flat_map(|(status, _)| units_of(&status.names)).collect()
}

fn write_metrics(context: &Context, path: &Path, status: &Status, history: &History) {
    let running = context.store.load::<State>().value.running.filter(|job| job.state != JobState::Rebooting);
    let jobs = Jobs {
        totals: history.totals(),
        ended: &history.reports().collect::<Vec<_>>(),
        running: running.map(|job| (job.kind, job.started_usec)),
    };
    let read_usec = context.live.shared().read_usec;
    write(context, path, &publish::metrics(status, read_usec, &jobs));
}

/// A file that cannot be written is logged, and kept for `doctor`: it is no reason to fail a job.
fn write(context: &Context, path: &Path, text: &str) {
    let written = context.store.publish(path, text).inspect_err(|error| tracing::warn!("{error}"));
    let mut failures = locked(&context.unpublished);
    match written {
        Ok(()) => failures.remove(path),
        Err(error) => failures.insert(path.to_owned(), error.to_string()),
    };
}

fn last_ended(history: &History) -> Option<u64> {
    history.reports().next_back().map(|job| job.id)
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
