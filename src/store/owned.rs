//! A state file that the job lock's owner has loaded. `commit` and `keep` differ in what happens if a write fails.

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

    /// Makes a change and writes it durably. If the write fails, the change is undone.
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

    /// Makes a change that is kept even if the write fails, such as the end of a job. The value is then saved as a copy
    /// in the runtime folder, and the error is returned.
    pub fn keep(&mut self, change: impl FnOnce(&mut T)) -> Result<(), StoreError> {
        let before = self.value().clone();
        change(&mut self.loaded.value);
        let on_disk = match self.loaded.stale.take() {
            None if before == self.loaded.value => return Ok(()),
            None => before,
            Some((on_disk, why)) => {
                // Readers prefer the copy to the file, so update the copy first.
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
