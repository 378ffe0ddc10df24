//! The daemon: serves the D-Bus API of `api` by calling `engine`.

mod bus;
mod local;
mod service;
mod tasks;

use std::pin::pin;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

use crate::model::{Fault, FaultKind};
pub use bus::logging;
pub use bus::serve::Transport;
pub use local::Local;
pub use service::handle::Service;
pub use service::wakeup::Wakeup;
pub use tasks::supervise::FirstJob;

/// How long a stopping daemon keeps serving after its last job. A client needs this time to fetch the result of a job
/// that the stop cancelled, or that asked for the reboot.
const FAREWELL: Duration = Duration::from_secs(1);

/// Runs until SIGTERM or SIGINT, and then until the running job has rolled back.
pub async fn run(service: Service, transport: Transport, first_job: FirstJob) -> Result<(), Fault> {
    let listen =
        |kind| signal(kind).map_err(|error| Fault::new(FaultKind::NoDaemon, format!("cannot handle signals: {error}")));
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let mut hangup = listen(SignalKind::hangup())?;

    service.engine.lease_keeper().reside();
    let mut serving = pin!(bus::serve::start(&service, transport).await?);
    tokio::spawn(tasks::notify::run(service.clone()));
    tokio::spawn(tasks::supervise::run(service.clone(), first_job));
    tokio::spawn(tasks::lease_worker::run(service.clone()));
    tokio::spawn(tasks::cdi_watch::run(service.clone()));
    tokio::spawn(tasks::metrics_watch::run(service.clone()));
    let outcome = loop {
        tokio::select! {
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
            _ = hangup.recv() => service.reload().await.unwrap_or_else(|fault| tracing::error!("{fault}")),
            fault = &mut serving => break Err(fault),
        }
    };
    if service.stop().await {
        tokio::time::sleep(FAREWELL).await;
    }
    outcome
}
