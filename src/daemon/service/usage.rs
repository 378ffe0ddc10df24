//! The latest measurement of the instances' use, which callers share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use crate::engine::Engine;
use crate::model::{Fault, Usage, Viewer};

/// The shortest time for which a measurement is reused for users other than root.
const SHORTEST_REUSE: Duration = Duration::from_secs(1);
/// A measurement is also reused for this many times its own duration, so that those users cannot keep a session open.
const REUSE_FACTOR: u32 = 10;

struct Measurement {
    usage: Result<Usage, Fault>,
    taken: Instant,
    took: Duration,
}

/// The latest measurement behind a lock. Whoever measures holds it, so there is one measurement at a time.
#[derive(Default)]
pub struct LatestUsage(Arc<Mutex<Option<Measurement>>>);

impl LatestUsage {
    /// Waits for any measurement under way, and returns a closure that answers `viewer`. The closure holds the lock
    /// until it has finished, even if the caller stops waiting.
    pub async fn permit(&self, viewer: &Viewer) -> impl FnOnce(&Engine) -> Result<Usage, Fault> + use<> {
        let (asked, is_root) = (Instant::now(), *viewer == Viewer::Root);
        let mut latest = self.0.clone().lock_owned().await;
        let serves = move |it: &Measurement| {
            it.taken > asked || (!is_root && it.taken.elapsed() < SHORTEST_REUSE.max(it.took * REUSE_FACTOR))
        };
        move |engine| {
            let measure = || {
                let began = Instant::now();
                Measurement { usage: engine.usage(), took: began.elapsed(), taken: Instant::now() }
            };
            let measurement = latest.take().filter(serves).unwrap_or_else(measure);
            latest.insert(measurement).usage.clone()
        }
    }
}
