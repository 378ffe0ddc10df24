//! Finds the files under `/etc/migd` that an administrator may take for settings, and that migd does not read.

use std::path::{Path, PathBuf};

use super::files::head_of;
use super::folder::{self, Listing, name_of};
use super::last_good::LastGood;
use super::manifest::LAYOUTS_KEY;
use super::printable::shown;
use super::{settings_schema, suggest};
use crate::model::{FaultKind, Finding};

/// How much of a file is searched for a setting.
const SEARCHED_BYTES: usize = 16 << 10;
/// How many of the files in a stray folder are searched.
const SEARCHED_FILES: usize = 8;
const OWN_FILES: [&str; 3] = ["config.toml", "selected.toml", LastGood::FILE];
const OWN_FOLDERS: [&str; 2] = ["config.d", "layouts.d"];

/// A file or folder that migd does not read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unread {
    /// Its path, why it is not read, and what to do.
    pub warning: String,
    /// Whether it looks like settings. Those may forbid a reboot.
    pub is_settings: bool,
}

/// What is unread in `dir`, whose `config.d` and `layouts.d` have these listings. Settings come first.
pub fn find(dir: &Path, drop_ins: &Listing, layouts: &Listing) -> Vec<Unread> {
    let top = folder::list(dir, FaultKind::InvalidSettings).unwrap_or_default();
    let is_foreign = |path: &&PathBuf| !OWN_FILES.contains(&&*name_of(path)) && !OWN_FOLDERS.contains(&&*name_of(path));
    let is_misspelt_folder = |path: &&PathBuf| {
        let name = name_of(path);
        name.ends_with(".d") || suggest::closest(&name, &OWN_FOLDERS).is_some()
    };
    let misnamed = drop_ins.files.iter().filter(|path| !is_toml(path) && !is_empty(path)).chain(&drop_ins.others);
    // Scripts, and layouts for `-f`, may lie at the top.
    let beside = top.files.iter().filter(is_foreign).filter(|path| holds_settings(path));
    let folders = top.others.iter().filter(is_foreign).filter(is_misspelt_folder);
    let among_layouts = layouts.files.iter().filter(|path| has_settings_name(path) && holds_settings(path));

    let rule = "settings go in config.toml or config.d/*.toml, and layouts in layouts.d";
    let named = |path: &PathBuf| Unread {
        warning: format!("{} is ignored: {rule}; rename, move or remove it", shown(path)),
        is_settings: holds_settings(path),
    };
    let mut unread: Vec<Unread> = misnamed.chain(beside).chain(folders).chain(among_layouts).map(named).collect();
    // A backup that still ends in .toml may be a file that is meant to be read.
    let backup = |pair: &(PathBuf, _)| Unread { warning: folder::copy_warning(pair), is_settings: is_toml(&pair.0) };
    unread.extend(drop_ins.copies.iter().map(backup));
    unread.sort_by_key(|unread| !unread.is_settings);
    unread
}

/// The stored last good settings of a later release.
pub fn later_version(path: &Path) -> Unread {
    let warning =
        format!("{} is ignored, because a newer migd wrote it; upgrade migd, or remove the file", shown(path));
    Unread { warning, is_settings: false }
}

/// The findings of `doctor` for these files.
pub fn unread_findings(unread: &[Unread]) -> Vec<Finding> {
    let warnings = |is_settings| {
        folder::first_few(unread.iter().filter(|it| it.is_settings == is_settings).map(|it| it.warning.clone()))
    };
    let settings = warnings(true)
        .into_iter()
        .map(|it| Finding::error("files", it, "do that; until then migd does not reboot by itself"));
    settings.chain(warnings(false).into_iter().map(|it| Finding::warning("files", it, "do that"))).collect()
}

pub fn is_toml(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "toml")
}

fn is_empty(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.len() == 0)
}

fn has_settings_name(path: &Path) -> bool {
    let name = name_of(path).to_ascii_lowercase();
    name.contains(".toml") || name.ends_with(".conf")
}

fn holds_settings(path: &Path) -> bool {
    if !path.is_dir() {
        return looks_like_settings(path);
    }
    let listing = folder::list(path, FaultKind::InvalidSettings).unwrap_or_default();
    listing.files.iter().take(SEARCHED_FILES).any(|path| looks_like_settings(path))
}

/// Whether a file sets a key of migd's in any syntax, or is named like settings and sets any key.
fn looks_like_settings(path: &Path) -> bool {
    let Some(bytes) = path.is_file().then(|| head_of(path, SEARCHED_BYTES).ok()).flatten() else {
        return has_settings_name(path);
    };
    // Without the bytes that are not ASCII text, a file in any encoding shows its keys.
    let text: String = bytes.into_iter().filter(|byte| (1..128).contains(byte)).map(char::from).collect();
    let lines = || text.split(['\n', '\r']).map(str::trim).filter(|line| !line.starts_with('#'));
    let mut keys = lines().filter_map(|line| Some(line.split_once(['=', ':', ']'])?.0));
    let is_known = |key: &str| {
        let first = key.split('.').next().unwrap_or(key).trim_matches([' ', '\t', '"', '\'', '[', '{']);
        has_settings_name(path) || settings_schema::is_top_level_key(&first.to_ascii_lowercase())
    };
    !lines().any(|line| line.contains(LAYOUTS_KEY)) && keys.any(is_known)
}
