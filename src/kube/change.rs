//! An attempt: pause the operator's pods, wait for them, and run the daemon's job.

use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep_until};

use super::agent::Agent;
use super::cluster::Error;
use super::node::{Edit, STATE_LABEL};
use super::observed::Observed;
use super::pause;
use super::pods::Role;
use super::retry::Cure;
use super::verdict::{PENDING, Reason, Verdict};
use super::wish::Wish;
use crate::model::{Fault, FaultKind, HostState, JobReport, JobResult, Phase, Plan, RebootPolicy, Request, Status};

impl Agent<'_> {
    /// Starts the job, which the next pass follows.
    pub async fn change(
        &mut self,
        wish: &Wish,
        request: &Request,
        status: &Status,
        plan: &Plan,
    ) -> Result<Option<Verdict>, Error> {
        let mut request = request.clone();
        if plan.changes {
            // An earlier job under this same pause still owes the node its validation.
            self.write_pause(wish, self.pause().and_then(|pause| pause.after_job)).await?;
            let pausing = format!("pausing the GPU Operator's pods for layout {}", wish.name);
            self.publish(&Verdict::new(Reason::PausingClients, pausing)).await?;
            if let Some(pods) = self.await_clients(wish).await? {
                let waited = humantime::format_duration(self.options.pod_timeout);
                let message = format!("these pods did not stop within {waited}: {pods}");
                return Ok(Some(self.fail(Reason::PodsDidNotStop, message, Cure::Time)));
            }
            if self.api.pods.running(Role::Manager).is_some() || self.files.reload() {
                return Ok(None);
            }
            self.delete_validators(Role::Check).await?;
            // This write also proves that the API server is up and the request still stands.
            self.write_pause(wish, Some(status.last_job.as_ref().map_or(0, |job| job.id))).await?;
            self.observed = Observed::APPLYING;
            self.publish(&Verdict::new(Reason::Applying, format!("applying layout {}", wish.name))).await?;
        } else {
            // Nothing is paused, so the job may save the choice but must change no GPU.
            request.expect_plan = Some(plan.digest.clone());
        }
        Ok(self.start_job(&request).await)
    }

    /// Where nothing holds kubelet back, the operator's pods can start before the daemon's own job has made the
    /// instances, and would go on advertising what they found then. The next verdict resumes them.
    pub async fn restart_stale_clients(&mut self, wish: &Wish, status: &Status) -> Result<(), Error> {
        let is_new = |job: &&JobReport| job.driver_changes > 0 && self.checked_job.replace(job.id) != Some(job.id);
        let Some(job) = status.last_job.as_ref().filter(is_new) else { return Ok(()) };
        let began = SystemTime::UNIX_EPOCH + Duration::from_micros(job.started_usec);
        let phases = job.phase_seconds.range(..Phase::Verify).map(|(_, seconds)| seconds).sum();
        let changed = began + Duration::try_from_secs_f64(phases).unwrap_or_default();
        if self.stopping || self.pause().is_some() || !self.api.pods.has_client_older_than(changed) {
            return Ok(());
        }
        self.write_pause(wish, Some(job.id)).await?;
        let message = format!("restarting the GPU Operator's pods, which are older than layout {}", wish.name);
        self.publish(&Verdict::new(Reason::PausingClients, message)).await?;
        self.await_clients(wish).await.map(drop)
    }

    /// The Node is told first: once the host is going down, the bus or the network may be gone before any reply.
    pub async fn change_with_reboot(&mut self, request: &Request) -> Result<Option<Verdict>, Error> {
        self.publish(&self.rebooting()).await?;
        // A node always runs pods, so `if-idle` would mean never.
        Ok(self.start_job(&Request { reboot: Some(RebootPolicy::Always), ..request.clone() }).await)
    }

    /// Whether a job that was not allowed to reboot should be followed by one that is.
    pub fn reboot_may_help(&self, fault: &Fault, host: Option<HostState>) -> bool {
        let wants_reboot = match fault.kind {
            FaultKind::RebootRequired => true,
            // A host that has failed at boot has had its reboot.
            FaultKind::Mismatch => host != Some(HostState::Failed),
            _ => false,
        };
        let is_first_job = self.pause().is_some_and(|pause| !pause.rebooting && pause.time_left().is_some());
        self.options.with_reboot && wants_reboot && is_first_job
    }

    async fn start_job(&mut self, request: &Request) -> Option<Verdict> {
        match self.daemon.apply(request).await {
            Ok(job) => self.job = Some(job),
            Err(fault) if matches!(fault.kind, FaultKind::Busy | FaultKind::NoDaemon) => {
                return Some(self.waiting(Reason::Applying, fault.message));
            }
            Err(fault) => drop(self.failed_job(fault)),
        }
        None
    }

    /// Waits for our job. Its result is only noted: the next pass reads the GPUs again and publishes that.
    pub async fn conclude(&mut self, job: u64) {
        let report = self.daemon.follow(job).await;
        self.job = None;
        match report {
            Ok(report) if report.result == JobResult::Rebooting => {}
            Ok(report) if report.result.is_success() => {
                self.attempts.succeeded = true;
                self.attempts.just_succeeded = true;
            }
            Ok(report) => {
                let unexplained = || Fault::new(FaultKind::Degraded, format!("job {job} ended {}", report.result));
                let fault = report.fault().unwrap_or_else(unexplained);
                if !self.reboot_may_help(&fault, None) {
                    self.failed_job(fault);
                }
            }
            Err(fault) => tracing::warn!("lost sight of job {job}: {fault}"),
        }
    }

    pub fn failed_job(&mut self, fault: Fault) -> Verdict {
        match fault.kind {
            FaultKind::InUse => self.fail(Reason::ApplyFailed, fault.message, Cure::FreeGpu),
            FaultKind::RebootRequired if self.options.with_reboot => {
                self.fail(Reason::RebootRequired, fault.message, Cure::Time)
            }
            FaultKind::RebootRequired => {
                let message = format!("{fault}; reboot the node, or set WITH_REBOOT=true");
                self.fail(Reason::RebootRequired, message, Cure::Reboot)
            }
            _ => self.fail(Reason::ApplyFailed, fault.message, Cure::Time),
        }
    }

    pub fn fail(&mut self, reason: Reason, message: impl Into<String>, cure: Cure) -> Verdict {
        self.attempts.fail(Verdict::new(reason, message), cure, self.options.retry_interval)
    }

    async fn write_pause(&mut self, wish: &Wish, after_job: Option<u64>) -> Result<(), Error> {
        let edit = |node: &_| {
            let mut edit = Edit::default();
            edit.label(STATE_LABEL, Some(PENDING));
            pause::begin(node, &wish.digest, after_job, &mut edit);
            edit
        };
        self.api.node.edit(&edit).await
    }

    /// Returns the pods that outstayed the timeout. A new request ends the wait early.
    async fn await_clients(&mut self, wish: &Wish) -> Result<Option<String>, Error> {
        let deadline = Instant::now() + self.options.pod_timeout;
        let (node, watch) = (&mut self.api.node, &mut self.api.watch);
        let superseded = async {
            while node.known().request() == Some(&wish.name) {
                watch.differs_from(node.known()).await?;
                node.refresh().await?;
            }
            Err(Error::Superseded)
        };
        tokio::select! {
            gone = self.api.pods.gone(Role::Client) => gone?,
            error = superseded => return error,
            () = sleep_until(deadline) => {}
        }
        Ok(self.api.pods.running(Role::Client))
    }
}
