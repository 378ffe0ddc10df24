//! The latest read of the GPUs, which callers share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, Shared};

use super::view::View;
use crate::engine::Reading;
use crate::model::{Progress, Status};

/// The shortest time for which a read is reused for users other than root. Each new read opens a session, which would
/// make a reset or a mode change fail.
const SHORTEST_REUSE: Duration = Duration::from_secs(5);
/// A read is also reused for this many times its own duration, so that those users cannot keep a slow driver busy.
const REUSE_FACTOR: u32 = 20;
/// How long a status is reused for those users during a job. Computing one for each call would take CPU time from the
/// job.
const MID_JOB_REUSE: Duration = Duration::from_millis(500);

/// One read, and the status that follows from it.
pub struct Snapshot {
    pub reading: Reading,
    pub status: Arc<Status>,
    pub taken: Instant,
    pub took: Duration,
    /// The view's generation and the engine's job stamp at the time.
    pub stamp: (u64, (u64, bool)),
}

impl Snapshot {
    /// Whether it is recent enough for a user other than root.
    pub fn is_recent(&self) -> bool {
        self.taken.elapsed() < SHORTEST_REUSE.max(self.took * REUSE_FACTOR)
    }

    /// Whether it is recent enough for such a user during a job. It never is once the GPUs are final, because a client
    /// that starts then needs the new layout.
    pub fn is_recent_in(&self, view: &View) -> bool {
        let stage = |job: &Progress| (job.id, job.phase);
        !view.gpus_final
            && self.stamp.0 == view.generation
            && self.status.job.as_ref().map(stage) == view.job.as_ref().map(stage)
            && self.taken.elapsed() < MID_JOB_REUSE
    }
}

/// A read under way, which any number of callers can await.
pub type PendingSnapshot = Shared<BoxFuture<'static, Arc<Snapshot>>>;

/// The latest read and the one under way, behind a lock.
#[derive(Default)]
pub struct Snapshots(Mutex<Slots>);

#[derive(Default)]
pub struct Slots {
    /// The read under way.
    pub pending: Option<PendingSnapshot>,
    /// The last snapshot that was read from the driver.
    pub latest: Option<Arc<Snapshot>>,
    /// The last snapshot that was made from a job's read. It is dropped at the next read from the driver.
    pub mid_job: Option<Arc<Snapshot>>,
}

impl Snapshots {
    pub fn slots(&self) -> MutexGuard<'_, Slots> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
