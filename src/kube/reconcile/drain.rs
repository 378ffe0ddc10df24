//! What is in the way of a change, and waiting for it or evicting it.

use std::collections::BTreeMap;

use super::agent::Agent;
use super::retry::RetryAfter;
use super::verdict::{Reason, Verdict};
use crate::kube::cluster::client::Error;
use crate::kube::cluster::cordon::Cordon;
use crate::kube::cluster::pod::{Pod, Role};
use crate::kube::cluster::pods::summary;
use crate::kube::host::proposal::Proposal;
use crate::kube::host::target::Target;
use crate::kube::options::Drain;

/// The pods and processes that a pause would not remove.
pub struct Blocked {
    /// Their names. A pod stands for all its processes, so that their coming and going does not rewrite the Node.
    names: String,
    /// The pods among them that are known to block, and may be evicted, by UID.
    evictable: BTreeMap<String, Pod>,
    /// Why evictions would not clear the way, or would lose something.
    no_eviction: Option<String>,
}

impl Agent<'_> {
    /// What blocks the plan, if anything does.
    pub async fn blocked(&mut self, proposal: &Proposal) -> Result<Option<Blocked>, Error> {
        let (blockers, allocations) = (&proposal.plan.blockers, &proposal.allocations);
        self.api
            .pods
            .look_up(blockers.iter().filter_map(|blocker| blocker.holder.process()?.pod.clone()).collect())
            .await?;
        let evicts = self.options.drain == Drain::Evict && !blockers.is_empty() && self.cordon().is_some();
        if evicts || self.attempts.reboot_ahead {
            self.api.pods.ensure_fresh().await?;
        }

        let pods = &self.api.pods;
        // Each has the pod to evict, if there is one.
        let mut found: Vec<(String, Option<&Pod>)> = Vec::new();
        for blocker in blockers {
            let (gpu, before) = (blocker.gpu, found.len());
            for key in blocker.holder.name().into_iter().flat_map(|holder| allocations.pods_of(holder)) {
                found.push(match allocations.unidentified.get(key) {
                    Some(cause) => (format!("pod {key}, whose devices are not known because {cause}"), None),
                    None => (format!("pod {key} on GPU {gpu}"), pods.by_key(key)),
                });
            }
            match blocker.holder.process().and_then(|process| pods.by_uid(process.pod.as_ref()?)) {
                Some(pod) if pod.stops_for_change() => {}
                Some(pod) if pod.role == Role::StandalonePlugin => {
                    let next =
                        "give it the node selector nvidia.com/gpu.deploy.device-plugin=true, and the node that label";
                    found.push((format!("the device plugin {}, which cannot be paused: {next}", pod.key()), None));
                }
                Some(pod) => found.push((format!("pod {} on GPU {gpu}", pod.key()), Some(pod))),
                None if found.len() == before => found.push((blocker.to_string(), None)),
                None => {}
            }
        }
        let in_reboot = pods.live().filter(|pod| self.attempts.reboot_ahead && pod.is_work());
        found.extend(in_reboot.map(|pod| (format!("pod {}, which the reboot would end", pod.key()), Some(pod))));

        let evictable = found.iter().map(|(_, pod)| pod.filter(|pod| !pod.pinned));
        let no_eviction = evictable.clone().find_map(|pod| match pod {
            None => Some("nothing is evicted, because another blocker cannot be evicted".to_owned()),
            Some(pod) if pod.leaving => None,
            Some(pod) => Some(format!("nothing is evicted until pod {} has gone, because {}", pod.key(), pod.loss?)),
        });
        Ok(summary(found.iter().map(|(name, _)| name.clone())).map(|names| Blocked {
            names,
            no_eviction,
            evictable: evictable.flatten().map(|pod| (pod.uid.clone(), pod.clone())).collect(),
        }))
    }

    /// Waits for what blocks, as `MIGD_DRAIN` says.
    pub async fn drain(
        &mut self,
        target: &Target,
        proposal: &Proposal,
        blocked: &Blocked,
    ) -> Result<Option<Verdict>, Error> {
        let message = format!("layout {} will be applied once these are gone: {}", target.name, blocked.names);
        if self.options.drain == Drain::None || self.stopping {
            return Ok(Some(self.waiting(Reason::GpuBusy, message)));
        }
        if let Some(verdict) = self.await_slot(target, proposal).await? {
            return Ok(Some(verdict));
        }
        // Nothing is evicted while the node is open, because a pod's replacement could come back to it.
        if self.cordon().is_some() && self.awaits_paused_pods() {
            return Ok(Some(Verdict::new(Reason::Draining, message).retry_in(self.poll_interval())));
        }
        if !(self.api.node.known().has_own_taint && self.cordon().is_some()) {
            self.waits.cordon_settled = false;
            return match self.close_with(Cordon::taint).await {
                Err(Error::Forbidden { cause, .. }) => {
                    let next = "give the agent its own service account, or set MIGD_DRAIN=none";
                    let message = format!("{message}; the agent may not taint the node to drain it ({cause}); {next}");
                    Ok(Some(self.waiting(Reason::GpuBusy, message)))
                }
                closed => closed.and(self.api.pods.refresh().await).map(|()| None),
            };
        }
        let mut verdict = self.waiting(Reason::Draining, message);
        if self.cordon().is_some_and(|cordon| cordon.age() > self.options.drain_timeout) {
            let waited = humantime::format_duration(self.options.drain_timeout);
            let message = format!("these did not go within MIGD_DRAIN_TIMEOUT, {waited}: {}", blocked.names);
            return Ok(Some(self.fail(Reason::DrainTimedOut, message, RetryAfter::Delay)));
        }
        if self.options.drain == Drain::Evict {
            // An eviction that cannot clear the way would end a pod for nothing.
            let mut held_back = blocked.no_eviction.clone();
            if held_back.is_none() {
                let obstacle = self.reboot_obstacle(proposal).await;
                held_back = obstacle.map(|why| format!("nothing is evicted while migd would not reboot: {why}"));
            }
            if held_back.is_none() {
                held_back = self.evict(target, blocked).await?;
            }
            verdict.message.extend(held_back.map(|why| format!("; {why}")));
        }
        Ok(Some(verdict))
    }

    /// Evicts the blocking pods, and says which ones the API server holds back. It evicts none unless a dry run allows
    /// each of them.
    async fn evict(&mut self, target: &Target, blocked: &Blocked) -> Result<Option<String>, Error> {
        for dry_run in [true, false] {
            let mut refused = Vec::new();
            for pod in blocked.evictable.values().filter(|pod| !pod.leaving) {
                match self.api.pods.evict(pod, dry_run).await {
                    Ok(()) if !dry_run => {
                        self.monitor.update(|health| health.evictions = health.evictions.saturating_add(1));
                        let message = format!("evicted pod {} for layout {}", pod.key(), target.name);
                        self.event(Reason::PodEvicted, &message).await;
                    }
                    Ok(()) | Err(Error::NotFound { .. }) => {}
                    Err(error) => refused.push(refusal(pod, error)?),
                }
            }
            if !refused.is_empty() {
                return Ok(summary(refused));
            }
        }
        Ok(None)
    }
}

/// Says why the API server has not evicted a pod. An error that is not about the eviction is passed on.
fn refusal(pod: &Pod, error: Error) -> Result<String, Error> {
    let cause = match error {
        // An admission policy, or a namespace that is being deleted, gives the same code as RBAC.
        Error::Forbidden { cause, .. } if cause.contains("cannot create resource") => {
            return Ok(format!("the agent may not evict ({cause}); install it with kubernetes/evict"));
        }
        Error::Forbidden { cause, .. }
        | Error::TooManyRequests { cause, .. }
        | Error::Unavailable { cause, .. }
        | Error::Rejected { cause, .. } => cause,
        Error::Conflict { .. } => "the pod or its disruption budget has just changed".to_owned(),
        error => return Err(error),
    };
    Ok(format!("pod {} is not evicted yet ({cause})", pod.key()))
}
