//! A change that needs a reboot: what would hold it, and the job that may make it.

use super::agent::Agent;
use super::verdict::Verdict;
use crate::kube::cluster::client::Error;
use crate::kube::cluster::pod::Pod;
use crate::kube::host::proposal::Proposal;
use crate::model::{JobReport, RebootPolicy, Request};

impl Agent<'_> {
    /// Whether a job that was not allowed to reboot should be followed by one that is.
    pub fn may_reboot_after(&self, job: &JobReport) -> bool {
        let is_first_job = self.pause().is_some_and(|pause| !pause.rebooting && pause.time_left().is_some());
        self.options.with_reboot && job.reboot_helps && is_first_job
    }

    /// Starts a job that may reboot. The Node is told first: once the host is going down, the bus or the network
    /// may be gone before any reply.
    pub async fn change_with_reboot(&mut self, proposal: &Proposal) -> Result<Option<Verdict>, Error> {
        self.api.pods.ensure_fresh().await?;
        let working = self.api.pods.live().filter(|pod| pod.is_work()).map(Pod::key).collect();
        let request = self.reboot_request(proposal, working).await;
        self.api.rollout.extend_for_reboot().await?;
        self.publish(&self.rebooting()).await?;
        Ok(self.start_job(&request).await)
    }

    /// What would hold the reboot that this change needs or is likely to, even on a drained node.
    pub async fn reboot_obstacle(&mut self, proposal: &Proposal) -> Option<String> {
        if !(self.options.with_reboot && (self.attempts.reboot_ahead || proposal.plan.reboot_likely)) {
            return None;
        }
        let request = self.reboot_request(proposal, Vec::new()).await;
        let stays_on_gpu = |pod: &&Pod| pod.pinned && !pod.stops_for_change() && !pod.resources.is_empty();
        let holder = self.api.pods.live().find(stays_on_gpu).filter(|_| request.reboot != Some(RebootPolicy::Always));
        if let Some(pod) = holder {
            return Some(format!("pod {} holds a device, and a drain would not remove it", pod.key()));
        }
        self.daemon.plan(&request).await.map_or_else(|fault| Some(fault.message), |plan| plan.reboot_obstacle)
    }

    /// The request that allows a reboot. The daemon's `always` passes over the host's own work and never over a pod,
    /// which only a drain may remove.
    async fn reboot_request(&mut self, proposal: &Proposal, working_pods: Vec<String>) -> Request {
        let setting = self.daemon.plan(&Request { reboot: None, ..proposal.request.clone() }).await;
        let is_always = working_pods.is_empty() && setting.is_ok_and(|plan| plan.reboot == RebootPolicy::Always);
        let reboot = Some(if is_always { RebootPolicy::Always } else { RebootPolicy::IfIdle });
        Request { reboot, working_pods: Some(working_pods), ..proposal.request.clone() }
    }
}
