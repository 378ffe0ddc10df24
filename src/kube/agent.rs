//! The loop: a pass, then sleep until something that matters has changed.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::cluster::{Cluster, Error};
use super::cordon::Cordon;
use super::daemon::Daemon;
use super::devices::Devices;
use super::files::Files;
use super::kubelet::Kubelet;
use super::monitor::Monitor;
use super::observed::Observed;
use super::options::Options;
use super::own_node::{NodeWatch, OwnNode};
use super::pause::Pause;
use super::pod::Role;
use super::pods::Pods;
use super::retry::{Attempts, backoff};
use super::rollout::Rollout;
use super::verdict::{Reason, Verdict};
use crate::api::Connector;

/// How long a stopping agent stays for a change: the daemon's default deadline for a job.
const WIND_DOWN_TIMEOUT: Duration = Duration::from_mins(15);
/// How many errors of the API server in a row make a stopping agent give up.
const WIND_DOWN_ERRORS: u32 = 4;
/// How often a layout file that lags behind its ConfigMap is compared with it again.
const UNSYNCED_INTERVAL: Duration = Duration::from_mins(1);

/// Everything that holds the credentials, and is replaced when they are.
pub struct Session<'a> {
    pub cluster: Cluster,
    pub node: OwnNode,
    pub watch: NodeWatch,
    pub pods: Pods<'a>,
    pub rollout: Rollout<'a>,
}

impl<'a> Session<'a> {
    async fn open(options: &'a Options) -> Result<Self, Error> {
        let cluster = Cluster::connect().await?;
        Ok(Self {
            node: OwnNode::new(&cluster, &options.node_name, &options.startup_taint),
            watch: NodeWatch::start(&cluster, &options.node_name, &options.startup_taint),
            pods: Pods::new(&cluster, options),
            rollout: Rollout::new(&cluster, options),
            cluster,
        })
    }

    async fn refresh(&mut self) -> Result<(), Error> {
        self.node.refresh().await?;
        self.pods.refresh().await
    }
}

/// The waits of one change. A new process starts them again.
#[derive(Debug, Default)]
pub struct Waits {
    /// The cordon delay has passed, and the pods have been listed since.
    pub cordon_settled: bool,
    /// When the agent began to wait for kubelet to admit late arrivals.
    pub arrivals: Option<Instant>,
    /// When it began to wait for the node to advertise its devices.
    pub plugin: Option<Instant>,
    /// When it resumed the paused pods.
    pub resumed: Option<Instant>,
}

/// The agent's connections, and what it remembers from pass to pass.
pub struct Agent<'a> {
    pub options: &'a Options,
    pub api: Session<'a>,
    pub daemon: Daemon<'a>,
    pub kubelet: Kubelet,
    pub files: Files<'a>,
    pub monitor: Monitor,
    pub observed: Observed,
    /// The devices at the last read; `None` if the daemon could not read them.
    pub devices: Option<Devices>,
    pub attempts: Attempts,
    pub waits: Waits,
    /// The job that this process started and has not seen end.
    pub job: Option<u64>,
    /// A digest of the devices and the job for which the GPUs' clients were last restarted.
    pub restarted_for: Option<String>,
    /// The request of the pass before; `None` before the first.
    pub last_request: Option<Option<String>>,
    /// The refusal to remove the taint has been reported.
    pub taint_forbidden: bool,
    /// A signal has come, so no new change may start.
    pub stopping: bool,
}

/// Whether a pass may trust what it knows of the cluster.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Knowledge {
    Stale,
    Current,
}

impl<'a> Agent<'a> {
    pub async fn new(options: &'a Options, connector: &'a dyn Connector) -> Result<Self, Error> {
        Ok(Self {
            options,
            api: Session::open(options).await?,
            daemon: Daemon::new(options, connector),
            kubelet: Kubelet::new(&options.pod_resources_dir),
            files: Files::new(options).map_err(Error::Inotify)?,
            monitor: Monitor::default(),
            observed: Observed::default(),
            devices: None,
            attempts: Attempts::default(),
            waits: Waits::default(),
            job: None,
            restarted_for: None,
            last_request: None,
            taint_forbidden: false,
            stopping: false,
        })
    }

    /// Runs passes. It returns only to a stopping agent, once nothing is left to undo or the API server is gone.
    pub async fn reconcile(&mut self) {
        let mut knowledge = Knowledge::Stale;
        let mut errors = 0;
        loop {
            self.monitor.update(|health| health.busy_since = Some(Instant::now()));
            let settled = self.settle(knowledge).await;
            self.monitor.update(|health| health.busy_since = None);
            let woken = match settled {
                Ok(_) if self.stopping && !self.must_undo() => return,
                Ok(verdict) => self.rest(&verdict).await,
                Err(error) => Err(error),
            };
            (knowledge, errors) = match woken {
                Ok(knowledge) => (knowledge, 0),
                Err(_) if self.stopping && errors >= WIND_DOWN_ERRORS => return,
                Err(error) => {
                    self.recover(&error, errors).await;
                    (Knowledge::Stale, errors.saturating_add(1))
                }
            };
        }
    }

