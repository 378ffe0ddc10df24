//! Sends the daemon's signals on one connection. `PropertiesChanged` is sent before the `JobFinished` of the same job.

use std::collections::HashMap;

use zbus::object_server::SignalEmitter;
use zbus::{Connection, ObjectPath, Variant};

use super::interface::{Manager, current_job};
use super::job_interface::JobProperties;
use crate::api::{self, BUS_NAME, JOB_INTERFACE, OBJECT_PATH, PROPERTIES_INTERFACE};
use crate::daemon::service::handle::Service;
use crate::daemon::service::requests::JobView;
use crate::daemon::service::view::View;
use crate::model::{HostState, Progress, Viewer};

#[derive(PartialEq)]
struct Shown {
    state: HostState,
    layout: String,
    job: Option<Progress>,
    generation: u64,
}

impl Shown {
    fn of(view: &View) -> Self {
        let state = view.state.unwrap_or(HostState::Applying);
        Self { state, layout: view.layout.replace('\0', ""), job: view.job.clone(), generation: view.generation }
    }

    fn job_id(&self) -> Option<u64> {
        self.job.as_ref().map(|job| job.id)
    }
}

/// Sends signals until the connection closes.
pub async fn send(service: &Service, connection: &Connection) -> zbus::Result<()> {
    let emitter = SignalEmitter::new(connection, OBJECT_PATH)?;
    let (mut view, mut finished) = (service.view.subscribe(), service.finished.subscribe());
    let mut leases = service.lease_changes.subscribe();
    let mut shown = Shown::of(&view.borrow());
    loop {
        let end = tokio::select! {
            () = connection.closed() => return Ok(()),
            _ = view.changed() => None,
            _ = leases.changed() => Manager::leases_changed(&emitter).await.map(|()| None)?,
            end = finished.recv() => end.ok(),
        };
        let now = Shown::of(&view.borrow_and_update());
        let changes = [
            ("State", (now.state != shown.state).then(|| now.state.into_str().into())),
            ("Layout", (now.layout != shown.layout).then(|| now.layout.as_str().into())),
            ("CurrentJob", (now.job_id() != shown.job_id()).then(|| current_job(now.job_id()).into())),
        ];
        let changes: HashMap<_, _> = changes.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        if !changes.is_empty() {
            properties_changed(connection, emitter.path(), BUS_NAME, changes, &[]).await?;
        }
        if now.job != shown.job
            && let Some(job) = now.job.clone()
        {
            job_changed(connection, job.id, &JobView::Running(job)).await?;
        }
        if let Some((id, result)) = end {
            if let Ok(state) = service.job(id, &Viewer::Root).await {
                job_changed(connection, id, &state).await?;
            }
            Manager::job_finished(&emitter, api::job_path(id), result.into_str()).await?;
        }
        if now.generation != shown.generation {
            Manager::changed(&emitter).await?;
        }
        shown = now;
    }
}

async fn job_changed(connection: &Connection, id: u64, state: &JobView) -> zbus::Result<()> {
    let job = JobProperties::of(state);
    let mut changes = HashMap::from([
        ("Layout", job.layout.into()),
        ("Phase", job.phase.into()),
        ("Progress", job.progress.into()),
        ("Activity", job.activity.into()),
    ]);
    let mut invalidated = Vec::new();
    if matches!(state, JobView::Ended(_)) {
        changes.extend([
            ("Result", job.result.into()),
            ("Error", job.error.into()),
            ("ErrorName", job.error_name.into()),
        ]);
        invalidated.push("Report");
    }
    properties_changed(connection, &api::job_path(id), JOB_INTERFACE, changes, &invalidated).await
}

async fn properties_changed(
    connection: &Connection,
    path: &ObjectPath<'_>,
    interface: &str,
    changes: HashMap<&str, Variant<'_>>,
    invalidated: &[&str],
) -> zbus::Result<()> {
    let body = (interface, changes, invalidated);
    connection.emit_signal(None::<&str>, path, PROPERTIES_INTERFACE, "PropertiesChanged", &body).await
}
