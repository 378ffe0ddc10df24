//! Tells the journal, and the files of `[publish]`, how the host stands.

use std::path::PathBuf;
use std::sync::PoisonError;

use super::status::redact_status;
use crate::engine::context::Context;
use crate::engine::events;
use crate::engine::lock::{LockOwner, lock_owner};
use crate::model::{Status, Viewer};
use crate::publish;
use crate::store::History;

/// Publishes unless a job runs, or has run since the status was made. What a job publishes at its end is newer.
pub fn publish_if_idle(context: &Context, status: &Status) {
    let LockOwner::Nobody(Some(_no_job)) = lock_owner(context) else { return };
    let last_job = context.store.load::<History>().value.reports().rfind(|job| job.kind.is_layout_job());
    if status.last_job.as_ref().map(|job| job.id) == last_job.map(|job| job.id) {
        publish(context, status);
    }
}

/// Logs a new state, and writes the files of `[publish]`. A file that cannot be written is logged, and kept for
/// `doctor`: it is no reason to fail a job.
pub fn publish(context: &Context, status: &Status) {
    if context.live.shared().logged_state.replace(status.state) != Some(status.state) {
        events::log_state(status);
    }
    let metrics = || {
        let history = context.store.load::<History>().value;
        let read_usec = context.live.shared().read_usec;
        publish::metrics(status, read_usec, history.totals(), &history.reports().collect::<Vec<_>>())
    };
    let json = || {
        let mut status = status.clone();
        redact_status(context, &mut status, &Viewer::Anyone);
        serde_json::to_string_pretty(&status).unwrap_or_default() + "\n"
    };
    let paths = context.usable_settings().publish;
    let files = [
        paths.metrics_file.map(|path| (path, metrics())),
        paths.features_file.map(|path| (path, publish::node_features(status))),
        paths.status_file.map(|path| (path, json())),
    ];
    let failure = |(path, text): (PathBuf, String)| {
        let error = context.store.publish(&path, &text).err()?;
        tracing::warn!("{error}");
        Some((path, error.to_string()))
    };
    let failures = files.into_iter().flatten().filter_map(failure).collect();
    *context.unpublished.lock().unwrap_or_else(PoisonError::into_inner) = failures;
}
