//! The last read of each GPU. A lease is placed from these, so that it has to read only the GPU that it changes.

use std::sync::{Arc, Mutex, PoisonError};

use crate::model::Gpu;

/// Empty on a host that has no pool.
#[derive(Default)]
pub struct Inventory(Mutex<Vec<Arc<Gpu>>>);

impl Inventory {
    /// Takes in a read of every GPU, in which the leased instances are marked.
    pub fn replace(&self, read: &[Gpu]) {
        self.edit(|gpus| *gpus = read.iter().cloned().map(Arc::new).collect());
    }

    pub(super) fn update(&self, gpu: &Gpu) {
        self.edit(|gpus| {
            if let Some(known) = gpus.iter_mut().find(|known| known.address == gpu.address) {
                *known = Arc::new(gpu.clone());
            }
        });
    }

    pub(super) fn gpus(&self) -> Vec<Arc<Gpu>> {
        self.edit(|gpus| gpus.clone())
    }

    fn edit<T>(&self, edit: impl FnOnce(&mut Vec<Arc<Gpu>>) -> T) -> T {
        edit(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
