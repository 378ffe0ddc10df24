//! The client of a running daemon.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;
use zbus::fdo::{self, PropertiesProxy};
use zbus::names::InterfaceName;
use zbus::{OwnedObjectPath, Proxy};

use super::error::{no_daemon, to_fault};
use super::lease::encode_lease;
use super::link::{self, CALL_TIMEOUT, HostNews, JobNews, Link, PING_TIMEOUT};
use super::options::encode_request;
use super::selftest::encode_selftest;
use super::{BUS_NAME, Client, JOB_INTERFACE, JSON_ERRORS_JOBS_PATH, Options, job_id, job_path};
use crate::model::{
    Accounting, Change, CheckedLayout, FOREVER, Fault, FaultKind, Finding, GpuRef, JobReport, LayoutList, Lease,
    LeaseList, LeaseRequest, Plan, Progress, Request, Settings, Status, Usage, in_usec,
};

/// How long `follow` waits for a daemon that has gone to come back.
const RESTART_TIMEOUT: Duration = Duration::from_secs(60);
/// The pause before the daemon is asked again. Signals are not enough, because a restarted daemon may end the job
/// before this client has reconnected.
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
        self.link().await?.ping().await
    }

    /// Whether the daemon is on the bus now. Unlike a ping, this does not start it.
    pub async fn is_running(&self) -> bool {
        match self.link().await {
            Ok(link) => link.is_on_bus().await,
            Err(_) => false,
        }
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

    async fn change<B, R>(&self, member: &str, body: &B) -> Result<R, Fault>
    where
        B: serde::Serialize + zbus::DynamicType + Sync,
        R: DeserializeOwned + zbus::Type,
    {
        let link = self.link().await?;
        link.change(link.json_errors.inner(), member, body, self.interactive, CALL_TIMEOUT).await
    }

    async fn acquire_once(&self, request: &LeaseRequest, mut on_queued: impl FnMut(u32)) -> Result<String, Fault> {
        let link = self.link().await?;
        let (mut queue, body) = (link.queue.subscribe(), encode_lease(request));
        let limit = request.wait.saturating_add(CALL_TIMEOUT);
        let mut answer =
            std::pin::pin!(link.change(link.json_errors.inner(), "Acquire", &body, self.interactive, limit));
        loop {
            tokio::select! {
                answer = &mut answer => return answer,
                Ok(()) = queue.changed() => on_queued(*queue.borrow()),
            }
        }
    }

    /// Calls `Wait` or `WaitServing`, across a restart of the daemon.
    async fn wait_for(&self, serving: bool, timeout: Duration) -> Result<Status, Fault> {
        let began = Instant::now();
        let mut has_answered = false;
        loop {
            let left = timeout.saturating_sub(began.elapsed());
            let wait = async {
                let link = self.link().await?;
                link.ping().await?;
                has_answered = true;
                let call = async {
                    if serving {
                        link.manager.wait_serving(in_usec(left)).await
                    } else {
                        link.manager.wait(in_usec(left)).await
                    }
                };
                link.answer(left.saturating_add(CALL_TIMEOUT), call).await
            };
            match wait.await {
                // The gate must stay shut while a crashed daemon restarts.
                Err(fault) if fault.kind == FaultKind::NoDaemon && has_answered && !left.is_zero() => {
                    tokio::time::sleep(RECHECK).await;
                }
                answer => return parse(&answer?),
            }
        }
    }

    async fn job_properties(&self, job: u64) -> Result<Options, Fault> {
        let link = self.link().await?;
        let read = async {
            let object = PropertiesProxy::builder(&link.connection).destination(BUS_NAME).path(job_path(job));
            match object.build().await?.get_all(InterfaceName::from_static_str_unchecked(JOB_INTERFACE)).await {
                Err(fdo::Error::UnknownObject(message)) => Ok(Err(Fault::new(FaultKind::NoJob, message))),
                properties => Ok(Ok(properties?)),
            }
        };
        link.answer(CALL_TIMEOUT, read).await?
    }
}

/// Waits for a call that returns JSON, and parses that.
async fn json<T: DeserializeOwned>(link: &Link, call: impl Future<Output = zbus::Result<String>>) -> Result<T, Fault> {
    parse(&link.answer(CALL_TIMEOUT, call).await?)
}

/// Whether a request that may wait should be sent again after this fault.
fn is_worth_retrying(fault: &Fault, was_queued: bool) -> bool {
    fault.kind == FaultKind::Busy || (fault.kind == FaultKind::NoDaemon && was_queued)
}

