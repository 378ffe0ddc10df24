//! One connection to the daemon. A task reads its signals all the time, because unread ones would block the replies.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::net::UnixStream;
use tokio::sync::{broadcast, watch};
use tokio::time::{sleep, timeout};
use zbus::fdo::{DBusProxy, PeerProxy};
use zbus::message::{Message, Type};
use zbus::proxy::{CacheProperties, MethodFlags};
use zbus::{Connection, MatchRule, MessageStream, Proxy};

use super::error::{no_daemon, silent_daemon, to_fault};
use super::proxy::ManagerProxy;
use super::{
    BUS_NAME, DYNAMIC_UIDS, DYNAMIC_USERS_SOCKET, JOB_INTERFACE, JSON_ERRORS_PATH, OBJECT_PATH, Options, job_id,
};
use crate::model::{Fault, FaultKind, Phase, Progress};

/// The deadline of a call, with room for a password prompt and for a driver that starts slowly.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a call may take before the daemon is pinged.
const PING_DELAY: Duration = Duration::from_secs(2);
/// The deadline of a call that the daemon answers without the driver.
pub const PING_TIMEOUT: Duration = Duration::from_secs(20);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(25);
const SOCKET_POLL: Duration = Duration::from_millis(100);

/// A signal about a job.
#[derive(Debug, Clone)]
pub enum JobNews {
    Progress(Progress),
    Finished,
}

/// A signal about the host or the daemon.
#[derive(Debug, Clone, Copy)]
pub enum HostNews {
    Changed,
    DaemonGone,
}

/// A connection, and the channels that pass its signals on.
pub struct Link {
    pub connection: Connection,
    pub manager: ManagerProxy<'static>,
    /// The same object, for the calls whose faults have details.
    pub json_errors: ManagerProxy<'static>,
    pub jobs: broadcast::Sender<JobNews>,
    pub host: tokio::sync::Mutex<watch::Receiver<HostNews>>,
    /// This connection's place in the queue for leases.
    pub queue: watch::Sender<u32>,
    signal_reader: tokio::task::JoinHandle<()>,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.signal_reader.abort();
    }
}

impl Link {
    /// Connects to a daemon's socket, or with `None` to the system bus.
    pub async fn open(address: Option<&str>) -> Result<Self, Fault> {
        match timeout(CONNECT_TIMEOUT, Self::connect(address)).await {
            Ok(Ok(link)) => Ok(link),
            Ok(Err(error)) if is_denied(&error) => Err(Fault::new(
                FaultKind::AccessDenied,
                format!("only root may use the daemon's socket ({error}); use sudo"),
            )),
            Ok(Err(error)) => Err(to_fault(error)),
            Err(_) => Err(no_daemon(&"it does not answer")),
        }
    }

    async fn connect(address: Option<&str>) -> zbus::Result<Self> {
        let connection = match address {
            None => match Connection::system().await {
                Err(_) if DYNAMIC_UIDS.contains(&rustix::process::geteuid().as_raw()) => as_dynamic_user().await?,
                bus => bus?,
            },
            Some(address) if address.starts_with("unix:") => {
                zbus::connection::Builder::address(address).p2p().build().await?
            }
            Some(path) => peer(UnixStream::connect(path).await?).await?,
        };
        let mut own = MatchRule::builder().msg_type(Type::Signal).path_namespace(OBJECT_PATH);
        if connection.is_bus() {
            own = own.sender(BUS_NAME);
        }
        let owner =
            MatchRule::builder().msg_type(Type::Signal).sender("org.freedesktop.DBus").member("NameOwnerChanged");
        let mut signals = futures_util::stream::select(
            MessageStream::for_match_rule(owner.arg(0, BUS_NAME).build()?, &connection, None).await?,
            MessageStream::for_match_rule(own.build()?, &connection, None).await?,
        )
        .left_stream();

        let manager = manager_at(&connection, OBJECT_PATH).await?;
        let json_errors = manager_at(&connection, JSON_ERRORS_PATH).await?;
        let jobs = broadcast::Sender::new(1024);
        let (host_news, host) = watch::channel(HostNews::Changed);
        let queue = watch::Sender::new(0);
        let (job_news, queue_news) = (jobs.clone(), queue.clone());
        let mut not_yet_queued = Some(connection.clone());
        let signal_reader = tokio::spawn(async move {
            while let Some(Ok(signal)) = signals.next().await {
                match signal.header().member().map(|member| member.as_str()) {
                    Some("Changed") => _ = host_news.send(HostNews::Changed),
                    Some("JobFinished") => _ = job_news.send(JobNews::Finished),
                    Some("Queued") => {
                        _ = signal.body().deserialize().map(|position| queue_news.send(position));
                        // Drop the match rules. Otherwise each change of a lease would wake every command that waits.
                        if let Some(connection) = not_yet_queued.take() {
                            signals = MessageStream::from(connection).right_stream();
                        }
                    }
                    Some("PropertiesChanged") => {
                        _ = changed_progress(&signal).map(|news| job_news.send(JobNews::Progress(news)))
                    }
                    Some("NameOwnerChanged") if lost_owner(&signal) => _ = host_news.send(HostNews::DaemonGone),
                    _ => {}
                }
            }
        });
        Ok(Self { connection, manager, json_errors, jobs, host: host.into(), queue, signal_reader })
    }

