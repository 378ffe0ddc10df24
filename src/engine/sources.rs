//! The administrator's files. They are read afresh for each request, so an edit needs no restart.

use std::path::PathBuf;

use crate::config;
use crate::model::{Fault, LayoutList, Settings};

pub trait Sources: Send + Sync {
    fn settings(&self) -> Result<Settings, Fault>;
    /// As much as can be read of settings that have a mistake.
    fn salvaged_settings(&self) -> Settings;
    fn layouts(&self) -> LayoutList;
}

/// `/etc/migd`.
pub struct ConfigFolder {
    pub path: PathBuf,
    pub defaults: Settings,
}

impl Sources for ConfigFolder {
    fn settings(&self) -> Result<Settings, Fault> {
        config::load_settings(&self.path, self.defaults.clone())
    }

    fn salvaged_settings(&self) -> Settings {
        config::salvage_settings(&self.path, self.defaults.clone())
    }

    fn layouts(&self) -> LayoutList {
        config::load_layouts(&self.path.join("layouts.d"))
    }
}
