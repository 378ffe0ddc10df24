//! One attempt at a change: takes a rollout slot, cordons and pauses the node, and runs the daemon's job.

use super::agent::Agent;
use super::retry::{RetryAfter, jittered};
use super::verdict::{Reason, Verdict};
use crate::backoff::Backoff;
use crate::kube::cluster::client::Error;
use crate::kube::cluster::cordon::Cordon;
use crate::kube::cluster::observed::Observed;
use crate::kube::cluster::pause;
use crate::kube::cluster::pod::Role;
use crate::kube::cluster::pods::summary;
use crate::kube::cluster::rollout::{Admission, FAILURE, ROLLOUT_LABEL};
use crate::kube::host::proposal::Proposal;
use crate::kube::host::target::Target;
use crate::model::{Fault, FaultKind, JobResult, Request, Status};

/// The longest delay between two looks for a free slot, in retry intervals. It is 80 s by default.
const LONGEST_SLOT_DELAY_INTERVALS: u32 = 8;

impl Agent<'_> {
    /// Takes the next step of a change. The last step starts the job, and the next pass waits for it.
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
        if let Some(verdict) = self.await_slot(target, proposal).await? {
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

    /// Takes a slot in the rollout. If none is free, or the rollout has halted, it returns the verdict that says so.
    pub async fn await_slot(&mut self, target: &Target, proposal: &Proposal) -> Result<Option<Verdict>, Error> {
        // A new node, or one that only gets its saved layout back, takes no capacity out of service, and so needs no
        // slot.
        let queues = proposal.plan.saves && !self.api.node.known().has_startup_taint;
        let Some(digest) = target.layout_digest.as_ref().filter(|_| queues) else { return Ok(None) };
        let (name, namespace) = (&target.name, self.options.namespace());
        let verdict = match self.api.rollout.take_slot(digest, &self.api.node.known().uid).await? {
            Admission::Taken => return Ok(None),
            Admission::Wait => {
                let limit = self.options.max_changing;
                Verdict::new(
                    Reason::WaitingForSlot,
                    format!("layout {name} waits for a slot in the rollout; {limit} may change at once"),
                )
            }
            Admission::Halted(nodes) => Verdict::new(
                Reason::RolloutHalted,
                format!(
                    "the rollout of layout {name} has halted, because it failed on {}; fix those nodes or the layout, \
                     or continue anyway with `kubectl -n {namespace} delete lease -l {ROLLOUT_LABEL}={FAILURE}`",
                    summary(nodes).unwrap_or_default()
                ),
            ),
        };
        // Polling at random times costs a fleet less than a watch, which would wake every node for each free slot.
        let interval = self.options.retry_interval;
        let delay =
            Backoff::between(interval, interval * LONGEST_SLOT_DELAY_INTERVALS).after(self.attempts.slot_misses);
        self.attempts.slot_misses = self.attempts.slot_misses.saturating_add(1);
        Ok(Some(verdict.retry_in(jittered(delay))))
    }

    pub async fn start_job(&mut self, request: &Request) -> Option<Verdict> {
        match self.daemon.apply(request).await {
            Ok(job) => self.job = Some(job),
            Err(fault) if matches!(fault.kind, FaultKind::Busy | FaultKind::NoDaemon | FaultKind::PlanChanged) => {
                return Some(self.waiting(Reason::Applying, fault.message));
            }
            Err(fault) => drop(self.failed_job(fault)),
        }
        None
    }

    /// Waits for the agent's job, and notes its result. The next pass reads the GPUs again, and publishes what it
    /// finds.
    pub async fn conclude(&mut self, job: u64) {
        let (node, watch) = (&mut self.api.node, &mut self.api.watch);
        // Keep the node cordoned during the job. An error of the API server ends only this loop, because the job has to
        // be followed to its end.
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
            Err(fault) => tracing::warn!("cannot follow job {job} any longer: {fault}"),
        }
    }

    /// Notes a job's fault as a failed attempt.
    pub fn failed_job(&mut self, fault: Fault) -> Verdict {
        match fault.kind {
            FaultKind::InUse => self.fail(Reason::ApplyFailed, fault.message, RetryAfter::GpuIsFree),
            FaultKind::RebootRequired if self.options.with_reboot => {
                self.fail(Reason::RebootRequired, fault.message, RetryAfter::Delay)
            }
            FaultKind::RebootRequired => {
                let message = format!("{fault}; reboot the node, or set WITH_REBOOT=true");
                self.fail(Reason::RebootRequired, message, RetryAfter::Reboot)
            }
            _ => self.fail(Reason::ApplyFailed, fault.message, RetryAfter::Delay),
        }
    }
}
