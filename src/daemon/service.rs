//! The blocking engine behind calls that never block.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::sync::{Mutex, RwLock, broadcast, mpsc, oneshot, watch};
use tokio::time::timeout;

use super::supervise::Prompt;
use super::view::View;
use crate::engine::{self, Engine, Event, Parts, Reading};
use crate::model::{
    Device, Fault, FaultKind, Finding, HostState, JobReport, JobResult, LayoutList, Plan, Progress, Request, Status,
};

/// Under the 25 s after which most D-Bus clients give up.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

/// How long `wait` lets a job start its clients. Unbounded, it could deadlock with one that waits for the gate.
const CLIENTS_GRACE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Service(Arc<Inner>);

pub struct Inner {
    pub(super) engine: Engine,
    pub(super) view: watch::Sender<View>,
    pub(super) finished: broadcast::Sender<(u64, JobResult)>,
    pub(super) prompted: Mutex<mpsc::Receiver<Prompt>>,
    prompts: mpsc::Sender<Prompt>,
    reading: Mutex<Option<Shared<BoxFuture<'static, Arc<Reading>>>>>,
    /// Read by whatever may change something, so that a stop can wait for it all.
    at_work: RwLock<()>,
}

impl std::ops::Deref for Service {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        &self.0
    }
}

pub enum JobState {
    Running(Progress),
    Ended(Arc<JobReport>),
}

impl Service {
    pub fn new(parts: Parts) -> Self {
        let view = watch::Sender::new(View::default());
        let finished = broadcast::Sender::new(64);
        let (prompts, prompted) = mpsc::channel(16);
        let observer = {
            let (view, finished, prompts) = (view.clone(), finished.clone(), prompts.clone());
            move |event: Event| {
                let end = match &event {
                    Event::Finished(report, _) => Some((report.id, report.result)),
                    _ => None,
                };
                view.send_modify(|view| view.take(event));
                if let Some(end) = end {
                    let _ = finished.send(end);
                    let _ = prompts.try_send(Prompt::Reschedule);
                }
            }
        };
        let engine = Engine::new(parts, Box::new(observer));
        let (prompted, reading, at_work) = (prompted.into(), Mutex::default(), RwLock::default());
        Self(Arc::new(Inner { engine, view, finished, prompts, prompted, reading, at_work }))
    }

    /// A full queue already holds prompts enough.
    pub fn prompt(&self, prompt: Prompt) {
        let _ = self.prompts.try_send(prompt);
    }

