//! The client of a running daemon.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;
use zbus::message::Message;

use super::error::{no_daemon, to_fault};
use super::lease::encode_lease;
use super::link::{self, Call, HostNews, JobNews, Link};
use super::options::{encode_request, microseconds};
use super::selftest::encode_selftest;
use super::{
    BUS_NAME, Client, JOB_INTERFACE, OBJECT_PATH, Options, PROPERTIES_INTERFACE, SMALL_REQUEST_BYTES, job_id, job_path,
};
use crate::model::{
    Change, Fault, FaultKind, Finding, GpuRef, JobReport, LayoutList, Lease, LeaseList, LeaseRequest, Plan, Progress,
    Request, Settings, Status, Usage,
};

/// The deadline of a call, with room for a password prompt and for a driver that starts slowly.
const CALL_TIMEOUT: Duration = Duration::from_secs(300);
/// The deadline for the daemon's version. It needs no driver, so a daemon that takes longer than this is stuck.
const VERSION_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a followed job's daemon may be away.
const RESTART_TIMEOUT: Duration = Duration::from_secs(60);
/// The pause before a daemon is asked again. A restarted daemon may have ended the job with nobody listening.
const RECHECK: Duration = Duration::from_millis(500);

/// A client over D-Bus. It connects again if the connection closes.
pub struct Remote {
    address: Option<String>,
    interactive: bool,
    link: Mutex<Arc<Link>>,
}

impl Remote {
    /// Connects to a daemon's socket, or with `None` to the system bus.
    pub async fn connect(address: Option<String>, interactive: bool) -> Result<Self, Fault> {
        let link = Mutex::new(Arc::new(Link::open(address.as_deref()).await?));
        Ok(Self { address, interactive, link })
    }

    /// Checks that the daemon answers, and starts it if the bus knows how.
    pub async fn ping(&self) -> Result<(), Fault> {
        self.call_at(OBJECT_PATH, "org.freedesktop.DBus.Peer", "Ping", &()).await.map(drop)
    }

    /// Whether the daemon is on the bus now. Unlike a ping, this does not start it.
    pub async fn is_running(&self) -> bool {
        let asked = async {
            let bus = zbus::fdo::DBusProxy::new(&self.link().await.ok()?.connection).await.ok()?;
            bus.name_has_owner(BUS_NAME.try_into().ok()?).await.ok()
        };
        tokio::time::timeout(RESTART_TIMEOUT, asked).await == Ok(Some(true))
    }

    async fn link(&self) -> Result<Arc<Link>, Fault> {
        let mut link = self.link.lock().await;
        if link.connection.is_closed() {
            let mut reopened = Link::open(self.address.as_deref()).await?;
            // Signals may have been missed, and the daemon may be a new one, so `changed` has to return.
            reopened.host.get_mut().mark_changed();
            *link = Arc::new(reopened);
        }
        Ok(link.clone())
    }

    async fn call_at<B>(&self, path: &str, interface: &str, member: &str, body: &B) -> Result<Message, Fault>
    where
        B: serde::Serialize + zbus::DynamicType + Sync,
    {
        let call = Call { path, interface, member, interactive: self.interactive, timeout: CALL_TIMEOUT };
        self.link().await?.call(call, body).await
    }

    async fn call<B>(&self, member: &str, body: &B) -> Result<Message, Fault>
    where
        B: serde::Serialize + zbus::DynamicType + Sync,
    {
        self.call_at(OBJECT_PATH, BUS_NAME, member, body).await
    }

    async fn call_with_request(&self, member: &str, request: &Request) -> Result<Message, Fault> {
        if request.layout().iter().flat_map(|it| it.document.iter().chain([&it.name])).any(|text| text.contains('\0')) {
            return Err(Fault::new(
                FaultKind::InvalidLayout,
                "the layout holds a NUL byte; save the file as UTF-8 text",
            ));
        }
        if request.document().is_some_and(|text| text.len() > SMALL_REQUEST_BYTES) {
            // From any call the daemon learns that a connection is root's, whose large requests it never refuses.
            self.call_at(OBJECT_PATH, PROPERTIES_INTERFACE, "Get", &(BUS_NAME, "Version")).await?;
        }
        self.call(member, &encode_request(request)).await
    }

