//! `Service`, which runs the blocking engine on threads so that async callers never block. The modules `queries` and
//! `requests` add its calls.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{RwLock, broadcast, watch};

use super::followed_label::LabelRecord;
use super::limits::Limits;
use super::snapshot::Snapshots;
use super::usage::LatestUsage;
use super::view::View;
use super::wakeup::{Wakeup, Wakeups};
use crate::engine::{Engine, Event, Parts};
use crate::model::JobResult;

/// How long a call waits for the engine. It is under the 25 s after which most D-Bus clients give up.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a task sleeps when nothing is due. A much longer time could overflow an `Instant`.
pub const FOR_EVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// A handle on the engine and the daemon's shared state. Clones share both.
#[derive(Clone)]
pub struct Service(Arc<Inner>);

/// What the clones of a [`Service`] share.
pub struct Inner {
    pub(crate) engine: Engine,
    pub(crate) view: watch::Sender<View>,
    pub(crate) finished: broadcast::Sender<(u64, JobResult)>,
    pub(crate) wakeups: Arc<Wakeups>,
    pub(crate) snapshots: Snapshots,
    pub(crate) latest_usage: LatestUsage,
    pub(crate) limits: Limits,
    /// Is sent a value whenever a lease or the queue changes.
    pub(crate) lease_changes: watch::Sender<()>,
    pub(crate) label_record: Arc<LabelRecord>,
    /// Every call that may change something holds this lock for reading. A stop takes it for writing, and so waits for
    /// them all.
    at_work: RwLock<()>,
}

impl std::ops::Deref for Service {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        &self.0
    }
}

impl Service {
    pub fn new(parts: Parts) -> Self {
        let view = watch::Sender::new(View::default());
        let finished = broadcast::Sender::new(64);
        let wakeups = Arc::new(Wakeups::default());
        let lease_changes = watch::Sender::new(());
        let observer = {
            let lease_changes = lease_changes.clone();
            let (view, finished, wakeups) = (view.clone(), finished.clone(), wakeups.clone());
            move |event: Event| {
                let end = match &event {
                    Event::Finished(report, _) => Some((report.id, report.result)),
                    Event::LeasesChanged => {
                        lease_changes.send_replace(());
                        None
                    }
                    _ => None,
                };
                view.send_modify(|view| view.take(event));
                if let Some(end) = end {
                    let _ = finished.send(end);
                    wakeups.raise(Wakeup::JobEnded);
                }
            }
        };
        Self(Arc::new(Inner {
            label_record: LabelRecord::new(parts.store.clone(), parts.host.clone()).into(),
            engine: Engine::new(parts, Box::new(observer)),
            view,
            finished,
            snapshots: Snapshots::default(),
            latest_usage: LatestUsage::default(),
            limits: Limits::default(),
            lease_changes,
            wakeups,
            at_work: RwLock::default(),
        }))
    }

    /// Wakes the supervisor.
    pub fn wake(&self, wakeup: Wakeup) {
        self.wakeups.raise(wakeup);
    }

    /// Runs engine code on a thread that may block. A panic ends the process, so that the restart recovers the job.
    pub(crate) async fn blocking<T: Send + 'static>(&self, work: impl FnOnce(&Engine) -> T + Send + 'static) -> T {
        let service = self.clone();
        tokio::task::spawn_blocking(move || work(&service.engine)).await.unwrap_or_else(|_| std::process::abort())
    }

    /// Like `blocking`, for code that may change something. A stop of the daemon waits for it.
    pub(crate) async fn changing<T: Send + 'static>(&self, work: impl FnOnce(&Engine) -> T + Send + 'static) -> T {
        let _at_work = self.at_work.try_read();
        self.blocking(work).await
    }

    /// Cancels the running job, waits for it to end, and says whether there was one. Each step of the job has its own
    /// deadline.
    pub(crate) async fn stop(&self) -> bool {
        let had_job = self.view.borrow().job.is_some() || self.view.borrow().rebooting;
        self.engine.stop();
        self.view.send_modify(|view| view.stopping = true);
        drop(self.at_work.write().await);
        self.blocking(Engine::leave_leases).await;
        had_job
    }
}