    /// A panic ends the process, so that the restart recovers the job from its intent.
    pub(super) async fn blocking<T: Send + 'static>(&self, work: impl FnOnce(&Engine) -> T + Send + 'static) -> T {
        let service = self.clone();
        tokio::task::spawn_blocking(move || work(&service.engine)).await.unwrap_or_else(|_| std::process::abort())
    }

    pub(super) async fn changing<T: Send + 'static>(&self, work: impl FnOnce(&Engine) -> T + Send + 'static) -> T {
        let _at_work = self.at_work.try_read();
        self.blocking(work).await
    }

    /// Returns whether a job has only just ended. Each of its steps has a deadline.
    pub(super) async fn stop(&self) -> bool {
        let had_job = self.view.borrow().job.is_some() || self.view.borrow().rebooting;
        self.engine.stop();
        self.view.send_modify(|view| view.stopping = true);
        drop(self.at_work.write().await);
        had_job
    }

    /// Callers that arrive during a read share it.
    async fn read(&self, limit: Duration) -> Result<Arc<Reading>, Fault> {
        let shared = {
            let mut current = self.reading.lock().await;
            let service = self.clone();
            let read = async move {
                let reading = service.blocking(Engine::read).await;
                *service.reading.lock().await = None;
                Arc::new(reading)
            };
            let start =
                || tokio::spawn(read).map(|read| read.unwrap_or_else(|_| std::process::abort())).boxed().shared();
            current.get_or_insert_with(start).clone()
        };
        let silent = "the driver is slow to answer; try again, and look for Xid errors in `dmesg`";
        timeout(limit, shared).await.map_err(|_| Fault::new(FaultKind::NoDriver, silent))
    }

    /// A job that has yet to make its first read has nothing to share.
    async fn read_when_free(&self) -> Arc<Reading> {
        let began = tokio::time::Instant::now();
        loop {
            let reading = self.read(ANSWER_TIMEOUT).await.unwrap_or_else(|fault| Arc::new(Err(fault)));
            let is_busy = matches!(&*reading, Err(fault) if fault.kind == FaultKind::Busy);
            if !is_busy || began.elapsed() > Duration::from_secs(1) {
                return reading;
            }
            let _ = timeout(Duration::from_millis(20), self.view.subscribe().changed()).await;
        }
    }

    pub(super) async fn status_within(&self, limit: Duration) -> Status {
        let generation = self.view.borrow().generation;
        let reading = match self.read(limit).await {
            Ok(reading) => reading,
            Err(fault) => return self.blocking(|engine| engine.status(&Err(fault))).await,
        };
        let service = self.clone();
        self.blocking(move |engine| {
            let status = engine.status(&reading);
            // A job that ran meanwhile knows better.
            let is_current = |view: &View| view.generation == generation && view.job.is_none() && status.job.is_none();
            if service.view.send_if_modified(|view| is_current(view) && view.show(&status)) {
                match &*reading {
                    Ok(observation) => service.prompt(Prompt::DriverSeen(Some(observation.driver_version.clone()))),
                    Err(fault) if fault.kind == FaultKind::NoDriver => service.prompt(Prompt::DriverSeen(None)),
                    Err(_) => {}
                }
                if engine.interrupted_job().is_some() {
                    service.prompt(Prompt::Check);
                }
                service.prompt(Prompt::Publish(Box::new(status.clone())));
            }
            status
        })
        .await
    }

    pub async fn status(&self) -> Status {
        self.status_within(ANSWER_TIMEOUT).await
    }

    pub async fn plan(&self, request: Request) -> Result<Plan, Fault> {
        let reading = self.read_when_free().await;
        self.blocking(move |engine| engine.plan(&request, reading.as_ref().as_ref().map_err(Fault::clone)?)).await
    }

    pub async fn layouts(&self) -> LayoutList {
        let reading = self.read_when_free().await;
        self.blocking(move |engine| {
            let mut list = engine.layouts(reading.as_ref().as_ref().ok());
            list.warnings.extend(reading.as_ref().as_ref().err().map(|fault| format!("no generated layouts: {fault}")));
            list
        })
        .await
    }

    pub async fn doctor(&self) -> Vec<Finding> {
        let reading = self.read_when_free().await;
        self.blocking(move |engine| engine.doctor(&reading)).await
    }

    pub async fn history(&self) -> Result<Vec<JobReport>, Fault> {
        self.blocking(Engine::history).await
    }

    /// A call may be what started the daemon, and must not be refused for the start-up that it caused.
    async fn started(&self) {
        let _ = timeout(ANSWER_TIMEOUT, self.view.subscribe().wait_for(|view| view.booted)).await;
    }

    pub async fn apply(&self, request: Request, requested_by: String) -> Result<u64, Fault> {
        self.started().await;
        if self.view.borrow().job.is_some() {
            return Err(engine::busy());
        }
        let (accept, accepted) = oneshot::channel();
        let service = self.clone();
        let job = tokio::spawn(async move {
            service.changing(move |engine| engine.apply(&request, &requested_by, |id| _ = accept.send(id))).await
        });
        match accepted.await {
            Ok(id) => Ok(id),
            Err(_) => job.await.map_err(|_| engine::busy())?.map(|report| report.id),
        }
    }

    pub async fn job(&self, id: u64) -> Result<JobState, Fault> {
        let in_memory = |view: &View| {
            let ended = view.recent.iter().find(|report| report.id == id);
            let ended = ended.filter(|report| report.result != JobResult::RebootRequired).cloned();
            view.job.clone().filter(|job| job.id == id).map(JobState::Running).or(ended.map(JobState::Ended))
        };
        // A daemon that has just started may be about to take the job up again.
        let has_begun = |view: &View| view.booted || view.job.is_some();
        let _ = timeout(ANSWER_TIMEOUT, self.view.subscribe().wait_for(has_begun)).await;
        if let Some(state) = in_memory(&self.view.borrow()) {
            return Ok(state);
        }
        // A parked job can be withdrawn after its end, and only the history knows.
        let stored = self.history().await.unwrap_or_default().into_iter().find(|report| report.id == id);
        let recent = self.view.borrow().recent.iter().find(|report| report.id == id).cloned();
        let report = recent.filter(|recent| stored.as_ref().is_none_or(|stored| stored.result == recent.result));
        let unknown =
            || Fault::new(FaultKind::NoJob, format!("there is no job {id}; `migctl history` lists the last ones"));
        report.or(stored.map(Arc::new)).map(JobState::Ended).ok_or_else(unknown)
    }

    pub async fn follow(&self, id: u64, on_progress: &(dyn Fn(Progress) + Send + Sync)) -> Result<JobReport, Fault> {
        let mut view = self.view.subscribe();
        loop {
            match self.job(id).await? {
                JobState::Running(progress) => on_progress(progress),
                JobState::Ended(report) => return Ok(JobReport::clone(&report)),
            }
            let _ = view.changed().await;
        }
    }

    pub async fn wait(&self, limit: Duration) -> Status {
        let began = tokio::time::Instant::now();
        let left = || limit.saturating_sub(began.elapsed());
        let mut view = self.view.subscribe();
        let is_idle = view.borrow().is_settled() && view.borrow().job.is_none();
        if timeout(limit, view.wait_for(View::is_settled)).await.is_err() {
            return Status { state: HostState::Applying, ..self.status().await };
        }
        let settled = view.borrow().settled.clone();
        let _ = timeout(CLIENTS_GRACE.min(left()), view.wait_for(|view| view.job.is_none())).await;
        // The job's own readback is as fresh as a new one, and a cold driver can take a minute to start.
        let outcome = view.borrow().settled.clone().or(settled).filter(|_| !is_idle);
        match outcome {
            Some(status) => Status::clone(&status),
            None => self.status_within(left().max(ANSWER_TIMEOUT)).await,
        }
    }

    async fn upkeep(&self, work: impl FnOnce(&Engine) -> Result<(), Fault> + Send + 'static) -> Result<(), Fault> {
        self.changing(work).await?;
        self.status().await;
        Ok(())
    }

    pub async fn cancel(&self, id: Option<u64>) -> Result<(), Fault> {
        self.upkeep(move |engine| engine.cancel(id)).await
    }

    pub async fn forget(&self, gpus: Vec<Device>) -> Result<(), Fault> {
        self.started().await;
        self.upkeep(move |engine| engine.forget(&gpus)).await
    }

    pub async fn reset_failed(&self) -> Result<(), Fault> {
        self.started().await;
        self.upkeep(Engine::reset_failed).await
    }

    /// Every request reads the files afresh, so this only checks them and wakes whatever depends on them.
    pub async fn reload(&self) -> Result<(), Fault> {
        self.view.send_modify(|view| view.generation += 1);
        self.prompt(Prompt::Check);
        self.blocking(Engine::check_settings).await
    }
}
