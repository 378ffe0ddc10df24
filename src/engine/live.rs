//! What a running job shares with other threads, and the lock that keeps other processes out.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::{Engine, Reading};
use crate::model::{Fault, FaultKind, HostState, Progress};
use crate::store::Lock;

#[derive(Default)]
pub struct Live {
    shared: Mutex<Shared>,
    pub cancel: AtomicBool,
    cancelled: Condvar,
}

#[derive(Default)]
pub struct Shared {
    /// Whether this process holds the lock.
    pub claimed: bool,
    pub progress: Option<Progress>,
    /// The job's latest read, which stands in for a second driver session.
    pub reading: Option<Reading>,
    /// The process is about to exit.
    pub stopping: bool,
    /// The newest job that was announced. The history misses it if the disk was full.
    pub last_job: u64,
    pub reboot_asked: Option<Instant>,
    pub logged_state: Option<HostState>,
}

impl Live {
    pub fn shared(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancel.load(Ordering::SeqCst)
    }

    pub fn request_cancel(&self, _held: &Shared) {
        self.cancel.store(true, Ordering::SeqCst);
        self.cancelled.notify_all();
    }
}

/// Polls what cannot be subscribed to: soon at first, then less often, up to a deadline.
pub struct Backoff {
    pause: Duration,
    began: Instant,
    limit: Duration,
}

impl Backoff {
    const LONGEST_PAUSE: Duration = Duration::from_secs(1);

    pub fn new(limit: Duration) -> Self {
        Self { pause: Duration::from_millis(2), began: Instant::now(), limit }
    }

    /// False once the time is up. A cancel cuts the pause short.
    pub fn wait(&mut self, live: &Live) -> bool {
        let left = self.limit.saturating_sub(self.began.elapsed());
        drop(live.cancelled.wait_timeout_while(live.shared(), self.pause.min(left), |_| !live.is_cancelled()));
        self.pause = (self.pause * 2).min(Self::LONGEST_PAUSE);
        !left.is_zero()
    }
}

/// The right to change GPUs and stored files.
pub struct Claim<'e> {
    live: &'e Live,
    lock: Option<Lock>,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut shared = self.live.shared();
        self.lock = None;
        shared.claimed = false;
        shared.progress = None;
        shared.reading = None;
    }
}

impl Engine {
    /// Refuses at once if a job runs, but waits for readers to finish.
    pub(super) fn claim(&self, patience: Duration) -> Result<Claim<'_>, Fault> {
        {
            let mut shared = self.live.shared();
            if shared.stopping {
                return Err(Fault::new(FaultKind::Busy, "migd is stopping; try again in a moment"));
            }
            if shared.claimed {
                return Err(busy());
            }
            shared.claimed = true;
            self.live.cancel.store(false, Ordering::SeqCst);
        }
        let mut claim = Claim { live: &self.live, lock: None };
        let mut backoff = Backoff::new(patience);
        loop {
            claim.lock = self.store.try_lock(true)?;
            if claim.lock.is_some() {
                return Ok(claim);
            }
            let only_readers = self.store.try_lock(false)?.is_some();
            if !only_readers || !backoff.wait(&self.live) || self.live.is_cancelled() {
                return Err(busy());
            }
        }
    }

    /// Cancels the running job and refuses new ones.
    pub fn stop(&self) {
        let mut shared = self.live.shared();
        shared.stopping = true;
        self.live.request_cancel(&shared);
    }
}

pub fn busy() -> Fault {
    Fault::new(
        FaultKind::Busy,
        "another job is running; wait for it with `migctl wait`, or end it with `migctl cancel`",
    )
}
