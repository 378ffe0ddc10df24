//! One pass: compares the request with the host, and picks the next step.

use super::agent::Agent;
use super::cluster::Error;
use super::node::{Edit, REQUEST_LABEL, STATE_LABEL};
use super::observed::Observed;
use super::pods::Role;
use super::retry::Cure;
use super::verdict::{PENDING, Reason, Verdict};
use super::wish::Wish;
use crate::model::{Fault, FaultKind, HostState, JobReport, JobResult, Plan, Status, join, lack_mig};

impl Agent<'_> {
    /// `None` means that a step was taken, and another pass is due at once.
    pub async fn decide(&mut self) -> Result<Option<Verdict>, Error> {
        let wish = self.api.node.known().request().map(|name| self.files.wish(name));
        self.attempts.turn_to(wish.as_ref().map_or("", |wish| &wish.digest));
        let rival = self.api.pods.running(Role::Manager);
        if rival.is_none() {
            self.acknowledge().await?;
        }

        let status = self.daemon.status().await;
        self.observed = status.as_ref().map(Observed::of).unwrap_or_default();
        if let Some(verdict) = self.under_way(status.as_ref().ok()) {
            return Ok(Some(verdict));
        }
        if let Some(pod) = rival {
            return Ok(Some(conflict(&pod)));
        }
        Ok(Some(match (status, wish) {
            (Err(fault), _) => self.waiting(Reason::DaemonUnreachable, fault.message),
            (Ok(status), wish) if status.driver_version.is_none() => {
                // With nothing chosen yet, the daemon only warns of it.
                let verdict =
                    self.waiting(Reason::WaitingForDriver, [status.problems, status.warnings].concat().join("; "));
                let awaited = wish.is_some() || self.api.node.known().has_startup_taint;
                Verdict { retry: verdict.retry.filter(|_| awaited), ..verdict }
            }
            (Ok(status), None) => host_verdict(&status),
            (Ok(status), Some(wish)) => return self.pursue(&wish, &status).await,
        }))
    }

    /// Takes the last request's result off a relabelled Node before the slower driver is asked anything.
    async fn acknowledge(&mut self) -> Result<(), Error> {
        let request = self.api.node.known().request().map(str::to_owned);
        let relabelled = self.last_request.replace(request.clone()).is_some_and(|last| last != request);
        if relabelled && request.is_some() && self.pause().is_none() {
            let mut edit = Edit::default();
            edit.label(STATE_LABEL, Some(PENDING));
            self.api.node.edit(&|_| edit.clone()).await?;
        }
        Ok(())
    }

    /// A job or a reboot that has to end before anything else is decided.
    fn under_way(&mut self, status: Option<&Status>) -> Option<Verdict> {
        let pause = self.pause();
        let rebooting = pause.as_ref().is_some_and(|pause| pause.rebooting);
        if status.is_some_and(|status| status.job.is_some() || status.state == HostState::Applying) {
            return Some(if rebooting { self.rebooting() } else { self.waiting(Reason::Applying, "migd runs a job") });
        }
        let pause = pause?;
        let in_time = !rebooting || pause.time_left().is_some();
        let Some(status) = status.filter(|status| status.driver_version.is_some()) else {
            return (rebooting && in_time).then(|| self.rebooting());
        };
        pause.job(status).filter(|job| job.result == JobResult::Rebooting)?;
        if in_time {
            return Some(self.rebooting());
        }
        let waited = humantime::format_duration(self.options.reboot_timeout);
        let message = format!("the node did not reboot within {waited}; reboot it to finish the change");
        Some(self.fail(Reason::RebootTimedOut, message, Cure::Reboot))
    }

    async fn pursue(&mut self, wish: &Wish, status: &Status) -> Result<Option<Verdict>, Error> {
        let request = match &wish.request {
            Ok(request) => request,
            Err(fault) => return Ok(Some(Verdict::new(Reason::InvalidLayout, &fault.message))),
        };
        let plan = match self.daemon.plan(request).await {
            Ok(plan) => plan,
            Err(fault) => return Ok(Some(self.unplannable(fault, wish, status))),
        };
        // Only an apply clears these states, or withdraws another layout that waits for a reboot.
        let stuck = matches!(status.state, HostState::RebootRequired | HostState::Failed | HostState::Degraded);
        let just_succeeded = std::mem::take(&mut self.attempts.just_succeeded);
        if !plan.changes && !plan.saves && (!stuck || self.attempts.succeeded) {
            self.attempts.forget_failures();
            self.restart_stale_clients(wish, status).await?;
            return Ok(Some(verified(&wish.name)));
        }
        if just_succeeded {
            let message = "the layout was applied and is already gone; stop whatever else manages MIG on this node";
            return Ok(Some(self.fail(Reason::ApplyFailed, message, Cure::Time)));
        }
        if let Some(verdict) = self.obstacle(wish, status, &plan).await? {
            return Ok(Some(verdict));
        }

        // A job that ended while no agent watched, as across a reboot, counts as an attempt too.
        let pause = self.pause().filter(|pause| pause.request == wish.digest);
        let fault = pause.and_then(|pause| pause.job(status)).and_then(JobReport::fault);
        match fault.filter(|fault| fault.kind != FaultKind::NoDriver) {
            Some(fault) if !self.reboot_may_help(&fault, Some(status.state)) => Ok(Some(self.failed_job(fault))),
            _ if self.stopping => {
                Ok(Some(Verdict::new(Reason::AgentStopped, "the agent was stopped before the change")))
            }
            Some(_) => self.change_with_reboot(request).await,
            None => self.change(wish, request, status, &plan).await,
        }
    }

    /// Why no attempt may start now. Nothing has been paused for any of these.
    async fn obstacle(&mut self, wish: &Wish, status: &Status, plan: &Plan) -> Result<Option<Verdict>, Error> {
        if plan.changes && self.api.node.known().operator_asked {
            let message = format!(
                "the GPU Operator set {REQUEST_LABEL}={} as its default, which would wipe this node's layout; set the \
                 operator's migManager.enabled=false, then remove or change the label",
                wish.name
            );
            return Ok(Some(Verdict::new(Reason::OperatorDefault, message)));
        }
        let standing = self.attempts.standing_failure(status.state == HostState::RebootRequired);
        if standing.is_some() && !self.attempts.awaits_free_gpu() {
            return Ok(standing);
        }
        if let Some(workloads) = self.api.pods.workloads(&plan.blockers).await? {
            if self.attempts.awaits_free_gpu() {
                self.attempts.forget_failures();
            }
            let message = format!("layout {} will be applied once these are gone: {workloads}", wish.name);
            return Ok(Some(self.waiting(Reason::GpuBusy, message)));
        }
        Ok(standing)
    }

    fn unplannable(&self, fault: Fault, wish: &Wish, status: &Status) -> Verdict {
        use FaultKind::*;
        let lacks_mig = lack_mig(status.gpus.iter().map(|each| &each.gpu));
        match fault.kind {
            InvalidLayout if !status.lost_gpus.is_empty() => {
                self.waiting(Reason::GpuLost, join(&status.lost_gpus, "; "))
            }
            // It selects no GPU there, but a fleet sets it on every node.
            InvalidLayout if lacks_mig && wish.name == "all-disabled" => verified(&wish.name),
            InvalidArgs | InvalidLayout | UnknownLayout | DoesNotFit => {
                Verdict::new(Reason::InvalidLayout, fault.message)
            }
            Busy => self.waiting(Reason::Applying, fault.message),
            NoDriver => self.waiting(Reason::WaitingForDriver, fault.message),
            NoDaemon => self.waiting(Reason::DaemonUnreachable, fault.message),
            _ => self.waiting(Reason::ApplyFailed, fault.message),
        }
    }

    pub fn waiting(&self, reason: Reason, message: impl Into<String>) -> Verdict {
        Verdict::new(reason, message).retry_in(self.options.retry_interval)
    }

    pub fn rebooting(&self) -> Verdict {
        self.waiting(Reason::Rebooting, "the layout needs a reboot, and migd is allowed one")
    }
}

fn verified(layout: &str) -> Verdict {
    Verdict::new(Reason::LayoutVerified, format!("the GPUs hold layout {layout}"))
}

/// With no request, the host's own choice counts.
fn host_verdict(status: &Status) -> Verdict {
    match status.state {
        HostState::Ready => verified(status.layout.as_deref().unwrap_or_default()),
        HostState::Unmanaged => Verdict::new(
            Reason::NoLayout,
            format!("no layout is chosen; label the node {REQUEST_LABEL}=<layout>, or all-disabled for no MIG"),
        ),
        state => Verdict::new(Reason::HostNotReady, format!("migd reports {state}: {}", status.problems.join("; "))),
    }
}

fn conflict(pod: &str) -> Verdict {
    let message = format!(
        "the GPU Operator's MIG manager runs on this node (pod {pod}), so this agent changes nothing; set the \
         operator's migManager.enabled=false, or label the node nvidia.com/gpu.deploy.mig-manager=false"
    );
    Verdict::new(Reason::ConflictingManager, message)
}
