//! One state file in the hands of the lock's holder, who has two ways to write it.

use super::error::StoreError;
use super::files::{Loaded, Store};
use super::format::Format;

/// A state file, loaded for writing.
pub struct Owned<'s, T> {
    store: &'s Store,
    loaded: Loaded<T>,
}

impl<'s, T: Format> Owned<'s, T> {
    pub fn load(store: &'s Store) -> Self {
        Self { store, loaded: store.load() }
    }

    pub fn value(&self) -> &T {
        &self.loaded.value
    }

    pub fn unreadable(&self) -> Option<&StoreError> {
        self.loaded.unreadable.as_ref()
    }

    /// Makes a change that must outlive a power cut. On an error nothing has changed.
    pub fn commit(&mut self, change: impl FnOnce(&mut T)) -> Result<(), StoreError> {
        if let Some(error) = self.unreadable() {
            return Err(error.clone());
        }
        let before = self.value().clone();
        let written = self.keep(change);
        if written.is_err() {
            // The rename may have gone through although its sync did not.
            let _ = self.keep(|value| *value = before);
        }
        written
    }

    /// Makes a change that holds whatever the disk says, such as the end of a job. If the file cannot be written,
    /// a copy in the runtime folder stands in for it, and the error says why.
    pub fn keep(&mut self, change: impl FnOnce(&mut T)) -> Result<(), StoreError> {
        let before = self.value().clone();
        change(&mut self.loaded.value);
        let on_disk = match self.loaded.stale.take() {
            None if before == self.loaded.value => return Ok(()),
            None => before,
            Some((on_disk, why)) => {
                // The copy outranks the file, so it may never be the older of the two.
                if before != self.loaded.value {
                    let _ = self.store.save_copy(self.value(), &why);
                }
                let written = self.write().and_then(|()| self.store.remove_copy::<T>());
                self.loaded.stale = written.is_err().then_some((on_disk, why));
                return written;
            }
        };
        self.write().inspect_err(|why| {
            let _ = self.store.save_copy(&self.loaded.value, why);
            self.loaded.stale = Some((on_disk, why.clone()));
        })
    }

    /// Lets the next write replace a damaged file. Says whether it was damaged.
    pub fn discard_damage(&mut self) -> bool {
        let Some(damage) = self.loaded.unreadable.take_if(|error| error.is_damage()) else { return false };
        self.loaded.stale.get_or_insert((T::default(), damage));
        true
    }

    fn write(&self) -> Result<(), StoreError> {
        self.unreadable().cloned().map_or_else(|| self.store.save(self.value()), Err)
    }
}
