//! One connection to the daemon, with its signals always drained.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::net::UnixStream;
use tokio::sync::{broadcast, watch};
use zbus::message::{Flags, Message, Type};
use zbus::{Connection, MatchRule, MessageStream};

use super::error::{no_daemon, to_fault};
use super::{BUS_NAME, DYNAMIC_UIDS, DYNAMIC_USERS_SOCKET, JOB_INTERFACE, OBJECT_PATH, Options, job_id};
use crate::model::{Fault, FaultKind, Phase, Progress};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(25);
const SOCKET_POLL: Duration = Duration::from_millis(100);

/// What a signal says of a job.
#[derive(Debug, Clone)]
pub enum JobNews {
    Progress(Progress),
    Finished,
}

/// What a signal says of the host or the daemon.
#[derive(Debug, Clone, Copy)]
pub enum HostNews {
    Changed,
    DaemonGone,
}

/// A connection, and the channels that pass its signals on.
pub struct Link {
    pub connection: Connection,
    pub jobs: broadcast::Sender<JobNews>,
    pub host: tokio::sync::Mutex<watch::Receiver<HostNews>>,
    /// This connection's place in the queue for leases.
    pub queue: watch::Sender<u32>,
    drain: tokio::task::JoinHandle<()>,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.drain.abort();
    }
}

impl Link {
    /// Connects to a daemon's socket, or with `None` to the system bus.
    pub async fn open(address: Option<&str>) -> Result<Self, Fault> {
        match tokio::time::timeout(CONNECT_TIMEOUT, Self::connect(address)).await {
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
        );

        let jobs = broadcast::Sender::new(1024);
        let (host_news, host) = watch::channel(HostNews::Changed);
        let queue = watch::Sender::new(0);
        let (job_news, queue_news) = (jobs.clone(), queue.clone());
        let drain = tokio::spawn(async move {
            while let Some(Ok(signal)) = signals.next().await {
                match signal.header().member().map(|member| member.as_str()) {
                    Some("Changed") => _ = host_news.send(HostNews::Changed),
                    Some("JobFinished") => _ = job_news.send(JobNews::Finished),
                    Some("Queued") => _ = signal.body().deserialize().map(|position| queue_news.send(position)),
                    Some("PropertiesChanged") => {
                        _ = changed_progress(&signal).map(|news| job_news.send(JobNews::Progress(news)))
                    }
                    Some("NameOwnerChanged") if lost_owner(&signal) => _ = host_news.send(HostNews::DaemonGone),
                    _ => {}
                }
            }
        });
        Ok(Self { connection, jobs, host: host.into(), queue, drain })
    }

    pub async fn call<B>(&self, call: Call<'_>, body: &B) -> Result<Message, Fault>
    where
        B: serde::Serialize + zbus::DynamicType + Sync,
    {
        let send = async {
            let mut message =
                Message::method_call(call.path, call.member).destination(BUS_NAME).interface(call.interface);
            if call.interactive {
                message = message.with_flags(Flags::ALLOW_INTERACTIVE_AUTH);
            }
            let message = message.build(body)?;
            let serial = message.primary_header().serial_num();
            let mut replies = MessageStream::from(&self.connection);
            self.connection.send(&message).await?;
            while let Some(reply) = replies.next().await.transpose()? {
                if reply.header().reply_serial() == Some(serial) {
                    return if reply.message_type() == Type::Error { Err(reply.into()) } else { Ok(reply) };
                }
            }
            Err(zbus::Error::Failure("it closed the connection".to_owned()))
        };
        let answer = tokio::time::timeout(call.timeout, send).await;
        answer.map_err(|_| no_daemon(&"it does not answer"))?.map_err(to_fault)
    }
}

/// One method call, without its arguments.
pub struct Call<'a> {
    pub path: &'a str,
    pub interface: &'a str,
    pub member: &'a str,
    pub interactive: bool,
    pub timeout: Duration,
}

async fn peer(stream: UnixStream) -> zbus::Result<Connection> {
    zbus::connection::Builder::unix_stream(stream.into_std()?).p2p().build().await
}

/// Connects to the dynamic users' socket. No bus starts the daemon for them, so this tries until the caller's deadline.
async fn as_dynamic_user() -> zbus::Result<Connection> {
    loop {
        match UnixStream::connect(format!("/{DYNAMIC_USERS_SOCKET}")).await {
            Ok(stream) => return peer(stream).await,
            Err(_) => tokio::time::sleep(SOCKET_POLL).await,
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
