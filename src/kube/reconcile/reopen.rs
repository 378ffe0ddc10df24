//! The end of a change: the node gets new pods again only once it advertises the devices that exist.

use std::time::Duration;

use tokio::time::Instant;

use super::agent::Agent;
use super::verdict::Reason;
use crate::kube::cluster::client::Error;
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

impl Agent<'_> {
    /// Whether the cordon may be lifted when a verdict with this reason is published.
    pub async fn may_uncordon(&mut self, reason: Reason) -> Result<bool, Error> {
        if self.cordon().is_none() || reason.keeps_cordon() {
            return Ok(false);
        }
        // No GPU changes under the taint.
        if self.api.node.known().has_drain_taint {
            return Ok(true);
        }
        if matches!(reason, Reason::LayoutVerified | Reason::DevicesNotAdvertised) || !self.expects_plugin() {
            return Ok(true);
        }
        // If the pause was undone right after it began, the plugin's pod may be deleted only now.
        Ok(!(self.has_just_resumed() || self.gap(Expect::NothingWrong).await?.is_some()) || self.plugin_is_late())
    }

    /// Whether the pause ended less than the cordon delay ago, so that its pods may still be going or coming.
    pub fn has_just_resumed(&self) -> bool {
        self.waits.resumed.is_some_and(|time| time.elapsed() < self.options.cordon_delay)
    }

    /// Whether the node advertises GPUs through a plugin that the agent can neither pause nor restart.
    pub async fn has_unknown_plugin(&mut self) -> Result<bool, Error> {
        if self.options.plugin_selector.is_some() || self.api.node.known().is_held() || self.api.pods.has_plugin() {
            return Ok(false);
        }
        let listed = self.kubelet.allocatable().await.map(Advertised::new);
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

    /// Describes how the advertised devices differ from what is expected. `None` means that they do not.
    pub async fn gap(&mut self, expect: Expect) -> Result<Option<String>, Error> {
        if !self.expects_plugin() {
            return Ok(None);
        }
        let Some(devices) = self.devices.as_ref().filter(|_| self.pause().is_none()) else {
            return Ok(Some("the device plugin is paused, or the GPUs cannot be read".to_owned()));
        };
        let allocatable = &self.api.node.known().allocatable;
        let gap = match self.kubelet.allocatable().await.map(Advertised::new) {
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
        if gap.is_some() {
            return Ok(gap);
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
