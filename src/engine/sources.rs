//! The administrator's files. They are read afresh for each request, so an edit needs no restart.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use crate::config::{self, EmptyFiles, LastGood, LoadedSettings};
use crate::model::{Fault, LayoutList, RebootPolicy, Settings};
use crate::store::{self, Paths, RealDisk};

/// Where the settings and the named layouts come from.
pub trait Sources: Send + Sync {
    /// The settings as the files give them, with their fault and what was left out.
    fn loaded_settings(&self) -> LoadedSettings;

    fn layouts(&self) -> Arc<LayoutList>;

    /// This platform's settings where no file says otherwise.
    fn defaults(&self) -> Settings {
        Settings::default()
    }

    /// The settings in force, for whatever can be refused while they have a mistake.
    fn settings(&self) -> Result<Settings, Fault> {
        let loaded = self.loaded_settings();
        loaded.fault.clone().map_or_else(|| Ok(in_force(loaded)), Err)
    }
}

/// The settings that the engine acts on. A mistake must not cost the saved layout, nor bring a reboot.
pub fn in_force(loaded: LoadedSettings) -> Settings {
    let reboot = if reboot_ban(&loaded).is_some() { RebootPolicy::Never } else { loaded.settings.reboot };
    Settings { reboot, ..loaded.settings }
}

/// Why migd does not reboot by itself whatever `reboot` says: what it has not read may forbid that.
pub fn reboot_ban(loaded: &LoadedSettings) -> Option<String> {
    let unread = loaded.unread.iter().find(|unread| unread.is_settings).map(|unread| &unread.warning);
    let cause = loaded.fault.as_ref().map(|fault| &fault.message).or(unread)?;
    Some(format!("it could not read some settings, which might forbid a reboot ({cause})"))
}

/// `/etc/migd`.
pub struct ConfigFolder {
    path: PathBuf,
    defaults: Settings,
    empty_files: EmptyFiles,
    last_good: PathBuf,
    stores_last_good: bool,
    /// Held while the settings are read, so that one thread at a time parses and stores them. It has what this
    /// process last failed to store, so that a read-only disk is logged once.
    unstored: Mutex<Option<LastGood>>,
    /// The layouts with a hash of their files, because parsing a large one takes a thousand times as long as reading it.
    parsed: Mutex<Option<(u64, Arc<LayoutList>)>>,
}

impl ConfigFolder {
    pub fn new(root: &Path, paths: &Paths, defaults: Settings, empty_files: EmptyFiles) -> Self {
        Self {
            path: root.join("etc/migd"),
            defaults,
            empty_files,
            last_good: paths.choice.with_file_name(LastGood::FILE),
            stores_last_good: false,
            unstored: Mutex::default(),
            parsed: Mutex::default(),
        }
    }

    /// Makes it read another folder than `/etc/migd`.
    pub fn at(self, path: PathBuf) -> Self {
        Self { path, ..self }
    }

    /// Makes it store the settings whenever it finds them sound and changed. Only the daemon does.
    pub fn storing_last_good(self) -> Self {
        Self { stores_last_good: true, ..self }
    }
}

impl Sources for ConfigFolder {
    fn loaded_settings(&self) -> LoadedSettings {
        let mut unstored = self.unstored.lock().unwrap_or_else(PoisonError::into_inner);
        let loaded = config::read_settings(&self.path, &self.defaults, Some(&self.last_good));
        if let Some(good) = loaded.to_store.as_ref().filter(|_| self.stores_last_good)
            && let Err(error) = store::replace_file(&RealDisk, &self.last_good, &good.to_json())
            && unstored.replace(good.clone()).as_ref() != Some(good)
        {
            tracing::info!("cannot keep the last good settings in {}: {error}", self.last_good.display());
        }
        loaded
    }

    fn defaults(&self) -> Settings {
        self.defaults.clone()
    }

    fn layouts(&self) -> Arc<LayoutList> {
        let folder = self.path.join("layouts.d");
        let hash = config::hash_folder(&folder);
        let mut parsed = self.parsed.lock().unwrap_or_else(PoisonError::into_inner);
        parsed.take_if(|(known, _)| *known != hash);
        parsed.get_or_insert_with(|| (hash, config::load_layouts_with(&folder, self.empty_files).into())).1.clone()
    }
}