    async fn acquire_once(&self, request: &LeaseRequest, mut on_queued: impl FnMut(u32)) -> Result<Message, Fault> {
        let link = self.link().await?;
        let (mut queue, body) = (link.queue.subscribe(), encode_lease(request));
        let (interactive, timeout) = (self.interactive, request.wait.saturating_add(CALL_TIMEOUT));
        let call = Call { path: OBJECT_PATH, interface: BUS_NAME, member: "Acquire", interactive, timeout };
        let mut answer = std::pin::pin!(link.call(call, &body));
        loop {
            tokio::select! {
                answer = &mut answer => return answer,
                Ok(()) = queue.changed() => on_queued(*queue.borrow()),
            }
        }
    }

    async fn job_properties(&self, job: u64) -> Result<Options, Fault> {
        let reply = self.call_at(&job_path(job), PROPERTIES_INTERFACE, "GetAll", &JOB_INTERFACE).await?;
        reply.body().deserialize().map_err(to_fault)
    }
}

fn json<T: DeserializeOwned>(reply: Message) -> Result<T, Fault> {
    parse(reply.body().deserialize().map_err(to_fault)?)
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T, Fault> {
    let unreadable = |error| format!("cannot read the daemon's answer ({error}); use the migctl that came with it");
    serde_json::from_str(text).map_err(|error| Fault::new(FaultKind::NoDaemon, unreadable(error)))
}

#[async_trait]
impl Client for Remote {
    async fn status(&self) -> Result<Status, Fault> {
        json(self.call("Status", &()).await?)
    }

    async fn usage(&self) -> Result<Usage, Fault> {
        json(self.call("Usage", &()).await?)
    }

    async fn plan(&self, request: &Request) -> Result<Plan, Fault> {
        json(match request.change {
            Change::SelfTest(_) => self.call("PlanSelfTest", &encode_selftest(request)).await?,
            _ => self.call_with_request("Plan", request).await?,
        })
    }

    async fn apply(&self, request: &Request) -> Result<u64, Fault> {
        let reply = match request.change {
            Change::SelfTest(_) => self.call("SelfTest", &encode_selftest(request)).await?,
            _ => self.call_with_request("Apply", request).await?,
        };
        let path: zbus::OwnedObjectPath = reply.body().deserialize().map_err(to_fault)?;
        job_id(&path).ok_or_else(|| no_daemon(&format_args!("{path} is not a job")))
    }

    async fn follow(&self, job: u64, on_progress: &(dyn Fn(Progress) + Send + Sync)) -> Result<JobReport, Fault> {
        let mut last_answer = Instant::now();
        loop {
            // Subscribed before asking, so that the end cannot fall between the two.
            let _ = self.link().await;
            let mut news = self.link.lock().await.jobs.subscribe();
            match self.job_properties(job).await {
                Ok(properties) => {
                    if let Some(report) = link::text(&properties, "Report").filter(|report| !report.is_empty()) {
                        return parse(report);
                    }
                    // An answer with neither a report nor progress is from a daemon that no longer knows the job.
                    on_progress(link::progress(job, &properties).ok_or_else(|| {
                        Fault::new(FaultKind::NoJob, "the daemon has no record of it; see `migctl status`")
                    })?);
                }
                Err(fault) if fault.kind == FaultKind::NoDaemon && last_answer.elapsed() < RESTART_TIMEOUT => {
                    tokio::time::sleep(RECHECK).await;
                    continue;
                }
                Err(fault) => return Err(fault),
            }
            while let Ok(Ok(JobNews::Progress(progress))) = tokio::time::timeout(RECHECK, news.recv()).await {
                if progress.id != job {
                    break;
                }
                on_progress(progress);
            }
            last_answer = Instant::now();
        }
    }

    async fn cancel(&self, job: Option<u64>) -> Result<(), Fault> {
        match job {
            Some(job) => self.call_at(&job_path(job), JOB_INTERFACE, "Cancel", &()).await.map(drop),
            None => self.call("Cancel", &()).await.map(drop),
        }
    }

    async fn wait(&self, timeout: Duration) -> Result<Status, Fault> {
        let began = Instant::now();
        let mut has_answered = false;
        loop {
            let left = timeout.saturating_sub(began.elapsed());
            let timeout = left.saturating_add(CALL_TIMEOUT);
            let call = Call { path: OBJECT_PATH, interface: BUS_NAME, member: "Wait", interactive: false, timeout };
            let wait = async {
                self.ping().await?;
                has_answered = true;
                self.link().await?.call(call, &microseconds(left)).await
            };
            match wait.await {
                // The gate must stay shut while a crashed daemon restarts.
                Err(fault) if fault.kind == FaultKind::NoDaemon && has_answered && !left.is_zero() => {
                    tokio::time::sleep(RECHECK).await;
                }
                answer => return json(answer?),
            }
        }
    }

    async fn changed(&self) -> Result<(), Fault> {
        let link = self.link.lock().await.clone();
        let mut news = link.host.lock().await;
        match news.changed().await.map(|()| *news.borrow_and_update()) {
            Ok(HostNews::Changed) => Ok(()),
            _ => Err(no_daemon(&"it went away")),
        }
    }

    async fn layouts(&self) -> Result<LayoutList, Fault> {
        json(self.call("ListLayouts", &()).await?)
    }

    async fn history(&self) -> Result<Vec<JobReport>, Fault> {
        json(self.call("History", &()).await?)
    }

    async fn forget(&self, gpus: &[GpuRef]) -> Result<(), Fault> {
        let gpus: Vec<String> = gpus.iter().map(ToString::to_string).collect();
        self.call("Forget", &(gpus,)).await.map(drop)
    }

    async fn follow_label(&self, node: &str, layout: &str) -> Result<(), Fault> {
        self.call("FollowLabel", &(node, layout)).await.map(drop)
    }

    async fn reset_failed(&self) -> Result<(), Fault> {
        self.call("ResetFailed", &()).await.map(drop)
    }

    async fn doctor(&self) -> Result<Vec<Finding>, Fault> {
        json(self.call("Doctor", &()).await?)
    }

    async fn acquire(&self, request: &LeaseRequest, on_queued: &(dyn Fn(u32) + Send + Sync)) -> Result<Lease, Fault> {
        let (began, mut was_queued) = (Instant::now(), false);
        let mut request = request.clone();
        let wait = request.wait;
        loop {
            let queued = |position| {
                was_queued = true;
                on_queued(position);
            };
            match self.acquire_once(&request, queued).await {
                // A daemon that restarts forgets its queue, so the request joins the new one.
                Err(fault) if fault.kind == FaultKind::NoDaemon && was_queued && began.elapsed() < wait => {
                    tokio::time::sleep(RECHECK).await;
                    request.wait = wait.saturating_sub(began.elapsed());
                }
                answer => return json(answer?),
            }
        }
    }

    async fn release(&self, lease: &str) -> Result<(), Fault> {
        self.call("Release", &lease).await.map(drop)
    }

    async fn leases(&self) -> Result<LeaseList, Fault> {
        json(self.call("ListLeases", &()).await?)
    }

    async fn settings(&self) -> Result<Settings, Fault> {
        json(self.call("Settings", &()).await?)
    }

    async fn running_version(&self) -> Result<String, Fault> {
        if self.address.is_none() && !self.is_running().await {
            return Err(no_daemon(&"it is not running"));
        }
        let (path, interface) = (OBJECT_PATH, PROPERTIES_INTERFACE);
        let call = Call { path, interface, member: "Get", interactive: false, timeout: VERSION_TIMEOUT };
        let reply = self.link().await?.call(call, &(BUS_NAME, "Version")).await?;
        reply
            .body()
            .deserialize::<zbus::OwnedVariant>()
            .ok()
            .and_then(|it| it.try_into().ok())
            .ok_or_else(|| no_daemon(&"it gives no version"))
    }
}
