//! The administrator's files. They are read afresh for each request, so an edit needs no restart.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use crate::config::{self, EmptyFiles};
use crate::model::{Fault, LayoutList, Settings};

/// Where the settings and the named layouts come from.
pub trait Sources: Send + Sync {
    fn settings(&self) -> Result<Settings, Fault>;
    /// As much as can be read of settings that have a mistake.
    fn salvaged_settings(&self) -> Settings;
    fn layouts(&self) -> Arc<LayoutList>;
}

/// `/etc/migd`.
pub struct ConfigFolder {
    path: PathBuf,
    defaults: Settings,
    empty_files: EmptyFiles,
    /// The layouts with a hash of their files, because parsing a large one takes a thousand times as long as reading it.
    parsed: Mutex<Option<(u64, Arc<LayoutList>)>>,
}

impl ConfigFolder {
    pub fn new(path: PathBuf, defaults: Settings, empty_files: EmptyFiles) -> Self {
        Self { path, defaults, empty_files, parsed: Mutex::default() }
    }
}

impl Sources for ConfigFolder {
    fn settings(&self) -> Result<Settings, Fault> {
        config::load_settings(&self.path, self.defaults.clone())
    }

    fn salvaged_settings(&self) -> Settings {
        config::salvage_settings(&self.path, self.defaults.clone())
    }

    fn layouts(&self) -> Arc<LayoutList> {
        let folder = self.path.join("layouts.d");
        let hash = config::hash_folder(&folder);
        let mut parsed = self.parsed.lock().unwrap_or_else(PoisonError::into_inner);
        parsed.take_if(|(known, _)| *known != hash);
        parsed.get_or_insert_with(|| (hash, config::load_layouts_with(&folder, self.empty_files).into())).1.clone()
    }
}
