//! What a running job shares with the other threads of its process.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::backoff::Backoff;
use crate::model::{Fault, FaultKind, HostState, Observation, Progress, Remedy};
use crate::store::Failure;

/// A read of the GPUs, or why there is none.
pub type Reading = Result<Observation, Fault>;

/// What the owner of the job lock is doing. Readers decide by it whether they may open a driver session.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Activity {
    /// It waits for a `before` unit, a process or the driver, and has no driver session.
    Waiting,
    /// It waits for clients to stop. It has a session, but the GPUs stay as they are.
    StoppingClients,
    /// It plans or changes GPUs.
    Changing,
    /// The GPUs are final, and it starts units.
    StartingClients,
    /// It waits for services to come up, and has no driver session.
    StartingServices,
}

impl Activity {
    /// Whether the GPUs hold the layout that the job set out to reach, or has gone back to.
    pub fn has_final_gpus(self) -> bool {
        matches!(self, Self::StartingClients | Self::StartingServices)
    }

    /// Whether it may last long, so that readers read the GPUs themselves.
    pub fn is_waiting(self) -> bool {
        matches!(self, Self::Waiting | Self::StartingServices)
    }
}

/// The state that the engine's threads share, with a condition variable to wait for changes.
#[derive(Default)]
pub struct Live {
    shared: Mutex<Shared>,
    /// Set when the running job has been asked to end. Waits for units check it too.
    pub cancel: AtomicBool,
    /// Set while a job waits for the lease lock. No new lease is served then, so a stream of them cannot keep the job
    /// waiting.
    pub job_awaits_leases: AtomicBool,
    changed: Condvar,
}

/// The part of [`Live`] that is behind its mutex.
#[derive(Default)]
pub struct Shared {
    /// `Some` while this process holds the lock, or is about to.
    pub activity: Option<Activity>,
    /// How often this process has asked for the lock.
    pub lock_attempts: u64,
    /// `Some` once the job has been announced.
    pub progress: Option<Progress>,
    /// The job's latest read. Readers get this in place of opening a second driver session.
    pub reading: Option<Reading>,
    /// The failure that the host will have after the job. It is known once the GPUs are final.
    pub final_failure: Option<Failure>,
    pub cancelled_by: Option<String>,
    /// Whether the process is about to exit.
    pub stopping: bool,
    /// The id of the last job that this process has ended. It is kept here in case no disk had room to record that.
    pub ended_job: u64,
    pub reboot_asked: Option<Instant>,
    /// When this process last read every GPU, in microseconds since the epoch.
    pub read_usec: Option<u64>,
    pub logged_state: Option<HostState>,
}

impl Shared {
    /// Whether the lock is held by a request that has neither announced a job nor read the GPUs yet.
    pub fn is_looking(&self) -> bool {
        self.activity.is_some() && self.progress.is_none() && self.reading.is_none()
    }
}

impl Live {
    pub fn shared(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes what is shared, and wakes whoever waits on it.
    pub fn update<T>(&self, change: impl FnOnce(&mut Shared) -> T) -> T {
        let answer = change(&mut self.shared());
        self.changed.notify_all();
        answer
    }

    /// Waits while a condition holds, for at most `limit`.
    pub fn wait_while(&self, limit: Duration, holds: impl FnMut(&mut Shared) -> bool) -> MutexGuard<'_, Shared> {
        self.changed.wait_timeout_while(self.shared(), limit, holds).unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancel.load(Ordering::SeqCst)
    }

    /// Cancels the announced job, if `is_meant` accepts its id. Says whether it did.
    pub fn cancel_job(&self, is_meant: impl FnOnce(u64) -> bool, by: &str) -> bool {
        self.update(|shared| {
            let is_meant = shared.progress.as_ref().is_some_and(|job| is_meant(job.id));
            if is_meant {
                shared.cancelled_by.get_or_insert_with(|| by.to_owned());
                self.cancel.store(true, Ordering::SeqCst);
            }
            is_meant
        })
    }

    /// Cancels the running job and refuses new ones.
    pub fn stop(&self) {
        self.update(|shared| {
            shared.stopping = true;
            self.cancel.store(true, Ordering::SeqCst);
        });
    }
}

impl Backoff {
    /// Pauses, unless the time is up, and says whether it did. A cancel cuts the pause short.
    pub fn wait(&mut self, live: &Live) -> bool {
        self.next_pause().map(|pause| drop(live.wait_while(pause, |_| !live.is_cancelled()))).is_some()
    }
}

/// The fault of a request that arrives while a job runs.
pub fn busy() -> Fault {
    Fault::new(FaultKind::Busy, "another job is running").advise(Remedy::Wait)
}
