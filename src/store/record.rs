//! Small files that are written without the job lock, because each has one writer or a lock of its own.

use std::path::PathBuf;

use super::error::StoreError;
use super::files::Store;
use super::format::Format;

/// A file that any holder of a [`Store`] may replace.
pub trait Record: Format {
    /// Whether it lies in the state folder. Otherwise it lies in the runtime folder, and ends with the boot.
    const OUTLASTS_BOOT: bool = false;
}

impl Store {
    /// Reads a record. `None` means that there is no such file.
    pub fn record<T: Record>(&self) -> Result<Option<T>, StoreError> {
        self.read_file(&self.record_path::<T>())
    }

    pub fn save_record<T: Record>(&self, record: &T) -> Result<(), StoreError> {
        self.write_file(&self.record_path::<T>(), record)
    }

    /// Removes a record, and says whether there was one.
    pub fn remove_record<T: Record>(&self) -> Result<bool, StoreError> {
        let existed = !matches!(self.record::<T>(), Ok(None));
        self.remove_file::<T>(&self.record_path::<T>()).map(|()| existed)
    }

    fn record_path<T: Record>(&self) -> PathBuf {
        if T::OUTLASTS_BOOT { self.state_path::<T>() } else { self.runtime_path::<T>() }
    }
}
