//! Puts the interfaces on the system bus, or on a socket of their own where there is no bus.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::net::{UnixListener, UnixStream};
use zbus::connection::Builder;

use super::interface::Manager;
use super::job_interface::Jobs;
use super::logging::LogControl;
use super::service::{ANSWER_TIMEOUT, Service};
use super::signals;
use crate::api::{BUS_NAME, JOBS_PATH, OBJECT_PATH};
use crate::model::{Fault, FaultKind};

#[derive(Debug, Clone)]
pub enum Transport {
    SystemBus,
    Socket(PathBuf),
}

/// Returns once callers can connect. The future ends if they no longer can.
pub async fn start(service: &Service, transport: Transport) -> Result<BoxFuture<'static, Fault>, Fault> {
    let service = service.clone();
    let cannot = |what: String| Fault::new(FaultKind::NoDaemon, what);
    let task = match transport {
        Transport::SystemBus => {
            // Or a second daemon started by hand would take the name in the middle of a job.
            let bus = Builder::system().name(BUS_NAME).allow_name_replacements(false).replace_existing_names(false);
            let connection = connect(&service, bus).await.map_err(|error| {
                let next = "run as root with migd's bus policy installed, and stop any other migd";
                cannot(format!("cannot own {BUS_NAME} on the system bus: {error}; {next}"))
            })?;
            tokio::spawn(async move {
                let cause = signals::send(&service, &connection).await.err();
                cause.map_or("the system bus went away".to_owned(), |error| format!("the system bus failed: {error}"))
            })
        }
        Transport::Socket(path) => {
            let listener = bind(&path).await.map_err(|error| {
                cannot(format!("cannot listen on {}: {error}; run as root, and stop any other migd", path.display()))
            })?;
            tokio::spawn(async move {
                loop {
                    match listener.accept().await {
                        Ok((stream, _)) => drop(tokio::spawn(serve_peer(service.clone(), stream))),
                        Err(error) => break format!("cannot accept on {}: {error}", path.display()),
                    }
                }
            })
        }
    };
    Ok(task.map(move |cause| cannot(cause.unwrap_or_else(|error| error.to_string()))).boxed())
}

async fn connect(service: &Service, builder: Builder<'_>) -> zbus::Result<zbus::Connection> {
    let builder = builder
        .serve_at(OBJECT_PATH, Manager(service.clone()))
        .serve_at_fallback(JOBS_PATH, Jobs(service.clone()))
        .serve_at("/org/freedesktop/LogControl1", LogControl);
    let silent = |_| zbus::Error::Failure("the other end does not answer".to_owned());
    tokio::time::timeout(ANSWER_TIMEOUT, builder.build()).await.map_err(silent)?
}

async fn bind(path: &Path) -> io::Result<UnixListener> {
    if UnixStream::connect(path).await.is_ok() {
        return Err(io::ErrorKind::AddrInUse.into());
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

async fn serve_peer(service: Service, stream: UnixStream) -> zbus::Result<()> {
    // The socket's mode is set a moment after it appears, so it is not relied on.
    if ![0, rustix::process::geteuid().as_raw()].contains(&stream.peer_cred()?.uid()) {
        return Ok(());
    }
    let builder = Builder::unix_stream(stream.into_std()?).server(zbus::Guid::generate()).p2p();
    signals::send(&service, &connect(&service, builder).await?).await
}
