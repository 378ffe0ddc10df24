//! The calls that only read. Callers share each read of the GPUs, and need a permit for the rest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::time::timeout;

use super::handle::{ANSWER_TIMEOUT, Service};
use super::limits::{Permit, SMALL_REQUEST_BYTES, refusal};
use super::snapshot::{PendingSnapshot, Snapshot};
use super::view::View;
use super::wakeup::Wakeup;
use crate::engine::{Engine, Reading, WaitRole};
use crate::model::{
    Account, Accounting, CheckedLayout, ComputeInstance, Fault, FaultKind, Finding, HostState, JobReport, LayoutList,
    LeaseList, NameStatus, Observation, Phase, Plan, Request, Settings, Status, Usage, Viewer,
};

/// How long `wait` gives a job to start its clients. Without a limit it would deadlock with a client that waits for the
/// gate.
const CLIENTS_GRACE: Duration = Duration::from_secs(10);
/// The pause between two looks at the bound units while a caller waits for them.
const SERVING_POLL: Duration = Duration::from_millis(250);
/// How long a caller waits for a job's first read.
const FIRST_READ: Duration = Duration::from_secs(1);

/// An answer, with the permit under which it was computed. The permit is held until the answer is sent, which limits
/// the memory that unsent answers take.
pub struct Served<T> {
    pub answer: T,
    pub permit: Permit,
}

impl Service {
    pub async fn status(&self, viewer: &Viewer) -> Served<Status> {
        self.status_within(viewer, ANSWER_TIMEOUT).await
    }

    pub(crate) async fn status_within(&self, viewer: &Viewer, limit: Duration) -> Served<Status> {
        match self.snapshot(viewer, limit).await {
            Ok(snapshot) => self.show_to(viewer, snapshot.status.clone()).await,
            Err(slow) => {
                // The driver is slow, not missing, so answer from the last read and add a warning.
                let latest = self.view.borrow().latest.clone();
                let warning = format!("this is from an earlier read: {slow}");
                let Some(latest) = latest else { return self.serve(viewer, |engine| engine.status(&Err(slow))).await };
                let mut served = self.show_to(viewer, latest).await;
                served.answer.warnings.push(warning);
                served.answer.job.clone_from(&self.view.borrow().job);
                served.answer.state = self.view.borrow().state.unwrap_or(served.answer.state);
                served
            }
        }
    }

    pub async fn plan(&self, viewer: &Viewer, request: Request) -> Result<Served<Plan>, Fault> {
        self.preview(viewer, request, Engine::plan).await
    }

    pub async fn plan_each(
        &self,
        viewer: &Viewer,
        names: Vec<String>,
        request: Request,
    ) -> Result<Served<Vec<CheckedLayout>>, Fault> {
        self.preview(viewer, request, move |engine, request, gpus, viewer| {
            engine.plan_each(&names, request, gpus, viewer)
        })
        .await
    }