    /// Lets a running job end, and then undoes the pause and the cordon. A plugin must never see half a layout.
    pub async fn wind_down(&mut self) {
        self.stopping = true;
        // A write that the signal cut short may have landed all the same.
        if let Err(error) = self.api.node.refresh().await {
            tracing::warn!("{error}");
        }
        if self.must_undo() {
            tracing::info!("stopping once the change has ended");
            let _ = timeout(WIND_DOWN_TIMEOUT, self.reconcile()).await;
        }
        if self.must_undo() {
            tracing::warn!("the node stays paused or cordoned until an agent runs again");
        }
    }

    pub fn pause(&self) -> Option<Pause> {
        Pause::of(self.api.node.known())
    }

    pub fn cordon(&self) -> Option<Cordon> {
        Cordon::of(self.api.node.known())
    }

    /// Whether the agent holds something that must not outlast it. Only a reboot may.
    fn must_undo(&self) -> bool {
        let holds = self.api.node.known().is_held() || self.api.rollout.holds_slot();
        holds && !self.pause().is_some_and(|pause| pause.rebooting)
    }

    /// Takes steps until there is a verdict, and publishes it.
    async fn settle(&mut self, mut knowledge: Knowledge) -> Result<Verdict, Error> {
        loop {
            let published = match self.pass(knowledge).await {
                Ok(Some(verdict)) => self.publish(&verdict).await.map(|()| Some(verdict)),
                Err(error) if self.must_report(&error) => {
                    self.publish(&Verdict::new(Reason::ApiError, error.to_string())).await?;
                    Err(error)
                }
                other => other,
            };
            knowledge = match published {
                Ok(Some(verdict)) => return Ok(self.with_next_pass(verdict)),
                Ok(None) => Knowledge::Current,
                Err(Error::Superseded) => Knowledge::Stale,
                Err(error) => return Err(error),
            };
        }
    }

    async fn pass(&mut self, knowledge: Knowledge) -> Result<Option<Verdict>, Error> {
        if let Some(job) = self.job {
            self.conclude(job).await;
            self.api.refresh().await?;
        } else if knowledge == Knowledge::Stale {
            self.api.refresh().await?;
        }
        self.api.rollout.resume().await?;
        self.files.reload();
        self.decide().await
    }

    /// Whether an error goes on the Node. A passing one leaves a settled Node as it is; one that needs a person, or
    /// would prolong a pause, does not.
    fn must_report(&self, error: &Error) -> bool {
        let forbidden = matches!(error, Error::Forbidden { .. }) && !self.api.node.known().uid.is_empty();
        let ends_pause = |pause: Pause| !pause.rebooting || pause.time_left().is_none();
        !matches!(error, Error::Superseded) && self.pause().map_or(forbidden, ends_pause)
    }

    /// Adds the timers for what no watch reports.
    fn with_next_pass(&self, mut verdict: Verdict) -> Verdict {
        if self.cordon().is_some() && !verdict.reason.keeps_cordon() {
            verdict = verdict.retry_in(self.poll_interval());
        }
        if self.files.is_unsynced() { verdict.retry_in(UNSYNCED_INTERVAL) } else { verdict }
    }

    /// How often kubelet is asked while the node is cordoned for its sake.
    pub fn poll_interval(&self) -> Duration {
        self.options.retry_interval.min(Duration::from_secs(2))
    }

    /// Sleeps until the next pass is due. The timer alone causes no request to the API server.
    async fn rest(&mut self, verdict: &Verdict) -> Result<Knowledge, Error> {
        let due = verdict.retry.map(|delay| Instant::now() + delay);
        let rival = match verdict.reason {
            Reason::ConflictingManager => Some(Role::Manager),
            Reason::ConflictingDraDriver => Some(Role::DynamicDra),
            _ => None,
        };
        self.api.pods.expire();
        loop {
            tokio::select! {
                news = self.api.watch.differs_from(self.api.node.known()) => news?,
                edit = self.files.edited() => return edit.map(|()| Knowledge::Stale).map_err(Error::Inotify),
                () = self.daemon.changed() => return Ok(Knowledge::Stale),
                gone = self.api.pods.gone(rival.unwrap_or(Role::Manager)), if rival.is_some() => {
                    return gone.map(|()| Knowledge::Stale);
                }
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => return Ok(Knowledge::Current),
            }
            // The news may be only the echo of our own writes.
            let before = self.api.node.known().clone();
            self.api.node.refresh().await?;
            if *self.api.node.known() != before {
                self.api.pods.refresh().await?;
                return Ok(Knowledge::Current);
            }
        }
    }

    /// Waits after an error of the API server: a tenth of the retry interval at first, and at most about three.
    async fn recover(&mut self, error: &Error, earlier_errors: u32) {
        tracing::warn!("{error}");
        self.monitor.update(|health| {
            health.problem = Some(error.to_string());
            health.api_errors = health.api_errors.saturating_add(1);
        });
        sleep(backoff(self.options.retry_interval / 10, earlier_errors.min(5))).await;
        if matches!(error, Error::Unauthorized) {
            // kubelet's certificate rotates on disk.
            match Session::open(self.options).await {
                Ok(session) => self.api = session,
                Err(error) => tracing::warn!("{error}"),
            }
        }
    }
}
