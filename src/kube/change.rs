//! An attempt: take a slot, cordon the node, pause the GPUs' clients, and run the daemon's job.

use tokio::time::{Instant, sleep, sleep_until};

use super::agent::{Agent, Waits};
use super::allocations::Allocations;
use super::cluster::Error;
use super::cordon::Cordon;
use super::node::{Edit, Node, STATE_LABEL};
use super::observed::Observed;
use super::pause;
use super::pod::Role;
use super::pods::summary;
use super::proposal::Proposal;
use super::retry::{Cure, backoff};
use super::rollout::{FAILURE, ROLLOUT_LABEL, Turn};
use super::target::Target;
use super::verdict::{PENDING, Reason, Verdict};
use crate::model::{Fault, FaultKind, JobReport, JobResult, RebootPolicy, Request, Status};

/// How often the delay between two looks for a free slot doubles: to 80 s by default.
const SLOT_DOUBLINGS: u32 = 3;

impl Agent<'_> {
    /// Takes the next step of a change. The last starts the job, which the next pass follows.
    pub async fn change(
        &mut self,
        target: &Target,
        status: &Status,
        proposal: &Proposal,
    ) -> Result<Option<Verdict>, Error> {
        if !proposal.plan.changes {
            // Nothing is paused, so the job may save the choice but must change no GPU.
            let expect_plan = Some(proposal.plan.digest.clone());
            return Ok(self.start_job(&Request { expect_plan, ..proposal.request.clone() }).await);
        }
        if let Some(verdict) = self.await_turn(target, proposal).await? {
            return Ok(Some(verdict));
        }
        let is_paused = self.pause().is_some() && self.api.pods.running(Role::Client).is_none();
        if !(is_paused && self.is_closed() && proposal.allocations.arriving.is_empty()) {
            // Until the plugin has gone a pod can still get a device, so the next pass plans again.
            let message = format!("pausing the GPU Operator's pods for layout {}", target.name);
            let after_job = self.pause().and_then(|pause| pause.after_job);
            return self.pause_clients(&target.files_digest, after_job, &proposal.allocations, message).await;
        }
        self.delete_pods(Role::Check).await?;
        self.observed = Observed::APPLYING;
        // This write also proves that the API server is up and the request still stands.
        self.write_pause(&target.files_digest, Some(status.last_job.as_ref().map_or(0, |job| job.id))).await?;
        if pause::driver_upgrade(self.api.node.known()).is_some() {
            return Ok(None);
        }
        self.publish(&Verdict::new(Reason::Applying, format!("applying layout {}", target.name))).await?;
        Ok(self.start_job(&proposal.request).await)
    }

    /// Takes a slot in the rollout, or gives the verdict that waits for one.
    pub async fn await_turn(&mut self, target: &Target, proposal: &Proposal) -> Result<Option<Verdict>, Error> {
        // A new node, and one that only gets its saved layout back, take nothing out of service.
        if self.api.node.known().has_startup_taint || !proposal.plan.saves {
            return Ok(None);
        }
        let (name, namespace) = (&target.name, self.options.namespace());
        let verdict = match self.api.rollout.take_turn(&target.layout_digest).await? {
            Turn::Go => return Ok(None),
            Turn::Wait => {
                let limit = self.options.max_changing;
                Verdict::new(
                    Reason::WaitingForSlot,
                    format!("layout {name} waits its turn; {limit} may change at once"),
                )
            }
            Turn::Halted(nodes) => Verdict::new(
                Reason::RolloutHalted,
                format!(
                    "the rollout of layout {name} has halted, because it failed on {}; mend those nodes or the layout, \
                     or go on regardless with `kubectl -n {namespace} delete lease -l {ROLLOUT_LABEL}={FAILURE}`",
                    summary(nodes).unwrap_or_default()
                ),
            ),
        };
        // Polling at random times costs a fleet less than a watch, which would wake every node for each free slot.
        let delay = backoff(self.options.retry_interval, self.attempts.slot_misses.min(SLOT_DOUBLINGS));
        self.attempts.slot_misses = self.attempts.slot_misses.saturating_add(1);
        Ok(Some(verdict.retry_in(delay.mul_f64(0.5 + fastrand::f64()))))
    }

    /// Whether the node is cordoned, and every pod that was on its way has been listed.
    fn is_closed(&self) -> bool {
        self.waits.cordon_settled && Cordon::is_in_force(self.api.node.known())
    }

    /// Cordons the node under a verdict, and lists the late arrivals. Says whether there was anything to do.
    pub async fn close_node(&mut self, verdict: &Verdict) -> Result<bool, Error> {
        if self.is_closed() {
            return Ok(false);
        }
        self.waits = Waits::default();
        let (has_plugin, observed) = (self.api.pods.has_plugin(), &self.observed);
        let cordon = |node: &Node, edit: &mut Edit| {
            observed.write(node, edit);
            edit.label(STATE_LABEL, node.request().map(|_| PENDING));
            Cordon::set(node, has_plugin || !node.allocatable.is_empty(), edit);
        };
        self.api.node.edit(&cordon).await?;
        self.publish(verdict).await?;
        // The scheduler sees the cordon a little later, and binds a pod some time after it has chosen the node.
        if self.cordon().is_some_and(|cordon| cordon.plugin) {
            sleep(self.options.cordon_delay).await;
            self.api.node.refresh().await?;
            self.api.pods.refresh().await?;
        }
        self.waits.cordon_settled = true;
        Ok(true)
    }

    /// Takes the next step towards a cordoned node on which no client of the GPUs runs.
    pub async fn pause_clients(
        &mut self,
        request: &str,
        after_job: Option<u64>,
        allocations: &Allocations,
        message: String,
    ) -> Result<Option<Verdict>, Error> {
        let pausing = Verdict::new(Reason::PausingClients, message);
        if self.close_node(&pausing).await? {
            return Ok(None);
        }
        let waited = humantime::format_duration(self.options.pod_timeout);
        // kubelet rejects a pod for good if the plugin is away at its admission.
        if let Some(pods) = summary(allocations.arriving.iter().cloned()) {
            if self.waits.arrivals.get_or_insert_with(Instant::now).elapsed() < self.options.pod_timeout {
                return Ok(Some(pausing.retry_in(self.poll_interval())));
            }
            let message = format!("kubelet neither admitted nor rejected these pods within {waited}: {pods}");
            return Ok(Some(self.fail(Reason::PodsDidNotStop, message, Cure::Time)));
        }
        self.waits.arrivals = None;
        self.write_pause(request, after_job).await?;
        self.publish(&pausing).await?;
        Ok(self.await_clients().await?.map(|pods| {
            self.fail(Reason::PodsDidNotStop, format!("these pods did not stop within {waited}: {pods}"), Cure::Time)
        }))
    }

    /// Starts a job that may reboot. The Node is told first: once the host is going down, the bus or the network
    /// may be gone before any reply.
    pub async fn change_with_reboot(&mut self, proposal: &Proposal) -> Result<Option<Verdict>, Error> {
        self.api.rollout.extend_for_reboot().await?;
        self.publish(&self.rebooting()).await?;
        // A node always runs pods, so `if-idle` would mean never.
        Ok(self.start_job(&Request { reboot: Some(RebootPolicy::Always), ..proposal.request.clone() }).await)
    }

    /// Whether a job that was not allowed to reboot should be followed by one that is.
    pub fn may_reboot_after(&self, job: &JobReport) -> bool {
        // An older daemon says it only through the result.
        let helps = job.reboot_helps || job.result == JobResult::RebootRequired;
        let is_first_job = self.pause().is_some_and(|pause| !pause.rebooting && pause.time_left().is_some());
        self.options.with_reboot && helps && is_first_job
    }

    async fn start_job(&mut self, request: &Request) -> Option<Verdict> {
        match self.daemon.apply(request).await {
            Ok(job) => self.job = Some(job),
            Err(fault) if matches!(fault.kind, FaultKind::Busy | FaultKind::NoDaemon | FaultKind::PlanChanged) => {
                return Some(self.waiting(Reason::Applying, fault.message));
            }
            Err(fault) => drop(self.failed_job(fault)),
        }
        None
    }

    /// Waits for our job. Its result is only noted: the next pass reads the GPUs again and publishes that.
    pub async fn conclude(&mut self, job: u64) {
        let (node, watch) = (&mut self.api.node, &mut self.api.watch);
        // The job has to be followed whatever the API server does, so an error only ends this guard.
        let keep_cordon = async {
            while watch.differs_from(node.known()).await.is_ok() && node.refresh().await.is_ok() {
                let _ = node.edit(&Cordon::keep).await;
            }
            std::future::pending().await
        };
        let report = tokio::select! {
            report = self.daemon.follow(job) => report,
            never = keep_cordon => never,
        };
        self.job = None;
        match report {
            Ok(report) if report.result == JobResult::Rebooting => {}
            Ok(report) if report.result.is_success() => {
                self.monitor.update(|health| health.jobs_succeeded = health.jobs_succeeded.saturating_add(1));
                self.attempts.succeeded = true;
                self.attempts.just_succeeded = true;
            }
            Ok(report) => {
                self.monitor.update(|health| health.jobs_failed = health.jobs_failed.saturating_add(1));
                let unexplained = || Fault::new(FaultKind::Degraded, format!("job {job} ended {}", report.result));
                if !self.may_reboot_after(&report) {
                    self.failed_job(report.fault().unwrap_or_else(unexplained));
                }
            }
            Err(fault) => tracing::warn!("lost sight of job {job}: {fault}"),
        }
    }

    /// Notes a job's fault as a failed attempt.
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

    /// Notes a failed attempt.
    pub fn fail(&mut self, reason: Reason, message: impl Into<String>, cure: Cure) -> Verdict {
        self.attempts.fail(Verdict::new(reason, message), cure, self.options.retry_interval)
    }

    async fn write_pause(&mut self, request: &str, after_job: Option<u64>) -> Result<(), Error> {
        let observed = &self.observed;
        let begin = |node: &Node, edit: &mut Edit| {
            observed.write(node, edit);
            edit.label(STATE_LABEL, node.request().map(|_| PENDING));
            pause::begin(node, request, after_job, edit);
        };
        self.api.node.edit(&begin).await
    }

    /// Waits for the paused pods, and returns those that outstayed the timeout. A new request ends the wait early.
    async fn await_clients(&mut self) -> Result<Option<String>, Error> {
        let deadline = Instant::now() + self.options.pod_timeout;
        let (node, watch) = (&mut self.api.node, &mut self.api.watch);
        let request = node.known().request().map(str::to_owned);
        let superseded = async {
            while node.known().request() == request.as_deref() {
                watch.differs_from(node.known()).await?;
                node.refresh().await?;
                node.edit(&Cordon::keep).await?;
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
