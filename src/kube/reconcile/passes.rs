//! The agent's main loop: runs a pass, and then sleeps until the Node, the layout files or the daemon change.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::agent::{Agent, Session};
use super::retry::jittered;
use super::verdict::{Reason, Verdict};
use crate::backoff::Backoff;
use crate::kube::cluster::client::Error;
use crate::kube::cluster::pod::Role;
use crate::kube::devices::digest_without_leases;

/// How long a stopping agent stays for a change: the daemon's default deadline for a job.
const WIND_DOWN_TIMEOUT: Duration = Duration::from_mins(15);
/// How many errors of the API server in a row make a stopping agent give up.
const WIND_DOWN_ERRORS: u32 = 4;
/// How often a layout file that lags behind its ConfigMap is compared with it again.
const UNSYNCED_INTERVAL: Duration = Duration::from_mins(1);

/// Whether the cached Node and pods are current, or have to be read again.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cache {
    Stale,
    Current,
}

impl Agent<'_> {
    /// Runs passes for ever. If the agent is stopping, it returns once nothing is left to undo or the API server keeps
    /// failing.
    pub async fn reconcile(&mut self) {
        let mut cache = Cache::Stale;
        let mut errors = 0;
        loop {
            self.monitor.update(|health| health.busy_since = Some(Instant::now()));
            let settled = self.settle(cache).await;
            self.monitor.update(|health| health.busy_since = None);
            let woken = match settled {
                Ok(_) if self.stopping && !self.must_undo() => return,
                Ok(verdict) => self.await_next_pass(&verdict).await,
                Err(error) => Err(error),
            };
            (cache, errors) = match woken {
                Ok(cache) => (cache, 0),
                Err(_) if self.stopping && errors >= WIND_DOWN_ERRORS => return,
                Err(error) => {
                    self.recover(&error, errors).await;
                    (Cache::Stale, errors.saturating_add(1))
                }
            };
        }
    }

    /// Lets a running job end, and then undoes the pause and the cordon. A plugin must never see half a layout.
    pub async fn wind_down(&mut self) {
        self.stopping = true;
        // Read the Node again: a write that the signal interrupted may still have reached the API server.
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

    /// Whether the agent holds a pause, a cordon or a slot that it has to undo before it exits. They may stay only for
    /// a reboot.
    fn must_undo(&self) -> bool {
        let holds = self.api.node.known().is_held() || self.api.rollout.holds_slot();
        holds && !self.pause().is_some_and(|pause| pause.rebooting)
    }

    /// Takes steps until there is a verdict, and publishes it.
    async fn settle(&mut self, mut cache: Cache) -> Result<Verdict, Error> {
        loop {
            let passed = self.pass(cache).await;
            self.failing_since.take_if(|_| passed.is_ok());
            let published = match passed {
                Ok(Some(verdict)) => self.publish(&verdict).await.map(|()| Some(verdict)),
                Err(error) if self.must_report(&error).await => {
                    self.publish(&Verdict::new(Reason::ApiError, error.to_string())).await?;
                    Err(error)
                }
                other => other,
            };
            cache = match published {
                Ok(Some(verdict)) => return Ok(self.with_next_pass(verdict)),
                Ok(None) => Cache::Current,
                Err(Error::Superseded) => Cache::Stale,
                Err(error) => return Err(error),
            };
        }
    }

    async fn pass(&mut self, cache: Cache) -> Result<Option<Verdict>, Error> {
        if let Some(job) = self.job {
            self.conclude(job).await;
            self.api.refresh().await?;
        } else if cache == Cache::Stale {
            self.api.refresh().await?;
        }
        self.api.rollout.resume().await?;
        self.files.reload();
        self.decide().await
    }

    /// Whether an error has to be published on the Node, which also ends a pause. A temporary error is not. One that
    /// needs an administrator is, and so is one that has kept the pods paused for the pod timeout with no job.
    async fn must_report(&mut self, error: &Error) -> bool {
        let has_lasted = self.failing_since.get_or_insert_with(Instant::now).elapsed() > self.options.pod_timeout;
        match self.pause() {
            _ if matches!(error, Error::Superseded) => false,
            None => error.needs_administrator() && !self.api.node.known().uid.is_empty(),
            Some(pause) if pause.time_left().is_none() => true,
            Some(_) if !(error.needs_administrator() || has_lasted || self.stopping) => false,
            Some(pause) => !pause.rebooting && !self.daemon.status().await.is_ok_and(|status| status.job.is_some()),
        }
    }

    /// Schedules the next pass where the agent waits for something that no watch reports.
    fn with_next_pass(&self, mut verdict: Verdict) -> Verdict {
        if self.cordon().is_some() && !verdict.reason.keeps_cordon() {
            verdict = verdict.retry_in(self.poll_interval());
        }
        if self.files.is_unsynced() { verdict.retry_in(UNSYNCED_INTERVAL) } else { verdict }
    }

    /// Sleeps until the next pass is due. If only the timer has fired, that pass uses the cached Node.
    async fn await_next_pass(&mut self, verdict: &Verdict) -> Result<Cache, Error> {
        let due = verdict.retry.map(|delay| Instant::now() + delay);
        let rival = match verdict.reason {
            Reason::ConflictingManager => Some(Role::Manager),
            Reason::ConflictingDraDriver => Some(Role::DynamicDra),
            _ => None,
        };
        self.api.pods.expire();
        loop {
            tokio::select! {
                changed = self.api.watch.differs_from(self.api.node.known()) => changed?,
                edit = self.files.edited() => return edit.map(|()| Cache::Stale).map_err(Error::Inotify),
                () = self.daemon.changed() => return Ok(self.cache_after_signal().await),
                gone = self.api.pods.gone(|pod| rival.is_some_and(|role| pod.runs_as(role))), if rival.is_some() => {
                    return gone.map(|()| Cache::Stale);
                }
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => return Ok(Cache::Current),
            }
            // The watch may have reported only the agent's own writes.
            let before = self.api.node.known().clone();
            self.api.node.refresh().await?;
            if *self.api.node.known() != before {
                self.api.refresh_pods().await?;
                return Ok(Cache::Current);
            }
        }
    }

    /// Whether a signal from the daemon requires reading the Node and the pods again. A change of leases does not,
    /// because those are too frequent.
    async fn cache_after_signal(&mut self) -> Cache {
        let is_of_leases = self.digest_without_leases.is_some()
            && self
                .daemon
                .status()
                .await
                .is_ok_and(|status| digest_without_leases(&status) == self.digest_without_leases);
        if is_of_leases { Cache::Current } else { Cache::Stale }
    }

    /// Waits after an error of the API server: about a tenth of the retry interval at first, and at most three intervals.
    async fn recover(&mut self, error: &Error, earlier_errors: u32) {
        tracing::warn!("{error}");
        self.monitor.update(|health| {
            health.problem = Some(error.to_string());
            health.api_errors = health.api_errors.saturating_add(1);
        });
        let interval = self.options.retry_interval;
        sleep(jittered(Backoff::between(interval / 10, interval * 3).after(earlier_errors))).await;
        if matches!(error, Error::Unauthorized) {
            // kubelet's certificate rotates on disk.
            match Session::open(self.options).await {
                Ok(session) => {
                    let old = std::mem::replace(&mut self.api, session);
                    self.api.rollout.take_over(old.rollout);
                }
                Err(error) => tracing::warn!("{error}"),
            }
        }
    }
}
