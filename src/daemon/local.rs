//! The client of an engine in the same process: `--direct` and `--simulate`.

use std::time::Duration;

use async_trait::async_trait;

use super::service::Service;
use crate::api::Client;
use crate::engine::Parts;
use crate::model::{
    Device, Fault, Finding, HostState, JobReport, LayoutList, Plan, Progress, RebootPolicy, Request, Status,
};

/// Another process's job sends no signal here.
const POLL: Duration = Duration::from_millis(250);
/// Every driver call has its own deadline, and no bus limits this caller.
const PATIENCE: Duration = Duration::from_secs(3600);

pub struct Local(Service);

impl Local {
    pub fn new(parts: Parts) -> Self {
        let service = Service::new(parts);
        service.view.send_modify(|view| view.booted = true);
        Self(service)
    }
}

/// With no daemon to finish the job, only an explicit option allows a reboot.
fn without_default_reboot(request: &Request) -> Request {
    Request { reboot: request.reboot.or(Some(RebootPolicy::Never)), ..request.clone() }
}

#[async_trait]
impl Client for Local {
    async fn status(&self) -> Result<Status, Fault> {
        Ok(self.0.status_within(PATIENCE).await)
    }

    async fn plan(&self, request: &Request) -> Result<Plan, Fault> {
        let request = without_default_reboot(request);
        self.0.blocking(move |engine| engine.plan(&request, &engine.read()?)).await
    }

    async fn apply(&self, request: &Request) -> Result<u64, Fault> {
        let caller = format!("uid {}, with no daemon", rustix::process::getuid().as_raw());
        self.0.apply(without_default_reboot(request), caller).await
    }

    async fn follow(&self, job: u64, on_progress: &(dyn Fn(Progress) + Send + Sync)) -> Result<JobReport, Fault> {
        self.0.follow(job, on_progress).await
    }

    async fn cancel(&self, job: Option<u64>) -> Result<(), Fault> {
        self.0.cancel(job).await
    }

    async fn wait(&self, timeout: Duration) -> Result<Status, Fault> {
        let began = tokio::time::Instant::now();
        loop {
            let status = self.status().await?;
            if status.state != HostState::Applying || began.elapsed() >= timeout {
                return Ok(status);
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn changed(&self) -> Result<(), Fault> {
        let _ = self.0.view.subscribe().changed().await;
        Ok(())
    }

    async fn layouts(&self) -> Result<LayoutList, Fault> {
        Ok(self.0.layouts().await)
    }

    async fn history(&self) -> Result<Vec<JobReport>, Fault> {
        self.0.history().await
    }

    async fn forget(&self, gpus: &[Device]) -> Result<(), Fault> {
        self.0.forget(gpus.to_vec()).await
    }

    async fn reset_failed(&self) -> Result<(), Fault> {
        self.0.reset_failed().await
    }

    async fn doctor(&self) -> Result<Vec<Finding>, Fault> {
        Ok(self.0.blocking(|engine| engine.doctor(&engine.read())).await)
    }
}
