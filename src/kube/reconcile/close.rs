//! The start of a change: the node is cordoned, and then the clients of its GPUs are paused.

use tokio::time::{Instant, sleep, sleep_until};

use super::agent::{Agent, Waits};
use super::retry::RetryAfter;
use super::verdict::{PENDING, Reason, Verdict};
use crate::kube::cluster::client::Error;
use crate::kube::cluster::cordon::Cordon;
use crate::kube::cluster::node::{Edit, Node, STATE_LABEL};
use crate::kube::cluster::pause;
use crate::kube::cluster::pod::{Pod, Role};
use crate::kube::cluster::pods::summary;
use crate::kube::host::allocations::Allocations;

impl Agent<'_> {
    /// Whether the node is cordoned, and the pods that were being scheduled to it at that time have been listed.
    pub fn is_closed(&self) -> bool {
        self.waits.cordon_settled && Cordon::is_in_force(self.api.node.known())
    }

    /// Cordons the node, publishes `verdict`, and lists the pods that arrive during the cordon delay. Returns false if
    /// that had all been done already.
    async fn close_node(&mut self, verdict: &Verdict) -> Result<bool, Error> {
        if self.is_closed() {
            return Ok(false);
        }
        self.waits = Waits::default();
        self.close_with(Cordon::set).await?;
        self.publish(verdict).await?;
        // The scheduler sees the cordon a little later, and binds a pod some time after it has chosen the node.
        if self.cordon().is_some_and(|cordon| cordon.plugin) {
            sleep(self.options.cordon_delay).await;
            self.api.node.refresh().await?;
        }
        self.api.pods.refresh().await?;
        self.waits.cordon_settled = true;
        Ok(true)
    }

    /// Keeps new pods off the node, with [`Cordon::set`] or [`Cordon::taint`].
    pub async fn close_with(&mut self, close: fn(&Node, bool, &mut Edit)) -> Result<(), Error> {
        let (has_plugin, observed) = (self.api.pods.has_plugin(), &self.observed);
        let write = |node: &Node, edit: &mut Edit| {
            observed.write(node, edit);
            edit.label(STATE_LABEL, node.request().map(|_| PENDING));
            close(node, has_plugin || !node.allocatable.is_empty(), edit);
        };
        self.api.node.edit(&write).await
    }

    /// Takes the next step towards a cordoned node on which no client of the GPUs runs.
    pub async fn pause_clients(
        &mut self,
        files_digest: &str,
        after_job: Option<u64>,
        allocations: &Allocations,
        message: String,
    ) -> Result<Option<Verdict>, Error> {
        let pausing = Verdict::new(Reason::PausingClients, message);
        if self.close_node(&pausing).await? {
            return Ok(None);
        }
        let waited = humantime::format_duration(self.options.pod_timeout);
        // Wait for arriving pods before the pause. kubelet rejects a GPU pod permanently if the plugin is not running
        // when it is admitted.
        if let Some(pods) = summary(allocations.arriving.iter().cloned()) {
            if self.waits.arrivals.get_or_insert_with(Instant::now).elapsed() < self.options.pod_timeout {
                return Ok(Some(pausing.retry_in(self.poll_interval())));
            }
            let message = format!("kubelet neither admitted nor rejected these pods within {waited}: {pods}");
            return Ok(Some(self.fail(Reason::PodsDidNotStop, message, RetryAfter::Delay)));
        }
        self.waits.arrivals = None;
        self.write_pause(files_digest, after_job).await?;
        self.publish(&pausing).await?;
        Ok(self.await_clients().await?.map(|pods| {
            self.fail(
                Reason::PodsDidNotStop,
                format!("these pods did not stop within {waited}: {pods}"),
                RetryAfter::Delay,
            )
        }))
    }

    /// Pauses the clients' labels, and records the digest of the request and the layout files. The digest is empty if
    /// the clients are only being restarted.
    pub async fn write_pause(&mut self, files_digest: &str, after_job: Option<u64>) -> Result<(), Error> {
        let (observed, spare_dra_driver) = (&self.observed, self.dra_driver_is_needed());
        let begin = |node: &Node, edit: &mut Edit| {
            observed.write(node, edit);
            edit.label(STATE_LABEL, node.request().map(|_| PENDING));
            pause::begin(node, files_digest, after_job, spare_dra_driver, edit);
        };
        self.api.node.edit(&begin).await
    }

    /// Whether some clients have claims. They stop first, because they would stay Terminating without the driver.
    fn dra_driver_is_needed(&self) -> bool {
        self.api.pods.named(Pod::needs_dra_driver).is_some()
    }

    /// Waits for the paused pods to stop, and returns those that still run at the timeout. A new request ends the wait
    /// early.
    async fn await_clients(&mut self) -> Result<Option<String>, Error> {
        let deadline = Instant::now() + self.options.pod_timeout;
        let holders_first = self.dra_driver_is_needed();
        let is_awaited = |pod: &Pod| if holders_first { pod.needs_dra_driver() } else { pod.runs_as(Role::Client) };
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
            gone = self.api.pods.gone(is_awaited) => gone?,
            error = superseded => return error,
            () = sleep_until(deadline) => {}
        }
        Ok(self.api.pods.named(is_awaited))
    }
}
