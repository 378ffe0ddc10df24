//! The start of a pass: reads the request and the host, and finds what is under way already.

use k8s_openapi::api::core::v1::ConfigMap;

use super::agent::Agent;
use super::retry::RetryAfter;
use super::verdict::{PENDING, Reason, Verdict};
use crate::kube::cluster::client::{Error, call};
use crate::kube::cluster::node::{REQUEST_LABEL, STATE_LABEL};
use crate::kube::cluster::observed::{DIGEST_LABEL, Observed};
use crate::kube::cluster::pod::Role;
use crate::kube::devices::{devices_of, digest_without_leases};
use crate::kube::host::target::Target;
use crate::model::{HostState, JobResult, Status};

impl Agent<'_> {
    /// Takes one step. `None` means that another pass is due at once.
    pub async fn decide(&mut self) -> Result<Option<Verdict>, Error> {
        let rival = self.rival();
        if rival.is_none() {
            self.acknowledge().await?;
        }
        let requested = self.requested().await?;
        // If another manager runs, or the operator set the label as its default, the agent applies nothing. The daemon
        // then need not protect the label.
        let node = self.api.node.known();
        self.daemon.set_label(node.request().filter(|_| rival.is_none() && !node.operator_asked));
        let status = self.daemon.status().await;
        let target = requested.or_else(|| self.to_restore(status.as_ref().ok()?));
        self.attempts.reset_unless_for(target.as_ref().map_or("", |target| &target.files_digest));
        self.observed = status.as_ref().map(Observed::of).unwrap_or_default();
        self.devices = status.as_ref().ok().filter(|status| status.driver_version.is_some()).map(devices_of);
        self.digest_without_leases = status.as_ref().ok().and_then(digest_without_leases);
        self.lacks_saved_layout = status.iter().flat_map(|status| &status.gpus).any(|gpu| !gpu.differences.is_empty());

        if let Some(verdict) = self.under_way(status.as_ref().ok()).or(rival) {
            return Ok(Some(verdict));
        }
        Ok(Some(match (status, target) {
            (Err(fault), _) => self.waiting(Reason::DaemonUnreachable, fault.message),
            (Ok(status), target) if status.driver_version.is_none() => {
                // With nothing chosen yet, the daemon only warns of it.
                let verdict =
                    self.waiting(Reason::WaitingForDriver, [status.problems, status.warnings].concat().join("; "));
                let awaited = target.is_some() || self.options.restore || self.api.node.known().has_startup_taint;
                Verdict { retry: verdict.retry.filter(|_| awaited), ..verdict }
            }
            (Ok(status), Some(target)) => return self.pursue_or_restore(&target, &status).await,
            // With no request, the host's own choice counts.
            (Ok(status), None) if status.state == HostState::Ready => {
                return self.confirm(status.layout.as_deref().unwrap_or_default(), &status).await;
            }
            (Ok(status), None) => without_layout(&status),
        }))
    }

    /// The verdict on another program that manages MIG on this node.
    fn rival(&self) -> Option<Verdict> {
        if let Some(pod) = self.api.pods.running(Role::Manager) {
            let message = format!(
                "the GPU Operator's MIG manager runs on this node (pod {pod}), so this agent changes nothing; set the \
                 operator's migManager.enabled=false, or label the node nvidia.com/gpu.deploy.mig-manager=false"
            );
            return Some(Verdict::new(Reason::ConflictingManager, message));
        }
        let message = format!(
            "NVIDIA's DRA driver runs on this node with DynamicMIG (pod {}) and destroys the instances that it did not \
             make, so this agent changes nothing; turn that feature gate off, or take migd off the node",
            self.api.pods.running(Role::DynamicDra)?
        );
        Some(Verdict::new(Reason::ConflictingDraDriver, message))
    }

    /// Sets the state label to `pending` as soon as the request changes. Reading the driver can be slow, and the old
    /// `success` must not stand beside the new request meanwhile.
    async fn acknowledge(&mut self) -> Result<(), Error> {
        let request = self.api.node.known().request().map(str::to_owned);
        let relabelled = self.last_request.replace(request.clone()).is_some_and(|last| last != request);
        if relabelled && request.is_some() && self.pause().is_none() {
            self.api.node.edit(&|_, edit| edit.label(STATE_LABEL, Some(PENDING))).await?;
        }
        Ok(())
    }

    /// The layout that the Node's label asks for.
    async fn requested(&mut self) -> Result<Option<Target>, Error> {
        let Some(name) = self.api.node.known().request().map(str::to_owned) else {
            self.files.compare("", None);
            return Ok(None);
        };
        if self.files.may_be_unsynced(&name) {
            let text = self.read_config_map().await?;
            self.files.compare(&name, text);
        }
        Ok(Some(self.files.target(&name).despite_broken_file(self.api.node.known().label(DIGEST_LABEL))))
    }

    /// The layout file's text in the ConfigMap that it is mounted from, if the agent may read that.
    async fn read_config_map(&self) -> Result<Option<String>, Error> {
        let source = || {
            let pod =
                self.api.pods.by_key(&format!("{}/{}", self.options.namespace(), self.options.pod_name.as_ref()?))?;
            let file = self.options.config_file.as_ref()?;
            Some((pod.config_maps.get(file.parent()?)?, file.file_name()?.to_str()?))
        };
        let Some((name, key)) = source() else { return Ok(None) };
        let api = self.api.cluster.within::<ConfigMap>(self.options.namespace());
        match call("read the layouts", api.get(name)).await {
            Ok(map) => Ok(map.data["data"][key].as_str().map(str::to_owned)),
            Err(Error::Forbidden { .. } | Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The verdict while a job or a reboot is under way. Nothing else is decided until it has ended.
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
        Some(self.fail(Reason::RebootTimedOut, message, RetryAfter::Reboot))
    }
}

/// The verdict on a Node with no request, whose host holds no layout of its own either.
fn without_layout(status: &Status) -> Verdict {
    match status.state {
        HostState::Unmanaged => Verdict::new(
            Reason::NoLayout,
            format!("no layout is chosen; label the node {REQUEST_LABEL}=<layout>, or all-disabled for no MIG"),
        ),
        state => Verdict::new(Reason::HostNotReady, format!("migd reports {state}: {}", status.problems.join("; "))),
    }
}
