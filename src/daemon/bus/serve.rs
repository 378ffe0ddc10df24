//! Puts the interfaces on the system bus, or on a socket of their own where there is no bus.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use zbus::connection::Builder;

use super::access::is_privileged;
use super::interface::Manager;
use super::job_interface::Jobs;
use super::logging::LogControl;
use super::peer_socket::PeerConnections;
use super::signals;
use crate::api::{BUS_NAME, DYNAMIC_UIDS, JOBS_PATH, JSON_ERRORS_JOBS_PATH, JSON_ERRORS_PATH, OBJECT_PATH};
use crate::daemon::service::handle::{ANSWER_TIMEOUT, Service};
use crate::model::{Fault, FaultKind};

/// The most connections to the dynamic users' socket. It is above the length of the queue of leases. Further ones
/// wait until one of these has closed.
const MOST_DYNAMIC_PEERS: usize = 1280;

/// Where the daemon takes calls.
#[derive(Debug, Clone)]
pub enum Transport {
    /// The system bus, and the path of the socket for the users that the bus refuses.
    SystemBus(PathBuf),
    Socket(PathBuf),
}

/// Starts serving, and returns once callers can connect. The future ends if they no longer can.
pub async fn start(service: &Service, transport: Transport) -> Result<BoxFuture<'static, Fault>, Fault> {
    let service = service.clone();
    let cannot = |what: String| Fault::new(FaultKind::NoDaemon, what);
    let task = match transport {
        Transport::SystemBus(socket) => {
            // Forbid replacing the name. Otherwise a second daemon, started by hand, would take it in the middle of a
            // job.
            let bus = Builder::system().name(BUS_NAME).allow_name_replacements(false).replace_existing_names(false);
            let connection = connect(&service, bus).await.map_err(|error| {
                let next = "run as root with migd's bus policy installed, and stop any other migd";
                cannot(format!("cannot own {BUS_NAME} on the system bus: {error}; {next}"))
            })?;
            tokio::spawn(serve_dynamic_users(service.clone(), socket));
            tokio::spawn(async move {
                let cause = signals::send(&service, &connection).await.err();
                cause.map_or("the system bus went away".to_owned(), |error| format!("the system bus failed: {error}"))
            })
        }
        Transport::Socket(path) => {
            let listener = bind(&path, 0o600).await.map_err(|error| {
                cannot(format!("cannot listen on {}: {error}; run as root, and stop any other migd", path.display()))
            })?;
            tokio::spawn(async move {
                loop {
                    // Check the peer's uid too, because the socket's mode is set only a moment after it is created.
                    if let Ok(stream) = accept(&listener, is_privileged).await.into_std() {
                        tokio::spawn(serve_peer(service.clone(), Builder::unix_stream(stream)));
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
        .serve_at(JSON_ERRORS_PATH, Manager(service.clone()))
        .serve_at_fallback(JSON_ERRORS_JOBS_PATH, Jobs(service.clone()))
        .serve_at("/org/freedesktop/LogControl1", LogControl);
    let silent = |_| zbus::Error::Failure("the other end does not answer".to_owned());
    tokio::time::timeout(ANSWER_TIMEOUT, builder.build()).await.map_err(silent)?
}

/// Serves the users whom dbus-daemon turns away. They have the rights that they would have on the bus.
async fn serve_dynamic_users(service: Service, path: PathBuf) {
    let listener = match bind(&path, 0o666).await {
        Ok(listener) => listener,
        Err(error) => return tracing::warn!("cannot listen on {}: {error}; check its folder", path.display()),
    };
    let (places, mut peers) = (Arc::new(Semaphore::new(MOST_DYNAMIC_PEERS)), PeerConnections::default());
    while let Ok(place) = places.clone().acquire_owned().await {
        if let Some(connection) = peers.admit(accept(&listener, |uid| DYNAMIC_UIDS.contains(&uid)).await) {
            tokio::spawn(serve_peer(service.clone(), Builder::socket(connection)).map(|_| drop(place)));
        }
    }
}

/// The next connection of a user whom `admits` accepts. Those of others are closed.
async fn accept(listener: &UnixListener, admits: fn(u32) -> bool) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) if stream.peer_cred().is_ok_and(|peer| admits(peer.uid())) => return stream,
            Ok(_) => {}
            // The daemon may be out of descriptors for a moment.
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
}

async fn bind(path: &Path, mode: u32) -> io::Result<UnixListener> {
    if UnixStream::connect(path).await.is_ok() {
        return Err(io::ErrorKind::AddrInUse.into());
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    Ok(listener)
}

async fn serve_peer(service: Service, builder: Builder<'_>) -> zbus::Result<()> {
    signals::send(&service, &connect(&service, builder.server(zbus::Guid::generate()).p2p()).await?).await
}
