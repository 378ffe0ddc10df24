//! The latest measurement of the instances' use, which callers share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use crate::engine::Engine;
use crate::model::{Fault, Usage, Viewer};

/// How long at least a measurement serves users other than root.
const SHORTEST_REUSE: Duration = Duration::from_secs(1);
/// It also serves them for this many times as long as it took, so that they cannot keep the driver open.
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
    /// Waits for the measurement under way, and gives the work that answers `viewer`. That ends even if nobody waits.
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
