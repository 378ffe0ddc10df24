//! The task that keeps the metrics file true between reads of the GPUs, when a service changes or a job lasts.

use std::time::Duration;

use crate::daemon::service::handle::Service;
use crate::daemon::service::view::View;
use crate::daemon::service::wakeup::Wakeup;
use crate::engine::Engine;
use crate::host::systemd::UnitChanges;
use crate::model::Fault;

/// How long changes are gathered before the file is written. A service that loops costs one write in this time.
const GATHERING: Duration = Duration::from_secs(1);

/// Follows the jobs and the bound units. It listens to systemd only while the file shows a unit, and it never polls.
pub async fn run(service: Service) {
    let stage = |view: &View| (view.generation, view.job.as_ref().map(|job| job.id));
    let mut view = service.view.subscribe();
    let (mut watched, mut changes) = (Vec::new(), None);
    loop {
        let _ = tokio::time::timeout(GATHERING, async {
            loop {
                unit_changed(&mut changes).await;
            }
        })
        .await;
        let seen = stage(&view.borrow());
        let units = service.blocking(Engine::units_in_metrics).await;
        if units.is_empty() {
            changes = None;
        } else if units != watched || changes.is_none() {
            let warn = |fault: &Fault| tracing::warn!("only the drift check will notice a service that stops: {fault}");
            changes = UnitChanges::listen(&units).await.inspect_err(warn).ok();
        }
        watched = units;
        if !service.blocking(Engine::refresh_metrics).await {
            service.wake(Wakeup::Outdated);
        }
        tokio::select! {
            () = unit_changed(&mut changes) => {}
            _ = view.wait_for(|view| stage(view) != seen) => {}
        }
    }
}

/// Waits for the next change. The end of the connection counts as one, and leaves `None`.
async fn unit_changed(changes: &mut Option<UnitChanges>) {
    let Some(open) = changes else { return std::future::pending().await };
    if open.next().await.is_none() {
        *changes = None;
    }
}
