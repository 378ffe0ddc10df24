//! The end of a change: the node gets new pods again only once it advertises no device that is gone.

use std::time::Duration;

use tokio::time::Instant;

use super::agent::Agent;
use super::verdict::Reason;
use crate::kube::cluster::client::Error;
use crate::kube::cluster::cordon::Cordon;
use crate::kube::cluster::pause::{PLUGIN_LABEL, RUNNING};
use crate::kube::host::advertised::{Advertised, looks_like};
use crate::scheduler::kubelet::pod_resources::KubeletError;

/// How long a stopping agent waits for the plugin. It is short, because no plugin starts while the node shuts down.
const STOPPING_PLUGIN_TIMEOUT: Duration = Duration::from_mins(1);

/// What the node has to advertise.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Expect {
    /// No device that does not exist.
    NothingWrong,
    /// No device that does not exist, and every device of the layout.
    WholeLayout,
}

/// What a verdict does with the agent's cordon.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CordonStep {
    Keep,
    /// The paused pods may come back, and the change goes on.
    Open,
    Lift,
}

impl Agent<'_> {
    /// What becomes of the cordon when a verdict with this reason is published.
    pub async fn cordon_step(&mut self, reason: Reason) -> Result<CordonStep, Error> {
        if self.cordon().is_none() || matches!(reason, Reason::LayoutVerified | Reason::DevicesNotAdvertised) {
            return Ok(CordonStep::Lift);
        }
        let must_be_closed = reason.keeps_pause() || (reason == Reason::Draining && !self.awaits_paused_pods());
        if must_be_closed || (Cordon::closes(self.api.node.known()) && !self.is_safe_to_open().await?) {
            return Ok(CordonStep::Keep);
        }
        Ok(if reason.keeps_cordon() { CordonStep::Open } else { CordonStep::Lift })
    }

    /// Whether the scheduler is offered only devices that a pod would get. That holds too while the plugin is away,
    /// once the Node offers none.
    async fn is_safe_to_open(&mut self) -> Result<bool, Error> {
        if !self.expects_plugin() {
            return Ok(true);
        }
        let has_mismatch = self.mismatch(Expect::NothingWrong).await?.is_some();
        // If the pause was undone right after it began, the plugin's pod may be deleted only now.
        let has_just_resumed = self.waits.resumed.is_some_and(|time| time.elapsed() < self.options.cordon_delay);
        Ok(!(has_mismatch || (has_just_resumed && self.api.pods.has_plugin())) || self.plugin_is_late())
    }

    /// Whether pods that were paused have yet to get their time on an open node. The taint keeps them away.
    pub fn awaits_paused_pods(&self) -> bool {
        let is_due = self.waits.opened.is_none_or(|time| time.elapsed() < self.options.cordon_delay);
        self.pause().is_some() || (self.waits.resumed.is_some() && is_due)
    }

    /// Whether the node advertises GPUs through a plugin that the agent can neither pause nor restart.
    pub async fn has_unknown_plugin(&mut self) -> Result<bool, Error> {
        if self.options.plugin_selector.is_some() || self.api.node.known().is_held() || self.api.pods.has_plugin() {
            return Ok(false);
        }
        let listed = self.advertised().await;
        if listed.map_or(self.api.node.known().allocatable.is_empty(), |advertised| advertised.is_empty()) {
            return Ok(false);
        }
        self.api.pods.ensure_fresh().await?;
        Ok(!self.api.pods.live().any(|pod| pod.is_plugin))
    }

    /// Whether a plugin should advertise the devices. On a node with none, nothing waits for one.
    fn expects_plugin(&self) -> bool {
        let node = self.api.node.known();
        let is_turned_off = self.pause().is_none() && node.label(PLUGIN_LABEL).is_some_and(|value| value != RUNNING);
        let will_return = self.cordon().is_some_and(|cordon| cordon.plugin) && !is_turned_off;
        will_return || self.api.pods.has_plugin() || !node.allocatable.is_empty()
    }

    pub async fn advertised(&self) -> Result<Advertised, KubeletError> {
        self.kubelet.allocatable().await.map(Advertised::new)
    }

    /// Describes how the advertised devices differ from what is expected. `None` means that they do not.
    pub async fn mismatch(&mut self, expect: Expect) -> Result<Option<String>, Error> {
        if !self.expects_plugin() {
            return Ok(None);
        }
        let Some(devices) = self.devices.as_ref().filter(|_| self.pause().is_none()) else {
            return Ok(Some("the device plugin is paused, or the GPUs cannot be read".to_owned()));
        };
        let allocatable = &self.api.node.known().allocatable;
        let mismatch = match self.advertised().await {
            Ok(advertised) => match (advertised.dead(devices), advertised.missing(devices)) {
                (dead @ 1.., _) => Some(format!("the node advertises {dead} devices that do not exist")),
                (_, missing @ 1..) if expect == Expect::WholeLayout => {
                    Some(format!("the node does not advertise {missing} of its devices"))
                }
                _ => {
                    (!advertised.matches(allocatable)).then(|| "the Node's allocatable lags behind kubelet".to_owned())
                }
            },
            Err(KubeletError::NoSocket(_)) if expect == Expect::NothingWrong && allocatable.is_empty() => None,
            Err(KubeletError::NoSocket(_)) if looks_like(allocatable, devices) => {
                self.api.pods.ensure_fresh().await?;
                let is_up = self.api.pods.live().any(|pod| pod.is_plugin && pod.started.is_some());
                (!is_up).then(|| "no device plugin runs".to_owned())
            }
            Err(KubeletError::NoSocket(_)) => Some("the Node's allocatable does not match it".to_owned()),
            Err(error) => Some(error.to_string()),
        };
        if mismatch.is_some() {
            return Ok(mismatch);
        }
        self.api.pods.ensure_fresh().await?;
        let leaving = self.api.pods.live().find(|pod| pod.is_plugin && pod.leaving);
        Ok(leaving.map(|pod| format!("the old device plugin, {}, has not stopped", pod.key())))
    }

    /// Starts the wait for the plugin unless it has begun, and says whether it has run out.
    pub fn plugin_is_late(&mut self) -> bool {
        let limit = self.options.plugin_timeout;
        let limit = if self.stopping { limit.min(STOPPING_PLUGIN_TIMEOUT) } else { limit };
        self.waits.plugin.get_or_insert_with(Instant::now).elapsed() >= limit
    }
}