/// Refuses text that D-Bus cannot carry.
fn refuse_nul(request: &Request) -> Result<(), Fault> {
    if request.layout().iter().flat_map(|it| it.document.iter().chain([&it.name])).any(|text| text.contains('\0')) {
        return Err(Fault::new(FaultKind::InvalidLayout, "the layout holds a NUL byte; save the file as UTF-8 text"));
    }
    Ok(())
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T, Fault> {
    let unreadable = |error| format!("cannot read the daemon's answer ({error}); use the migctl that came with it");
    serde_json::from_str(text).map_err(|error| Fault::new(FaultKind::NoDaemon, unreadable(error)))
}

#[async_trait]
impl Client for Remote {
    async fn status(&self) -> Result<Status, Fault> {
        let link = self.link().await?;
        json(&link, link.manager.status()).await
    }

    async fn usage(&self) -> Result<Usage, Fault> {
        let link = self.link().await?;
        json(&link, link.json_errors.usage()).await
    }

    async fn plan(&self, request: &Request) -> Result<Plan, Fault> {
        refuse_nul(request)?;
        let link = self.link().await?;
        if let Change::SelfTest(_) = request.change {
            let (gpus, options) = encode_selftest(request);
            return json(&link, link.json_errors.plan_self_test(gpus, options)).await;
        }
        let (layout, options) = encode_request(request);
        json(&link, link.json_errors.plan(layout, options)).await
    }

    async fn plan_each(&self, names: &[String], request: &Request) -> Result<Vec<CheckedLayout>, Fault> {
        refuse_nul(request)?;
        let link = self.link().await?;
        json(&link, link.json_errors.plan_each(names, encode_request(request).1)).await
    }

    async fn apply(&self, request: &Request) -> Result<u64, Fault> {
        refuse_nul(request)?;
        let path: OwnedObjectPath = match request.change {
            Change::SelfTest(_) => self.change("SelfTest", &encode_selftest(request)).await?,
            _ => self.change("Apply", &encode_request(request)).await?,
        };
        job_id(&path).ok_or_else(|| no_daemon(&format_args!("{path} is not a job")))
    }

    async fn follow(&self, job: u64, on_progress: &(dyn Fn(Progress) + Send + Sync)) -> Result<JobReport, Fault> {
        let mut last_answer = Instant::now();
        loop {
            // Subscribe before reading the properties, so that a job that ends between the two is not missed.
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
        let Some(job) = job else { return self.change("Cancel", &()).await };
        let (link, path) = (self.link().await?, format!("{JSON_ERRORS_JOBS_PATH}/{job}"));
        let object = Proxy::new(&link.connection, BUS_NAME, path, JOB_INTERFACE).await.map_err(to_fault)?;
        link.change(&object, "Cancel", &(), self.interactive, CALL_TIMEOUT).await
    }

    async fn wait(&self, timeout: Duration) -> Result<Status, Fault> {
        self.wait_for(false, timeout).await
    }

    async fn wait_serving(&self, timeout: Duration) -> Result<Status, Fault> {
        self.wait_for(true, timeout).await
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
        let link = self.link().await?;
        json(&link, link.manager.list_layouts()).await
    }

    async fn history(&self) -> Result<Vec<JobReport>, Fault> {
        let link = self.link().await?;
        json(&link, link.json_errors.history()).await
    }

    async fn forget(&self, gpus: &[GpuRef]) -> Result<(), Fault> {
        let gpus: Vec<String> = gpus.iter().map(ToString::to_string).collect();
        self.change("Forget", &(gpus,)).await
    }

    async fn follow_label(&self, node: &str, layout: &str) -> Result<(), Fault> {
        self.change("FollowLabel", &(node, layout)).await
    }

    async fn reset_failed(&self) -> Result<(), Fault> {
        self.change("ResetFailed", &()).await
    }

    async fn doctor(&self) -> Result<Vec<Finding>, Fault> {
        let link = self.link().await?;
        json(&link, link.manager.doctor()).await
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
                // After a restart of the daemon, the request is sent again and gets its old place.
                Err(fault) if is_worth_retrying(&fault, was_queued) && began.elapsed() < wait => {
                    tokio::time::sleep(RECHECK).await;
                    request.wait = if wait == FOREVER { wait } else { wait.saturating_sub(began.elapsed()) };
                }
                answer => return parse(&answer?),
            }
        }
    }

    async fn release(&self, lease: &str, force: bool) -> Result<(), Fault> {
        self.change(if force { "ForceRelease" } else { "Release" }, &lease).await
    }

    async fn extend(&self, lease: &str, duration: Duration) -> Result<Lease, Fault> {
        parse(&self.change::<_, String>("Extend", &(lease, in_usec(duration))).await?)
    }

    async fn confine_to_job(&self) -> Result<(), Fault> {
        self.change("ConfineToJob", &()).await
    }

    async fn accounting(&self, since_usec: u64, until_usec: Option<u64>) -> Result<Accounting, Fault> {
        let link = self.link().await?;
        json(&link, link.json_errors.accounting(since_usec, until_usec.map_or(0, |until| until.max(1)))).await
    }

    async fn leases(&self) -> Result<LeaseList, Fault> {
        let link = self.link().await?;
        json(&link, link.json_errors.list_leases()).await
    }

    async fn settings(&self) -> Result<Settings, Fault> {
        let link = self.link().await?;
        json(&link, link.json_errors.settings()).await
    }

    async fn running_version(&self) -> Result<String, Fault> {
        if self.address.is_none() && !self.is_running().await {
            return Err(no_daemon(&"it is not running"));
        }
        let link = self.link().await?;
        link.answer(PING_TIMEOUT, link.manager.version()).await
    }
}