    /// Runs `plan` on a read of the GPUs. Another user's large document gives way to a job.
    async fn preview<T: Send + 'static>(
        &self,
        viewer: &Viewer,
        request: Request,
        plan: impl FnOnce(&Engine, &Request, &Observation, &Viewer) -> Result<T, Fault> + Send + 'static,
    ) -> Result<Served<T>, Fault> {
        let is_large = request.document().is_some_and(|text| text.len() > SMALL_REQUEST_BYTES);
        let gives_way = is_large && *viewer != Viewer::Root;
        let give_way = || match gives_way && self.view.borrow().is_job_at_work() {
            true => Err(refusal("a job is running and the document is large")),
            false => Ok(()),
        };
        give_way()?;
        let reading = self.reading(viewer).await?;
        let permit = self.limits.permit(viewer).await;
        if gives_way {
            self.blocking(Engine::await_announcement).await;
        }
        give_way()?;
        let viewer = viewer.clone();
        let plan =
            move |engine: &Engine| plan(engine, &request, reading.reading.as_ref().map_err(Fault::clone)?, &viewer);
        Ok(Served { answer: self.blocking(plan).await?, permit })
    }

    pub async fn layouts(&self, viewer: &Viewer) -> Served<LayoutList> {
        let snapshot = self.reading(viewer).await;
        let list = move |engine: &Engine| {
            let reading = reading_of(&snapshot);
            let mut list = engine.layouts(reading.as_ref().ok());
            list.warnings.extend(reading.err().map(|fault| format!("no generated layouts: {fault}")));
            list
        };
        self.serve(viewer, list).await
    }

    pub async fn doctor(&self, viewer: &Viewer) -> Served<Vec<Finding>> {
        let (snapshot, own) = (self.reading(viewer).await, viewer.clone());
        self.serve(viewer, move |engine| engine.doctor(&reading_of(&snapshot), &own)).await
    }

    pub async fn usage(&self, viewer: &Viewer) -> Result<Served<Usage>, Fault> {
        let measure = async { self.blocking(self.latest_usage.permit(viewer).await).await };
        let (mut usage, own) = (timeout(ANSWER_TIMEOUT, measure).await.map_err(|_| too_slow())??, viewer.clone());
        let redacted = move |engine: &Engine| {
            engine.redact_usage(&mut usage, &own);
            usage
        };
        Ok(self.serve(viewer, redacted).await)
    }

    pub async fn leases(&self, viewer: &Viewer, by: Option<Account>) -> Result<Served<LeaseList>, Fault> {
        let own = viewer.clone();
        let Served { answer, permit } = self.serve(viewer, move |engine| engine.leases(by.as_ref(), &own, None)).await;
        Ok(Served { answer: answer?, permit })
    }

    pub async fn accounting(
        &self,
        viewer: &Viewer,
        since: u64,
        until: Option<u64>,
    ) -> Result<Served<Accounting>, Fault> {
        let Served { answer, permit } = self.serve(viewer, move |engine| engine.accounting(since, until)).await;
        Ok(Served { answer: answer?, permit })
    }

    pub async fn history(&self, viewer: &Viewer) -> Result<Served<Vec<JobReport>>, Fault> {
        let Served { answer, permit } = self.serve(viewer, Engine::history).await;
        Ok(Served { answer: answer?, permit })
    }

    pub async fn settings(&self, viewer: &Viewer) -> Result<Served<Settings>, Fault> {
        let Served { answer, permit } = self.serve(viewer, Engine::settings).await;
        Ok(Served { answer: answer?, permit })
    }

    /// Returns the status, once this boot's layout has been dealt with and no job is changing a GPU. If the job is
    /// itself waiting for the caller's unit, the answer comes at once, to avoid a deadlock.
    pub async fn wait(&self, viewer: &Viewer, pid: Option<u32>, limit: Duration) -> Served<Status> {
        let began = Instant::now();
        let left = || limit.saturating_sub(began.elapsed());
        let mut view = self.view.subscribe();
        let was_idle = view.borrow().is_layout_final() && view.borrow().job.is_none();
        let wait_role = match pid {
            Some(pid) => self.serve(viewer, move |engine| engine.wait_role(pid)).await.answer,
            None => WaitRole::Bystander,
        };
        if wait_role == WaitRole::Awaited {
            let snapshot = self.reading(viewer).await;
            let status = self.blocking(move |engine| engine.status_at_rest(&reading_of(&snapshot))).await;
            return self.show_to(viewer, status.into()).await;
        }
        let is_due = |view: &View| view.is_layout_final() || (wait_role == WaitRole::Client && view.gpus_final);
        if timeout(limit, view.wait_for(is_due)).await.is_err() {
            let mut served = self.status(viewer).await;
            served.answer.state = HostState::Applying;
            return served;
        }
        if wait_role != WaitRole::Client {
            let _ = timeout(CLIENTS_GRACE.min(left()), view.wait_for(|view| view.job.is_none())).await;
        }
        if wait_role == WaitRole::Gate && self.blocking(Engine::has_nothing_to_watch).await {
            return self.serve(viewer, Engine::status_unread).await;
        }
        // A read that was made during the wait is fresh enough, and a new one could take a minute on a cold driver.
        let latest = view.borrow().latest.clone();
        match latest {
            Some(status) if !was_idle && view.borrow().job.is_none() && status.driver_version.is_some() => {
                self.show_to(viewer, status).await
            }
            _ => self.status_within(viewer, left().max(ANSWER_TIMEOUT)).await,
        }
    }

    /// Like `wait`, and then also until every enabled bound unit is up on its instance.
    pub async fn wait_serving(&self, viewer: &Viewer, pid: Option<u32>, limit: Duration) -> Served<Status> {
        let began = Instant::now();
        drop(self.wait(viewer, pid, limit).await);
        let is_serving = loop {
            // A job that has yet to commit may still stop a service, or roll it back.
            let is_settled = self.view.borrow().job.as_ref().is_none_or(|job| job.phase >= Phase::StartClients);
            let is_serving = is_settled && self.serve(viewer, Engine::is_serving).await.answer;
            if is_serving || began.elapsed() >= limit {
                break is_serving;
            }
            tokio::time::sleep(SERVING_POLL).await;
        };
        let mut served = self.status(viewer).await;
        served.answer.serving = Some(is_serving);
        served
    }

    /// Starts a read of the GPUs, or joins the one under way. The read updates the view even if every caller stops
    /// waiting.
    pub(crate) fn read(&self) -> PendingSnapshot {
        let start = || {
            let service = self.clone();
            let task = tokio::task::spawn_blocking(move || service.take_snapshot());
            task.map(|taken| taken.unwrap_or_else(|_| std::process::abort())).boxed().shared()
        };
        self.snapshots.slots().pending.get_or_insert_with(start).clone()
    }

    /// A snapshot for `viewer`: fresh for root, and recent for anyone else. The error is that the driver is too slow.
    async fn snapshot(&self, viewer: &Viewer, limit: Duration) -> Result<Arc<Snapshot>, Fault> {
        if *viewer != Viewer::Root
            && let Some(recent) = self.recent_snapshot(viewer).await
        {
            return Ok(recent);
        }
        let generation = self.view.borrow().generation;
        let read = async {
            // A read that was under way may have begun before the caller's own lease did.
            let joined = self.read().await;
            if joined.stamp.0 < generation { self.read().await } else { joined }
        };
        timeout(limit, read).await.map_err(|_| too_slow())
    }

    async fn recent_snapshot(&self, viewer: &Viewer) -> Option<Arc<Snapshot>> {
        if self.view.borrow().is_job_at_work() {
            let mid_job = self.snapshots.slots().mid_job.clone();
            return mid_job.filter(|snapshot| snapshot.is_recent_in(&self.view.borrow()));
        }
        let latest = self.snapshots.slots().latest.clone().filter(|latest| latest.is_recent())?;
        let jobs = self.serve(viewer, Engine::job_stamp).await.answer;
        (latest.stamp == (self.view.borrow().generation, jobs)).then_some(latest)
    }

    /// A snapshot to plan from. If a job has begun but has not read the GPUs yet, this waits briefly for that read.
    async fn reading(&self, viewer: &Viewer) -> Result<Arc<Snapshot>, Fault> {
        let began = Instant::now();
        loop {
            let snapshot = self.snapshot(viewer, ANSWER_TIMEOUT).await?;
            if !is_busy(&snapshot.reading) || began.elapsed() > FIRST_READ {
                return Ok(snapshot);
            }
            let _ = timeout(Duration::from_millis(20), self.view.subscribe().changed()).await;
        }
    }

    fn take_snapshot(&self) -> Arc<Snapshot> {
        let engine = &self.engine;
        let stamp = || (self.view.borrow().generation, engine.job_stamp());
        if self.view.borrow().is_supervised && self.view.borrow().job.is_none() {
            if engine.has_unsaved_state() {
                let _ = engine.save_unsaved_state();
            }
            let _ = engine.clear_mended_failure();
        }
        let was_at_work = self.view.borrow().is_job_at_work();
        let (mut before, began) = (stamp(), Instant::now());
        let mut reading = engine.read();
        let took = began.elapsed();
        if self.view.borrow().is_supervised && self.view.borrow().job.is_none() {
            let _ = engine.tend_names(&reading);
        }
        let mut status = engine.status(&reading);
        if stamp() != before {
            // A job began or ended meanwhile, so the read may be of another layout than the stored one.
            before = stamp();
            reading = engine.read();
            status = engine.status(&reading);
        }
        let status = Arc::new(status);
        let is_current = |view: &View| view.generation == before.0 && view.job.is_none() && status.job.is_none();
        let mut generation = before.0;
        let was_busy = self.view.borrow().latest.as_deref().map(busy_devices);
        let is_new = self.view.send_if_modified(|view| {
            let is_new = is_current(view) && view.show(status.clone());
            generation += u64::from(is_new);
            is_new
        });
        if is_new {
            self.tell_supervisor(&reading, &status);
        } else if status.job.is_none() && was_busy != Some(busy_devices(&status)) {
            self.wake(Wakeup::Publish(status.clone()));
        }
        let snapshot =
            Arc::new(Snapshot { reading, status, taken: Instant::now(), took, stamp: (generation, before.1) });
        let mut slots = self.snapshots.slots();
        slots.pending = None;
        match (is_busy(&snapshot.reading), was_at_work) {
            (true, _) => {}
            (false, true) => slots.mid_job = Some(snapshot.clone()),
            (false, false) => (slots.latest, slots.mid_job) = (Some(snapshot.clone()), None),
        }
        snapshot
    }

    fn tell_supervisor(&self, reading: &Reading, status: &Arc<Status>) {
        match reading {
            Ok(observation) => self.wake(Wakeup::DriverSeen(Some(observation.driver_version.clone()))),
            Err(fault) if fault.kind == FaultKind::NoDriver => self.wake(Wakeup::DriverSeen(None)),
            Err(_) => {}
        }
        if self.engine.has_interrupted_job() {
            self.wake(Wakeup::Check);
        }
        self.wake(Wakeup::Publish(status.clone()));
    }

    async fn show_to(&self, viewer: &Viewer, status: Arc<Status>) -> Served<Status> {
        let own = viewer.clone();
        let redacted = move |engine: &Engine| {
            let mut status = Arc::unwrap_or_clone(status);
            engine.redact(&mut status, &own);
            status
        };
        self.serve(viewer, redacted).await
    }

    async fn serve<T: Send + 'static>(
        &self,
        viewer: &Viewer,
        work: impl FnOnce(&Engine) -> T + Send + 'static,
    ) -> Served<T> {
        let permit = self.limits.permit(viewer).await;
        Served { answer: self.blocking(work).await, permit }
    }
}

fn reading_of(snapshot: &Result<Arc<Snapshot>, Fault>) -> Reading {
    snapshot.as_ref().map_err(Fault::clone)?.reading.clone()
}

/// Whether each MIG device is held, and how the bound units stand. The metrics show both.
fn busy_devices(status: &Status) -> (Vec<bool>, Vec<NameStatus>) {
    let instances = status.gpus.iter().flat_map(|each| &each.gpu.mig).flat_map(|mig| &mig.instances);
    (instances.flat_map(|instance| &instance.compute).map(ComputeInstance::is_held).collect(), status.names.clone())
}

fn is_busy(reading: &Reading) -> bool {
    reading.as_ref().is_err_and(|fault| fault.kind == FaultKind::Busy)
}

fn too_slow() -> Fault {
    Fault::new(FaultKind::NoDriver, "the driver is slow to answer; try again, and look for Xid errors in `dmesg`")
}
