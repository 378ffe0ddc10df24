//! `last-good-settings.json`: the settings files as they were when all of them were last sound.
//!
//! It keeps what the files said, not the settings that resulted, so that a later release's defaults still apply.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::files::read_file;
use super::pasted;
use crate::model::FaultKind;

/// The content of `last-good-settings.json`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastGood {
    version: u32,
    /// From a path under `/etc/migd` to its TOML, without comments. Files that set nothing are left out.
    pub(super) files: BTreeMap<String, String>,
}

impl LastGood {
    /// It lies beside the saved choice, in `/etc`, because the generator runs before `/var` is mounted.
    pub const FILE: &str = "last-good-settings.json";
    const VERSION: u32 = 1;

    pub(super) fn of<'a>(files: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        let plain = |(name, text): (&str, &str)| {
            let table = pasted::tidied(text).parse::<toml::Table>().ok().filter(|table| !table.is_empty())?;
            Some((name.to_owned(), table.to_string()))
        };
        Self { version: Self::VERSION, files: files.filter_map(plain).collect() }
    }

    /// Reads the file. One that is absent or damaged holds nothing. `None` stands for a later version, which must stay.
    pub(super) fn read(path: &Path) -> Option<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let text = path.is_file().then(|| read_file(path, FaultKind::Storage).ok()).flatten().unwrap_or_default();
        if serde_json::from_str::<Header>(&text).is_ok_and(|header| header.version > Self::VERSION) {
            return None;
        }
        Some(serde_json::from_str(&text).unwrap_or_else(|_| Self::of(std::iter::empty())))
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }
}
