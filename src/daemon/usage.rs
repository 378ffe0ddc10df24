//! The latest measurement of the instances' use, which callers share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use crate::engine::Engine;
use crate::model::{Fault, Usage, Viewer};

/// Users other than root get a measurement this old rather than a new one.
const SHORTEST_REUSE: Duration = Duration::from_secs(1);
/// However many of them watch, they keep the driver open for at most one part in this many.
const REUSE_FACTOR: u32 = 10;

struct Measurement {
    usage: Result<Usage, Fault>,
    taken: Instant,
    took: Duration,
}

/// Whoever measures holds it, so there is one measurement at a time.
#[derive(Default)]
pub struct LatestUsage(Arc<Mutex<Option<Measurement>>>);

impl LatestUsage {
    /// Waits for the measurement under way, and gives the work that answers `viewer`. That ends even if nobody waits.
    pub async fn turn(&self, viewer: &Viewer) -> impl FnOnce(&Engine) -> Result<Usage, Fault> + use<> {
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
