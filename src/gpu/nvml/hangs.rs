//! Which GPUs have hung, so that a read does not wait the whole deadline for a dead card each time.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::wire::Which;

/// The deadline of a GPU that has hung. One that has recovered answers well within it, if it is kept initialised.
pub const PROBE: Duration = Duration::from_secs(2);
/// How long a hang is remembered. Then the GPU gets the whole deadline again, which a GPU without persistence may need.
const REMEMBERED: Duration = Duration::from_secs(30 * 60);

/// When each GPU last missed a whole deadline. Clones share the record.
#[derive(Debug, Clone, Default)]
pub struct Hangs(Arc<Mutex<BTreeMap<Which, Instant>>>);

impl Hangs {
    pub fn has(&self, gpu: Which) -> bool {
        self.times().get(&gpu).is_some_and(|since| since.elapsed() < REMEMBERED)
    }

    pub fn add(&self, gpu: Which) {
        if !self.has(gpu) {
            self.times().insert(gpu, Instant::now());
        }
    }

    pub fn remove(&self, gpu: Which) {
        self.times().remove(&gpu);
    }

    fn times(&self) -> MutexGuard<'_, BTreeMap<Which, Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
