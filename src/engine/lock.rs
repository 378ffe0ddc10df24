//! Takes the job lock, and finds out what its owner is doing, whether that is this process or another.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};

use super::context::Context;
use super::live::{Activity, Live, Shared, busy};
use crate::backoff::Backoff;
use crate::model::{Fault, FaultKind};
use crate::store::{Lock, LockKind, StateGuard};

/// How long a request waits for an owner that may never become a job, such as a drift check or a request that will be
/// refused.
const BRIEF_HOLD: Duration = Duration::from_secs(2);

/// Holds the job lock, and tells other processes what the job is doing.
pub struct JobLock<'e> {
    pub guard: StateGuard<'e>,
    // This field is dropped after the guard, so that the file lock is free before another thread may try to take it.
    attempt: Attempt<'e>,
}

/// Marks that a thread of this process holds the lock, or is trying to take it. There is at most one.
struct Attempt<'e>(&'e Context);

/// The content of the runtime file `activity`, from which other processes learn what the owner is doing.
#[derive(Serialize, Deserialize)]
struct Notice {
    pid: u32,
    activity: Activity,
}

/// Which process holds the job lock.
pub enum LockOwner {
    /// No process holds it. The shared lock inside keeps any job from starting until it is dropped. It is `None` for a
    /// user who may not open the lock file.
    Nobody(Option<Lock>),
    /// This process holds it. Until a job is announced, the owner may be only a check, or a request that will be
    /// refused.
    Own(Activity),
    Other(Activity),
}

impl LockOwner {
    pub fn activity(&self) -> Option<Activity> {
        match self {
            Self::Nobody(_) => None,
            Self::Own(activity) | Self::Other(activity) => Some(*activity),
        }
    }
}

impl<'e> JobLock<'e> {
    /// Takes the lock, or refuses at once if a job runs.
    pub fn take(context: &'e Context) -> Result<Self, Fault> {
        let attempt = Attempt::take(context)?;
        let mut backoff = Backoff::new(BRIEF_HOLD);
        loop {
            if let Some(guard) = StateGuard::try_acquire(&context.store)? {
                let lock = Self { guard, attempt };
                lock.set_activity(Activity::Changing);
                return Ok(lock);
            }
            let only_onlookers = context.store.try_lock(LockKind::NoJob)?.is_some();
            if !only_onlookers || !backoff.wait(&context.live) || context.live.is_cancelled() {
                return Err(busy());
            }
        }
    }

    /// Tells readers what the owner is doing. If the file cannot be written, the job goes on: only readers in other
    /// processes miss the update.
    pub fn set_activity(&self, activity: Activity) {
        let context = self.attempt.0;
        context.live.shared().activity = Some(activity);
        let notice = serde_json::to_string(&Notice { pid: std::process::id(), activity });
        let _ = context.store.set_activity(&notice.unwrap_or_default());
    }
}

impl Drop for JobLock<'_> {
    fn drop(&mut self) {
        // After a panic the process ends, and readers see that from its PID.
        if !std::thread::panicking() {
            let _ = self.attempt.0.store.set_activity("");
        }
    }
}

impl<'e> Attempt<'e> {
    fn take(context: &'e Context) -> Result<Self, Fault> {
        let live = &context.live;
        let mut shared = await_announcement(live);
        if shared.stopping {
            return Err(Fault::new(FaultKind::Busy, "migd is stopping; try again in a moment"));
        }
        if shared.activity.is_some() {
            return Err(busy());
        }
        shared.activity = Some(Activity::Changing);
        shared.lock_attempts += 1;
        live.cancel.store(false, Ordering::SeqCst);
        Ok(Self(context))
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.0.live.update(|shared| {
            shared.activity = None;
            shared.progress = None;
            shared.reading = None;
            shared.final_failure = None;
            shared.cancelled_by = None;
        });
    }
}

/// Waits until this process's owner of the lock has announced a job or released the lock, for at most [`BRIEF_HOLD`].
/// Returns the shared state.
pub fn await_announcement(live: &Live) -> MutexGuard<'_, Shared> {
    live.wait_while(BRIEF_HOLD, |shared| shared.activity.is_some() && shared.progress.is_none())
}

pub fn lock_owner(context: &Context) -> LockOwner {
    loop {
        let (activity, lock_attempts) = {
            let shared = context.live.shared();
            (shared.activity, shared.lock_attempts)
        };
        if let Some(activity) = activity {
            return LockOwner::Own(activity);
        }
        match owner_on_disk(context) {
            // Another thread of this process took the lock meanwhile, and may be the owner that was seen. Look again.
            LockOwner::Other(_) if context.live.shared().lock_attempts != lock_attempts => {}
            owner => return owner,
        }
    }
}

fn owner_on_disk(context: &Context) -> LockOwner {
    let notice = || serde_json::from_str::<Notice>(&context.store.activity()?).ok();
    match context.store.try_lock(LockKind::NoJob) {
        Ok(Some(lock)) => LockOwner::Nobody(Some(lock)),
        Ok(None) => LockOwner::Other(notice().map_or(Activity::Changing, |notice| notice.activity)),
        Err(_) => match notice().filter(|notice| is_alive(notice.pid)) {
            Some(notice) => LockOwner::Other(notice.activity),
            None => LockOwner::Nobody(None),
        },
    }
}

fn is_alive(pid: u32) -> bool {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw);
    pid.is_some_and(|pid| test_kill_process(pid) != Err(Errno::SRCH))
}
