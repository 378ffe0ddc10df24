//! The agent's connections, and what it remembers from pass to pass.

use std::time::Duration;

use tokio::time::Instant;

use super::monitor::Monitor;
use super::retry::{Attempts, RetryAfter};
use super::verdict::{Reason, Verdict};
use crate::api::Connector;
use crate::kube::cluster::client::{Cluster, Error};
use crate::kube::cluster::cordon::Cordon;
use crate::kube::cluster::observed::Observed;
use crate::kube::cluster::own_node::{NodeWatch, OwnNode};
use crate::kube::cluster::pause::Pause;
use crate::kube::cluster::pods::Pods;
use crate::kube::cluster::rollout::Rollout;
use crate::kube::devices::Devices;
use crate::kube::host::daemon::Daemon;
use crate::kube::host::files::Files;
use crate::kube::options::Options;
use crate::scheduler::kubelet::pod_resources::KubeletClient;

/// Everything that uses the API server's credentials. It is replaced when they are read again.
pub struct Session<'a> {
    pub cluster: Cluster,
    pub node: OwnNode,
    pub watch: NodeWatch,
    pub pods: Pods<'a>,
    pub rollout: Rollout<'a>,
}

impl<'a> Session<'a> {
    pub async fn open(options: &'a Options) -> Result<Self, Error> {
        let cluster = Cluster::connect().await?;
        Ok(Self {
            node: OwnNode::new(&cluster, &options.node_name, &options.startup_taint),
            watch: NodeWatch::start(&cluster, &options.node_name, &options.startup_taint),
            pods: Pods::new(&cluster, options),
            rollout: Rollout::new(&cluster, options),
            cluster,
        })
    }

    pub async fn refresh(&mut self) -> Result<(), Error> {
        self.node.refresh().await?;
        self.refresh_pods().await
    }

    pub async fn refresh_pods(&mut self) -> Result<(), Error> {
        if self.node.known().is_held() { self.pods.refresh().await } else { self.pods.refresh_from_cache().await }
    }
}

/// The timers of one change. They start again if the agent restarts.
#[derive(Debug, Default)]
pub struct Waits {
    /// Whether the cordon delay has passed, and the pods have been listed since.
    pub cordon_settled: bool,
    /// When the agent began to wait for kubelet to admit late arrivals.
    pub arrivals: Option<Instant>,
    /// When it began to wait for the node to advertise its devices.
    pub plugin: Option<Instant>,
    /// When it resumed the paused pods.
    pub resumed: Option<Instant>,
    /// When it opened the node after that, so that they could come back.
    pub opened: Option<Instant>,
}

/// The state that every step of a pass works on.
pub struct Agent<'a> {
    pub options: &'a Options,
    pub api: Session<'a>,
    pub daemon: Daemon<'a>,
    pub kubelet: KubeletClient,
    pub files: Files<'a>,
    pub monitor: Monitor,
    pub observed: Observed,
    /// The devices at the last read; `None` if the daemon could not read them.
    pub devices: Option<Devices>,
    /// On a host with a pool, the digest of the last read without its leases.
    pub digest_without_leases: Option<String>,
    /// Whether, at the last read, a GPU differed from its saved layout.
    pub lacks_saved_layout: bool,
    pub attempts: Attempts,
    pub waits: Waits,
    /// The job that this process started and has not seen end.
    pub job: Option<u64>,
    /// A digest of the devices and the job for which the GPUs' clients were last restarted.
    pub restarted_for: Option<String>,
    /// That job alone. The API cuts a container's start to the second, so a client that was restarted after the job can
    /// seem older than it.
    pub restarted_after: Option<u64>,
    /// The request of the pass before; `None` before the first.
    pub last_request: Option<Option<String>>,
    /// Whether an Event has already said that the agent may not remove the taint.
    pub taint_forbidden: bool,
    /// When the passes began to end in errors of the API server.
    pub failing_since: Option<Instant>,
    /// Whether SIGTERM or SIGINT has arrived. No new change may start then.
    pub stopping: bool,
}

impl<'a> Agent<'a> {
    pub async fn new(options: &'a Options, connector: &'a dyn Connector) -> Result<Self, Error> {
        Ok(Self {
            options,
            api: Session::open(options).await?,
            daemon: Daemon::new(options, connector),
            kubelet: KubeletClient::new(&options.pod_resources_dir),
            files: Files::new(options).map_err(Error::Inotify)?,
            monitor: Monitor::default(),
            observed: Observed::default(),
            devices: None,
            digest_without_leases: None,
            lacks_saved_layout: false,
            attempts: Attempts::default(),
            waits: Waits::default(),
            job: None,
            restarted_for: None,
            restarted_after: None,
            last_request: None,
            taint_forbidden: false,
            failing_since: None,
            stopping: false,
        })
    }

    pub fn pause(&self) -> Option<Pause> {
        Pause::of(self.api.node.known())
    }

    pub fn cordon(&self) -> Option<Cordon> {
        Cordon::of(self.api.node.known())
    }

    /// How often kubelet is polled while the node stays cordoned only to wait for it.
    pub fn poll_interval(&self) -> Duration {
        self.options.retry_interval.min(Duration::from_secs(2))
    }

    /// A verdict after which the next pass is due in one retry interval.
    pub fn waiting(&self, reason: Reason, message: impl Into<String>) -> Verdict {
        Verdict::new(reason, message).retry_in(self.options.retry_interval)
    }

    pub fn rebooting(&self) -> Verdict {
        self.waiting(Reason::Rebooting, "the layout needs a reboot, and migd is allowed one")
    }

    /// Notes a failed attempt.
    pub fn fail(&mut self, reason: Reason, message: impl Into<String>, retry_after: RetryAfter) -> Verdict {
        self.attempts.fail(Verdict::new(reason, message), retry_after, self.options.retry_interval)
    }
}
