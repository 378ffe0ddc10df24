//! `/run/migd/restarted`: an empty file for each service that a job has restarted in this boot.

use std::path::PathBuf;

use super::error::StoreError;
use super::files::Store;

impl Store {
    pub fn watched_clients(&self) -> Vec<String> {
        let files = self.files_in(&self.watched_folder());
        files.iter().filter_map(|file| Some(file.file_name()?.to_str()?.to_owned())).collect()
    }

    /// Adds the services among `units`.
    pub fn watch_clients(&self, units: &[String]) -> Result<(), StoreError> {
        let mut services = units.iter().filter(|unit| unit.ends_with(".service"));
        services.try_for_each(|unit| self.write_unsynced(&self.watched_folder().join(unit), ""))
    }

    pub fn unwatch_clients(&self) -> Result<(), StoreError> {
        self.files_in(&self.watched_folder()).iter().try_for_each(|file| self.unpublish(file))
    }

    fn watched_folder(&self) -> PathBuf {
        self.paths().runtime.join("restarted")
    }
}
