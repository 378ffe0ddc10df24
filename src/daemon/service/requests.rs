//! The calls that change something, and following the job that one of them starts.

use std::sync::Arc;

use tokio::sync::oneshot;
use tokio::time::timeout;

use super::handle::{ANSWER_TIMEOUT, Service};
use super::view::View;
use super::wakeup::Wakeup;
use crate::engine::{self, Engine};
use crate::model::{Fault, FaultKind, GpuRef, JobReport, JobResult, Progress, Remedy, Request, Requester, Viewer};

/// A job, as a client sees it.
pub enum JobView {
    Running(Progress),
    Ended(Arc<JobReport>),
}

impl Service {
    /// Starts a job, and returns its id. An error means that none began.
    pub async fn apply(&self, request: Request, by: Requester) -> Result<u64, Fault> {
        self.started().await;
        if self.view.borrow().job.is_some() {
            return Err(engine::busy());
        }
        let (accept, accepted) = oneshot::channel();
        let service = self.clone();
        let job = tokio::spawn(async move {
            service.changing(move |engine| engine.apply(&request, by, |id| _ = accept.send(id))).await
        });
        match accepted.await {
            Ok(id) => Ok(id),
            Err(_) => job.await.map_err(|_| engine::busy())?.map(|report| report.id),
        }
    }

    /// Finds a job. One that is no longer in memory is read from the history, under a permit of `viewer`.
    pub async fn job(&self, id: u64, viewer: &Viewer) -> Result<JobView, Fault> {
        let in_memory = |view: &View| {
            let ended = view.recent.iter().find(|report| report.id == id);
            let ended = ended.filter(|report| report.result != JobResult::RebootRequired).cloned();
            view.job.clone().filter(|job| job.id == id).map(JobView::Running).or(ended.map(JobView::Ended))
        };
        // A daemon that has just started may be about to take the job up again.
        let has_begun = |view: &View| view.booted || view.job.is_some();
        let _ = timeout(ANSWER_TIMEOUT, self.view.subscribe().wait_for(has_begun)).await;
        if let Some(job) = in_memory(&self.view.borrow()) {
            return Ok(job);
        }
        // A job that waits for a reboot can be withdrawn after it has ended, and only the history records that.
        let history = self.history(viewer).await.map(|served| served.answer).unwrap_or_default();
        let stored = history.into_iter().find(|report| report.id == id);
        let recent = self.view.borrow().recent.iter().find(|report| report.id == id).cloned();
        let report = recent.filter(|recent| stored.as_ref().is_none_or(|stored| stored.result == recent.result));
        let unknown = || Fault::new(FaultKind::NoJob, format!("there is no job {id}")).advise(Remedy::ListJobs);
        report.or(stored.map(Arc::new)).map(JobView::Ended).ok_or_else(unknown)
    }

    /// Waits for a job's end. Each of its steps has a deadline.
    pub async fn follow(&self, id: u64, on_progress: &(dyn Fn(Progress) + Send + Sync)) -> Result<JobReport, Fault> {
        let mut view = self.view.subscribe();
        loop {
            match self.job(id, &Viewer::Root).await? {
                JobView::Running(progress) => on_progress(progress),
                JobView::Ended(report) => return Ok(JobReport::clone(&report)),
            }
            let _ = view.changed().await;
        }
    }

    pub async fn cancel(&self, id: Option<u64>, by: Requester) -> Result<(), Fault> {
        self.edit(move |engine| engine.cancel(id, by)).await
    }

    pub async fn forget(&self, gpus: Vec<GpuRef>, by: Requester) -> Result<(), Fault> {
        self.started().await;
        self.edit(move |engine| engine.forget(&gpus, by)).await
    }

    pub async fn reset_failed(&self, by: Requester) -> Result<(), Fault> {
        self.started().await;
        self.edit(move |engine| engine.reset_failed(by)).await
    }

    /// Checks the settings, tells clients to look again, and starts a drift check. Nothing needs reloading, because
    /// every request reads the files.
    pub async fn reload(&self) -> Result<(), Fault> {
        self.view.send_modify(|view| view.generation += 1);
        self.wake(Wakeup::Check);
        self.blocking(Engine::settings).await.map(drop)
    }

    /// Waits until the daemon has finished starting. The bus may have started it for this very call, which must not
    /// then be refused as `Busy`.
    async fn started(&self) {
        let _ = timeout(ANSWER_TIMEOUT, self.view.subscribe().wait_for(|view| view.booted)).await;
    }

    /// Changes the stored state, and brings the properties up to date with it.
    async fn edit(&self, work: impl FnOnce(&Engine) -> Result<(), Fault> + Send + 'static) -> Result<(), Fault> {
        self.changing(work).await?;
        if self.view.borrow().job.is_none() {
            let _ = timeout(ANSWER_TIMEOUT, self.read()).await;
        }
        Ok(())
    }
}
