//! The steps towards a target: the plan, what forbids the change, and the saved layout while the target has to wait.

use super::agent::Agent;
use super::retry::RetryAfter;
use super::verdict::{Reason, Verdict};
use crate::kube::cluster::client::Error;
use crate::kube::cluster::node::REQUEST_LABEL;
use crate::kube::cluster::pause;
use crate::kube::devices::devices_of;
use crate::kube::host::allocations::Allocations;
use crate::kube::host::proposal::Proposal;
use crate::kube::host::target::Target;
use crate::kube::options::Drain;
use crate::model::{Fault, FaultKind, GpuRef, HostState, Status, join};

impl Agent<'_> {
    /// Takes the next step towards the target. While the target has to wait, GPUs that lost their instances at a boot
    /// get the saved layout back, and the plugin is made to advertise it.
    pub async fn pursue_or_restore(&mut self, target: &Target, status: &Status) -> Result<Option<Verdict>, Error> {
        use Reason::*;
        if std::mem::take(&mut self.attempts.restoring) {
            (self.attempts.succeeded, self.attempts.just_succeeded) = (false, false);
        }
        if let Some(free) = self.restorable_beside_pods(status).await? {
            self.attempts.restoring = true;
            return self.pursue(&free, status).await;
        }
        let verdict = self.pursue(target, status).await?;
        let must_wait =
            |it: &Verdict| matches!(it.reason, InvalidLayout | OperatorDefault | WaitingForSlot | RolloutHalted);
        if !verdict.as_ref().is_some_and(must_wait) {
            return Ok(verdict);
        }
        if let Some(saved) = self.to_restore(status) {
            self.attempts.restoring = true;
            return self.pursue(&saved, status).await;
        }
        let Some(held) = status.layout.as_deref().filter(|_| status.state == HostState::Ready) else {
            return Ok(verdict);
        };
        Ok(self.restart_stale_clients(held, status).await?.break_value().unwrap_or(verdict))
    }

    /// The saved layout, where a boot has wiped it and the daemon leaves it to the agent to bring it back.
    pub fn to_restore(&self, status: &Status) -> Option<Target> {
        let mut drifted = status.gpus.iter().filter(|gpu| !gpu.differences.is_empty()).peekable();
        let has_drifted = status.state == HostState::Drifted && drifted.peek().is_some();
        let is_wiped =
            has_drifted && drifted.flat_map(|gpu| &gpu.gpu.mig).all(|mig| mig.without_leases().devices().is_empty());
        status.layout.as_deref().filter(|_| self.options.restore && is_wiped).map(Target::saved)
    }

    /// The saved layout for the wiped GPUs that are free, where pods have taken others.
    async fn restorable_beside_pods(&mut self, status: &Status) -> Result<Option<Target>, Error> {
        let Some(saved) = self.to_restore(status) else { return Ok(None) };
        let (allocations, devices) = (self.allocations(status).await?, devices_of(status));
        let wiped = status.gpus.iter().filter(|gpu| !gpu.differences.is_empty()).map(|gpu| gpu.gpu.index);
        let (taken, free): (Vec<u32>, Vec<u32>) = wiped.partition(|gpu| allocations.holds_gpu(*gpu, &devices));
        Ok((!taken.is_empty() && !free.is_empty()).then(|| saved.only(free.into_iter().map(GpuRef::Index).collect())))
    }

    /// Which pod holds which device now.
    async fn allocations(&mut self, status: &Status) -> Result<Allocations, Error> {
        let devices = devices_of(status);
        self.api.pods.read_claims().await?;
        let allocations = Allocations::new(&self.kubelet.pods().await, &self.api.pods, &devices);
        if allocations.is_certain() {
            return Ok(allocations);
        }
        self.api.pods.ensure_fresh().await?;
        self.api.pods.read_claims().await?;
        Ok(Allocations::new(&self.kubelet.pods().await, &self.api.pods, &devices))
    }

    async fn pursue(&mut self, target: &Target, status: &Status) -> Result<Option<Verdict>, Error> {
        let request = match &target.request {
            Ok(request) => request.clone(),
            Err(fault) => return Ok(Some(Verdict::new(Reason::InvalidLayout, &fault.message))),
        };
        let (allocations, kubelet_unit) = (self.allocations(status).await?, &self.options.kubelet_unit);
        let proposal = match Proposal::new(&mut self.daemon, request, kubelet_unit, allocations).await {
            Ok(proposal) => proposal,
            Err(fault) => return Ok(Some(self.unplannable(fault, status))),
        };
        let pools = join(proposal.plan.gpus.iter().filter(|gpu| gpu.on_demand).map(|gpu| gpu.index), ", ");
        if !pools.is_empty() && !self.options.pools_hidden && target.layout_digest.is_some() {
            let message = format!(
                "layout {} has a pool on GPU {pools}, and a device plugin would hand its leased instances to pods; ask \
                 for a layout without the pool, or hide those GPUs from the plugin and set MIGD_POOLS_HIDDEN=true",
                target.name
            );
            return Ok(Some(Verdict::new(Reason::InvalidLayout, message)));
        }

        // Only an apply clears these states, or withdraws another layout that waits for a reboot.
        let stuck = matches!(status.state, HostState::RebootRequired | HostState::Failed | HostState::Degraded);
        let just_succeeded = std::mem::take(&mut self.attempts.just_succeeded);
        if !proposal.plan.changes && !proposal.plan.saves && (!stuck || self.attempts.succeeded) {
            self.attempts.forget_failures();
            self.observed.digest = target.layout_digest.clone();
            return self.confirm(&target.name, status).await;
        }
        if just_succeeded {
            let message = "the layout was applied, but the GPUs have changed again; stop whatever else manages MIG on \
                           this node";
            return Ok(Some(self.fail(Reason::ApplyFailed, message, RetryAfter::Delay)));
        }
        self.attempt(target, status, &proposal).await
    }

    /// Takes the next step towards a layout that the GPUs lack, if nothing forbids it.
    async fn attempt(
        &mut self,
        target: &Target,
        status: &Status,
        proposal: &Proposal,
    ) -> Result<Option<Verdict>, Error> {
        if proposal.plan.changes
            && let Some(verdict) = self.objection(target).await?
        {
            return Ok(Some(verdict));
        }
        let standing = self.attempts.standing_failure(status.state == HostState::RebootRequired);
        if standing.is_some() && !self.attempts.awaits_free_gpu() {
            return Ok(standing);
        }
        if let Some(blocked) = self.blocked(proposal).await? {
            if self.attempts.awaits_free_gpu() {
                self.attempts.forget_failures();
            }
            return self.drain(target, proposal, &blocked).await;
        }
        if standing.is_some() {
            return Ok(standing);
        }

        // A job that ended while no agent watched, as across a reboot, counts as an attempt too.
        let pause = self.pause().filter(|pause| pause.request == target.files_digest);
        let ended = pause.and_then(|pause| pause.job(status)).and_then(|job| Some((job, job.fault()?)));
        match ended.filter(|(_, fault)| ![FaultKind::NoDriver, FaultKind::PlanChanged].contains(&fault.kind)) {
            Some((job, fault)) if !self.may_reboot_after(job) => Ok(Some(self.failed_job(fault))),
            _ if self.stopping => Ok(Some(Verdict::stopped())),
            Some(_) if self.options.drain != Drain::None && !self.attempts.reboot_ahead => {
                self.attempts.reboot_ahead = true;
                Ok(None)
            }
            Some(_) => self.change_with_reboot(proposal).await,
            None => self.change(target, status, proposal).await,
        }
    }

    /// The verdict if something other than a busy GPU forbids a change now.
    async fn objection(&mut self, target: &Target) -> Result<Option<Verdict>, Error> {
        if self.api.node.known().operator_asked && !self.attempts.restoring {
            let message = format!(
                "the GPU Operator set {REQUEST_LABEL}={} as its default, which would wipe this node's layout; set the \
                 operator's migManager.enabled=false, then remove or change the label",
                target.name
            );
            return Ok(Some(Verdict::new(Reason::OperatorDefault, message)));
        }
        if let Some(label) = pause::driver_upgrade(self.api.node.known()) {
            let message = format!("layout {} will be applied after the driver's upgrade ({label})", target.name);
            return Ok(Some(Verdict::new(Reason::DriverUpgrade, message)));
        }
        if self.has_unknown_plugin().await? {
            let message = "the node advertises GPUs through a device plugin that the agent cannot find, and would go \
                           on advertising the old ones; set MIGD_PLUGIN_SELECTOR to its pod's labels, or to none";
            return Ok(Some(self.waiting(Reason::UnknownPlugin, message)));
        }
        Ok(None)
    }

    fn unplannable(&self, fault: Fault, status: &Status) -> Verdict {
        use FaultKind::*;
        match fault.kind {
            InvalidLayout if !status.lost_gpus.is_empty() => {
                self.waiting(Reason::GpuLost, join(&status.lost_gpus, "; "))
            }
            InvalidArgs | InvalidLayout | UnknownLayout | DoesNotFit => {
                Verdict::new(Reason::InvalidLayout, fault.message)
            }
            Busy => self.waiting(Reason::Applying, fault.message),
            NoDriver => self.waiting(Reason::WaitingForDriver, fault.message),
            NoDaemon => self.waiting(Reason::DaemonUnreachable, fault.message),
            _ => self.waiting(Reason::ApplyFailed, fault.message),
        }
    }
}
