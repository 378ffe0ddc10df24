//! The connection to migd, made again whenever it breaks.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::api::{Client, Connector};
use crate::backoff::Backoff;
use crate::kube::cluster::pause::LONGEST_PAUSE;
use crate::kube::options::Options;
use crate::model::{Fault, FaultKind, JobReport, Plan, Request, Status};

/// The deadline of a call. It is longer than the daemon's own deadline for a driver call.
const CALL_TIMEOUT: Duration = Duration::from_secs(300);
const FIRST_RECONNECT_DELAY: Duration = Duration::from_millis(50);

/// A client of the daemon whose every call has a deadline.
pub struct Daemon<'a> {
    options: &'a Options,
    connector: &'a dyn Connector,
    client: Option<Box<dyn Client>>,
    /// The value of the label that the agent follows, or empty if it follows none. `None` until the Node is read.
    label: Option<String>,
}

impl<'a> Daemon<'a> {
    pub fn new(options: &'a Options, connector: &'a dyn Connector) -> Self {
        Self { options, connector, client: None, label: None }
    }

    /// Sets the label's value that the next `status` tells the daemon of. `None` means that the agent follows none.
    pub fn set_label(&mut self, layout: Option<&str>) {
        self.label = Some(layout.unwrap_or_default().to_owned());
    }

    /// Sends the daemon the label, and reads the status. The label is sent each time, because the daemon may have
    /// restarted. If the daemon is away, this retries for one retry interval, so that an upgrade does not show on the
    /// Node.
    pub async fn status(&mut self) -> Result<Status, Fault> {
        let limit = self.options.retry_interval;
        let mut backoff = Backoff::between(FIRST_RECONNECT_DELAY, limit).within(limit);
        loop {
            let reply = self.send_label_and_read_status().await;
            match (&reply, backoff.next_pause()) {
                (Err(fault), Some(pause)) if fault.kind == FaultKind::NoDaemon => sleep(pause).await,
                _ => return reply,
            }
        }
    }

    async fn send_label_and_read_status(&mut self) -> Result<Status, Fault> {
        if let Some(layout) = self.label.clone() {
            let node = &self.options.node_name;
            match self.call(CALL_TIMEOUT, async |client| client.follow_label(node, &layout).await).await {
                Err(fault) if fault.kind == FaultKind::NoDaemon => return Err(fault),
                Err(fault) => tracing::warn!("cannot tell migd of the Node's label: {fault}"),
                Ok(()) => {}
            }
        }
        self.call(CALL_TIMEOUT, async |client| client.status().await).await
    }

    pub async fn plan(&mut self, request: &Request) -> Result<Plan, Fault> {
        self.call(CALL_TIMEOUT, async |client| client.plan(request).await).await
    }

    pub async fn apply(&mut self, request: &Request) -> Result<u64, Fault> {
        self.call(CALL_TIMEOUT, async |client| client.apply(request).await).await
    }

    pub async fn follow(&mut self, job: u64) -> Result<JobReport, Fault> {
        self.call(LONGEST_PAUSE, async |client| client.follow(job, &|_| {}).await).await
    }

    /// Returns when the daemon signals a change or goes away. With no connection it never returns, and the caller's
    /// timer starts the next pass.
    pub async fn changed(&mut self) {
        let Some(client) = &self.client else { return std::future::pending().await };
        if client.changed().await.is_err() {
            self.client = None;
        }
    }

    async fn call<T>(
        &mut self,
        deadline: Duration,
        ask: impl AsyncFnOnce(&dyn Client) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let connect_and_ask = async {
            let client = match &mut self.client {
                Some(client) => client,
                none => none.insert(self.connector.connect(&self.options.endpoint()).await?),
            };
            ask(client.as_ref()).await
        };
        let silent = |_| Err(Fault::new(FaultKind::NoDaemon, "migd did not answer in time; see its log"));
        let reply = timeout(deadline, connect_and_ask).await.unwrap_or_else(silent);
        if reply.as_ref().is_err_and(|fault| fault.kind == FaultKind::NoDaemon) {
            self.client = None;
        }
        reply
    }
}