    /// Waits for the answer to a call, for at most `limit`. If it is slow to come, a ping tells a call that takes long
    /// from a daemon whose replies never arrive.
    pub async fn answer<T>(&self, limit: Duration, call: impl Future<Output = zbus::Result<T>>) -> Result<T, Fault> {
        let ping = async {
            sleep(PING_DELAY).await;
            self.ping().await
        };
        tokio::select! {
            biased;
            answer = timeout(limit, call) => answer.map_err(|_| no_daemon(&"it does not answer"))?.map_err(to_fault),
            Err(fault) = ping => Err(fault),
        }
    }

    /// Makes a call that changes something. It pings first, and changes nothing if replies do not arrive.
    pub async fn change<B, R>(
        &self,
        object: &Proxy<'_>,
        member: &str,
        body: &B,
        interactive: bool,
        limit: Duration,
    ) -> Result<R, Fault>
    where
        B: serde::Serialize + zbus::DynamicType + Sync,
        R: serde::de::DeserializeOwned + zbus::Type,
    {
        self.ping().await?;
        let flags = if interactive { MethodFlags::ALLOW_INTERACTIVE_AUTH } else { MethodFlags::empty() };
        let reply = timeout(limit, object.call_with_flags(member, flags, body)).await;
        reply.ok().transpose().map_err(to_fault)?.flatten().ok_or_else(|| no_daemon(&"it does not answer"))
    }

    /// Checks that the daemon answers, and starts it if the bus knows how. The daemon answers a ping at once, whatever
    /// the driver does, so only its start may take long.
    pub async fn ping(&self) -> Result<(), Fault> {
        let ping = async {
            let peer = PeerProxy::builder(&self.connection).destination(BUS_NAME).path(OBJECT_PATH).build().await?;
            peer.ping().await
        };
        let silence = async {
            sleep(PING_TIMEOUT).await;
            while self.connection.is_bus() && !self.is_on_bus().await {
                sleep(PING_TIMEOUT).await;
            }
        };
        tokio::select! {
            biased;
            answer = ping => answer.map_err(to_fault),
            silence = timeout(CALL_TIMEOUT, silence) => {
                Err(silence.map_or_else(|_| no_daemon(&"it has not started"), |()| silent_daemon(PING_TIMEOUT)))
            }
        }
    }

    /// Whether the daemon is on the bus now. Unlike a ping, this does not start it.
    pub async fn is_on_bus(&self) -> bool {
        let asked = async {
            let bus = DBusProxy::new(&self.connection).await.ok()?;
            bus.name_has_owner(BUS_NAME.try_into().ok()?).await.ok()
        };
        timeout(CONNECT_TIMEOUT, asked).await == Ok(Some(true))
    }
}

async fn manager_at(connection: &Connection, path: &'static str) -> zbus::Result<ManagerProxy<'static>> {
    ManagerProxy::builder(connection).path(path).cache_properties(CacheProperties::No).build().await
}

async fn peer(stream: UnixStream) -> zbus::Result<Connection> {
    zbus::connection::Builder::unix_stream(stream.into_std()?).p2p().build().await
}

/// Connects to the dynamic users' socket. The bus cannot start the daemon for these users, so this tries again until
/// the caller's deadline.
async fn as_dynamic_user() -> zbus::Result<Connection> {
    loop {
        match UnixStream::connect(format!("/{DYNAMIC_USERS_SOCKET}")).await {
            Ok(stream) => return peer(stream).await,
            Err(_) => sleep(SOCKET_POLL).await,
        }
    }
}

fn is_denied(error: &zbus::Error) -> bool {
    matches!(error, zbus::Error::InputOutput(cause) if cause.kind() == std::io::ErrorKind::PermissionDenied)
}

fn lost_owner(signal: &Message) -> bool {
    signal.body().deserialize::<(String, String, String)>().is_ok_and(|(_, _, owner)| owner.is_empty())
}

fn changed_progress(signal: &Message) -> Option<Progress> {
    let (interface, properties, _): (String, Options, Vec<String>) = signal.body().deserialize().ok()?;
    if interface != JOB_INTERFACE {
        return None;
    }
    progress(job_id(signal.header().path()?)?, &properties)
}

pub fn text<'a>(properties: &'a Options, name: &str) -> Option<&'a str> {
    properties.get(name)?.downcast_ref().ok()
}

pub fn progress(id: u64, properties: &Options) -> Option<Progress> {
    Some(Progress {
        id,
        layout: text(properties, "Layout")?.to_owned(),
        phase: text(properties, "Phase")?.parse().unwrap_or(Phase::Unknown),
        fraction: properties.get("Progress")?.downcast_ref().ok()?,
        activity: text(properties, "Activity")?.to_owned(),
    })
}
