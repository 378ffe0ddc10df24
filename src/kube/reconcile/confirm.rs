//! The steps after the GPUs hold the layout: restarts the clients that started before the last change, and waits for
//! the plugin.

use std::ops::ControlFlow;
use std::time::{Duration, SystemTime};

use super::agent::Agent;
use super::reopen::Expect;
use super::verdict::{Reason, Verdict};
use crate::kube::cluster::client::Error;
use crate::kube::cluster::pod::{Pod, Role};
use crate::kube::cluster::pods::summary;
use crate::kube::devices::devices_of;
use crate::kube::host::allocations::Allocations;
use crate::model::{Status, digest};

impl Agent<'_> {
    /// Takes the next step on a node whose GPUs hold the layout. The layout counts as verified once the node advertises
    /// it.
    pub async fn confirm(&mut self, layout: &str, status: &Status) -> Result<Option<Verdict>, Error> {
        if let ControlFlow::Break(step) = self.restart_stale_clients(layout, status).await? {
            return Ok(step);
        }
        if let Some(verdict) = self.advertised_lease(status).await {
            return Ok(Some(verdict));
        }

        // Once the layout is verified, a device that fails does not fail the layout. Reporting it is the plugin's job.
        let verified = Verdict::verified(layout);
        let condition = &self.api.node.known().condition;
        let is_settled = condition["reason"] == verified.reason.to_string() && !self.api.node.known().is_held();
        let has_failed = condition["reason"] == Reason::DevicesNotAdvertised.to_string() && self.cordon().is_none();
        let mismatch = if is_settled { None } else { self.mismatch(Expect::WholeLayout).await? };
        let Some(mismatch) = mismatch else { return Ok(Some(verified)) };
        if !has_failed && !self.plugin_is_late() {
            let message = format!("the GPUs hold layout {layout}; waiting for the device plugin to advertise it");
            return Ok(Some(Verdict::new(Reason::WaitingForPlugin, message).retry_in(self.poll_interval())));
        }
        if self.stopping {
            return Ok(Some(Verdict::stopped()));
        }
        let message = format!(
            "the GPUs hold layout {layout}, but {mismatch}; see the device plugin's log, and give it the MIG strategy \
             mixed if the layout has several profiles"
        );
        Ok(Some(self.waiting(Reason::DevicesNotAdvertised, message)))
    }

    /// Takes the next step of a restart of the clients, or lets the pass go on if none is due.
    pub async fn restart_stale_clients(
        &mut self,
        layout: &str,
        status: &Status,
    ) -> Result<ControlFlow<Option<Verdict>>, Error> {
        let last_job = status.last_job.as_ref().map_or(0, |job| job.id);
        let hardware = Some(digest(&(&self.devices, last_job)));
        // Forget a restart that was for other devices. They may come back, as when a lease ends, and then need a
        // restart again.
        self.restarted_for.take_if(|earlier| Some(&*earlier) != hardware.as_ref());
        let must_restart = match self.pause() {
            _ if self.stopping => false,
            // The restart was cut short.
            Some(pause) => pause.after_job.is_some() && self.api.pods.running(Role::Client).is_some(),
            None => self.restarted_for != hardware && self.has_stale_clients(status).await,
        };
        if must_restart {
            self.api.pods.ensure_fresh().await?;
            let allocations = Allocations::new(&self.kubelet.pods().await, &self.api.pods, &devices_of(status));
            let message = format!("restarting the GPUs' clients, which started before layout {layout} was applied");
            let step = self.pause_clients("", Some(last_job), &allocations, message).await?;
            if step.as_ref().is_some_and(|verdict| !verdict.reason.keeps_pause()) {
                (self.restarted_for, self.restarted_after) = (hardware, Some(last_job));
            }
            return Ok(ControlFlow::Break(step));
        }
        if self.pause().is_some() {
            (self.restarted_for, self.restarted_after) = (hardware, Some(last_job));
        }
        Ok(ControlFlow::Continue(()))
    }

    /// The verdict if the plugin offers pods a leased instance. It is retried, because the plugin will advertise a
    /// device that is gone once that lease ends.
    async fn advertised_lease(&self, status: &Status) -> Option<Verdict> {
        let advertised = self.advertised().await.ok()?;
        let message = format!(
            "the device plugin offers pods these leased instances: {}; release the leases, and take the pool out of \
             the layout or hide its GPUs from the plugin",
            summary(advertised.leased(&devices_of(status)))?
        );
        Some(self.waiting(Reason::LeaseAdvertised, message))
    }

    /// Whether a client has read the GPUs before they last changed, as after a boot with no gate or an apply on the
    /// host. It would go on advertising what it found then.
    async fn has_stale_clients(&self, status: &Status) -> bool {
        let job = status.last_job.as_ref().filter(|job| self.restarted_after != Some(job.id));
        // If the history has no time of change for the job, the job's end is used.
        let changed = job.filter(|job| job.driver_changes > 0).map(|job| {
            let end =
                Duration::from_micros(job.started_usec) + Duration::try_from_secs_f64(job.seconds).unwrap_or_default();
            SystemTime::UNIX_EPOCH + job.changed_usec.map_or(end, Duration::from_micros)
        });
        let is_client = |pod: &&Pod| matches!(pod.role, Role::Client | Role::StandalonePlugin) && !pod.leaving;
        let mut starts = self.api.pods.live().filter(is_client).filter_map(|pod| pod.started);
        if changed.is_some_and(|changed| starts.any(|started| started < changed)) {
            return true;
        }
        let listed = self.advertised().await;
        let has_dead = listed.is_ok_and(|advertised| advertised.dead(&devices_of(status)) > 0);
        has_dead && self.api.pods.live().filter(is_client).any(|pod| pod.is_plugin)
    }
}
