//! The loop: a pass, then sleep until something that matters has changed.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::cluster::{Cluster, Error};
use super::daemon::Daemon;
use super::node::{NodeWatch, OwnNode};
use super::observed::Observed;
use super::options::Options;
use super::pause::Pause;
use super::pods::{Pods, Role};
use super::retry::{Attempts, backoff};
use super::verdict::{Reason, Verdict};
use super::wish::Files;
use crate::api::Connector;

/// With the restore that may follow, this fits a pod's usual 30 s of grace.
const WIND_DOWN_TIMEOUT: Duration = Duration::from_secs(20);
const LAST_RESTORE_TIMEOUT: Duration = Duration::from_secs(5);

/// Everything that holds the credentials, and is replaced when they are.
pub struct Session {
    pub cluster: Cluster,
    pub node: OwnNode,
    pub watch: NodeWatch,
    pub pods: Pods,
}

impl Session {
    async fn open(options: &Options) -> Result<Self, Error> {
        let cluster = Cluster::connect().await?;
        Ok(Self {
            node: OwnNode::new(&cluster, &options.node_name, &options.startup_taint),
            watch: NodeWatch::start(&cluster, &options.node_name, &options.startup_taint),
            pods: Pods::new(&cluster, &options.node_name, &options.gpu_clients_namespace),
            cluster,
        })
    }
}

pub struct Agent<'a> {
    pub options: &'a Options,
    pub api: Session,
    pub daemon: Daemon<'a>,
    pub files: Files<'a>,
    pub observed: Observed,
    pub attempts: Attempts,
    /// The job that this process started and has not seen end.
    pub job: Option<u64>,
    /// The newest job that the operator's pods have been compared with.
    pub checked_job: Option<u64>,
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
            files: Files::new(options).map_err(Error::Inotify)?,
            observed: Observed::default(),
            attempts: Attempts::default(),
            job: None,
            checked_job: None,
            last_request: None,
            taint_forbidden: false,
            stopping: false,
        })
    }

    pub async fn reconcile_forever(&mut self) {
        let mut knowledge = Knowledge::Stale;
        let mut errors = 0;
        loop {
            let woken = match self.settle(knowledge).await {
                Ok(verdict) => self.rest(&verdict).await,
                Err(error) => Err(error),
            };
            (knowledge, errors) = match woken {
                Ok(knowledge) => (knowledge, 0),
                Err(error) => {
                    self.recover(&error, errors).await;
                    (Knowledge::Stale, errors.saturating_add(1))
                }
            };
        }
    }

    /// Lets a running job end, then resumes the pods. They stay paused only for a reboot.
    pub async fn wind_down(&mut self) {
        self.stopping = true;
        let last_pass = async {
            // A write that the signal cut short may have landed all the same.
            if self.job.is_none() {
                self.api.node.refresh().await?;
            }
            if self.pause().is_some_and(|pause| !pause.rebooting) {
                self.settle(Knowledge::Stale).await?;
            }
            Ok::<(), Error>(())
        };
        if let Ok(Err(error)) = timeout(WIND_DOWN_TIMEOUT, last_pass).await {
            tracing::warn!("{error}");
        }
        if self.pause().is_some_and(|pause| !pause.rebooting)
            && !matches!(timeout(LAST_RESTORE_TIMEOUT, self.resume_early()).await, Ok(Ok(())))
        {
            tracing::warn!("the GPU Operator's pods stay paused until the agent runs again");
        }
    }

    pub fn pause(&self) -> Option<Pause> {
        Pause::of(self.api.node.known())
    }

    /// Takes steps until there is a verdict, and publishes it.
    async fn settle(&mut self, mut knowledge: Knowledge) -> Result<Verdict, Error> {
        loop {
            let verdict = match self.pass(knowledge).await {
                Err(Error::Superseded) => None,
                Err(error) if self.must_report(&error) => {
                    let verdict = Verdict::new(Reason::ApiError, error.to_string());
                    self.publish(&verdict).await?;
                    return Err(error);
                }
                outcome => outcome?,
            };
            if let Some(verdict) = verdict {
                match self.publish(&verdict).await {
                    Err(Error::Superseded) => {}
                    published => return published.map(|()| verdict),
                }
            }
            knowledge = Knowledge::Stale;
        }
    }

    async fn pass(&mut self, knowledge: Knowledge) -> Result<Option<Verdict>, Error> {
        if let Some(job) = self.job {
            self.conclude(job).await;
            return Ok(None);
        }
        if knowledge == Knowledge::Stale {
            self.api.node.refresh().await?;
            self.api.pods.refresh().await?;
        }
        self.files.reload();
        self.decide().await
    }

    /// A passing error leaves a settled Node as it is. One that needs a person, or would prolong a pause, does not.
    fn must_report(&self, error: &Error) -> bool {
        let forbidden = matches!(error, Error::Forbidden { .. }) && !self.api.node.known().uid.is_empty();
        self.pause().map_or(forbidden, |pause| !pause.rebooting || pause.time_left().is_none())
    }

    /// Sleeps until the next pass is due. The timer alone causes no request to the API server.
    async fn rest(&mut self, verdict: &Verdict) -> Result<Knowledge, Error> {
        let due = verdict.retry.map(|delay| Instant::now() + delay);
        let rival = verdict.reason == Reason::ConflictingManager;
        loop {
            tokio::select! {
                news = self.api.watch.differs_from(self.api.node.known()) => news?,
                edit = self.files.edited() => return edit.map(|()| Knowledge::Stale).map_err(Error::Inotify),
                () = self.daemon.changed() => return Ok(Knowledge::Stale),
                gone = self.api.pods.gone(Role::Manager), if rival => return gone.map(|()| Knowledge::Stale),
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
