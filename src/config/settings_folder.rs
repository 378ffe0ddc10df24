//! `config.toml` and `config.d/*.toml` to the settings in force, with what was left out on the way.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::folder::{self, Listing};
use super::last_good::LastGood;
use super::layout_folder::list_layout_files;
use super::printable::shown;
use super::settings::{DroppedUnit, Layers};
use super::unread::{self, Unread};
use super::{files, pasted};
use crate::model::{Fault, FaultKind, Settings};

const KIND: FaultKind = FaultKind::InvalidSettings;
const MAIN_FILE: &str = "config.toml";
/// The most text in all settings files together. They are parsed for every request.
const MAX_SETTINGS_BYTES: usize = 128 << 10;

/// What a folder of settings amounts to.
#[derive(Debug, Clone, Default)]
pub struct LoadedSettings {
    /// While there is a fault, each key has its last good value.
    pub settings: Settings,
    /// The first mistake.
    pub fault: Option<Fault>,
    pub unread: Vec<Unread>,
    pub dropped: Vec<DroppedUnit>,
    /// What to store as the last good settings, if these are sound and differ from the stored ones.
    pub to_store: Option<LastGood>,
}

/// A settings file by its path under the folder, with its text.
type File = (String, Result<String, Fault>);

/// Reads `config.toml`, then `config.d/*.toml` in name order, over `defaults`. Any mistake is an error.
pub fn load_settings(dir: &Path, defaults: Settings) -> Result<Settings, Fault> {
    let LoadedSettings { settings, fault, .. } = read_settings(dir, &defaults, None);
    fault.map_or(Ok(settings), Err)
}

/// Like `load_settings`, but goes on after a mistake. `last_good` is the path of a [`LastGood`].
pub fn read_settings(dir: &Path, defaults: &Settings, last_good: Option<&Path>) -> LoadedSettings {
    let drop_ins = folder::list(&dir.join("config.d"), KIND);
    // Without the site's layouts, a request would get the generated layout of the same name.
    let layouts = list_layout_files(&dir.join("layouts.d"), KIND);
    let lacks_layouts = layouts.is_err();
    let folder_fault = drop_ins.as_ref().and(layouts.as_ref()).err().cloned();
    let drop_ins = drop_ins.unwrap_or_default();
    let mut unread = unread::find(dir, &drop_ins, &layouts.unwrap_or_default());
    let stored = last_good.and_then(LastGood::read);
    unread.extend(last_good.filter(|_| stored.is_none()).map(unread::later_version));
    let files = read_files(dir, &drop_ins);

    match folder_fault.map_or_else(|| merge_all(dir, defaults, &files), Err) {
        Ok(layers) => {
            let (settings, dropped) = layers.finish();
            let good = || LastGood::of(sound(&files));
            let to_store = stored.and_then(|stored| Some(good()).filter(|good| *good != stored));
            LoadedSettings { settings, fault: None, unread, dropped, to_store }
        }
        Err(fault) => {
            let (settings, dropped) = merge_sound(defaults, &files, stored.as_ref()).finish();
            // An edit that is only half done must not bring a new layout.
            let layout = merge_sound(defaults, &[], stored.as_ref()).finish().0.layout.filter(|_| !lacks_layouts);
            let settings = Settings { layout, ..settings };
            LoadedSettings { settings, fault: Some(fault), unread, dropped, to_store: None }
        }
    }
}

/// Reads the files, up to the first that passes the limit.
fn read_files(dir: &Path, drop_ins: &Listing) -> Vec<File> {
    let main = Some(dir.join(MAIN_FILE)).filter(|path| path.is_symlink() || path.try_exists().unwrap_or(true));
    let paths: Vec<&PathBuf> = main.iter().chain(drop_ins.files.iter().filter(|path| unread::is_toml(path))).collect();
    let (mut files, mut bytes) = (Vec::new(), 0);
    for path in paths {
        let name = path.strip_prefix(dir).unwrap_or(path).to_string_lossy().into_owned();
        let metadata = path.metadata().ok();
        bytes += metadata.as_ref().map_or(0, |metadata| metadata.len());
        let refusal = |cause: &str| Err(Fault::new(KIND, format!("{} {cause}", shown(path))));
        if bytes > MAX_SETTINGS_BYTES as u64 {
            let limit = MAX_SETTINGS_BYTES >> 10;
            files.push((name, refusal(&format!("takes the settings past their limit of {limit} KiB; shorten them"))));
            break;
        }
        files.push(match metadata {
            // Opening a pipe would block for ever. A link to /dev/null is the usual way to mask a file.
            Some(metadata) if !metadata.is_file() && path.canonicalize().is_ok_and(|it| it != *"/dev/null") => {
                (name, refusal("is not a regular file; replace or remove it"))
            }
            _ => (name, files::read_file(path, KIND)),
        });
    }
    files
}

fn sound(files: &[File]) -> impl Iterator<Item = (&str, &str)> {
    files.iter().filter_map(|(name, text)| Some((name.as_str(), text.as_deref().ok()?)))
}

fn merge_all(dir: &Path, defaults: &Settings, files: &[File]) -> Result<Layers, Fault> {
    let mut layers = Layers::over(defaults);
    for (name, text) in files {
        let text = text.as_ref().map_err(Fault::clone)?;
        let refuse = |mistake| pasted::blame(text, mistake).into_fault(KIND, &shown(&dir.join(name)));
        layers.add(&pasted::tidied(text)).map_err(refuse)?;
    }
    Ok(layers)
}

/// Merges each file's last good text, and then the valid keys of its present text. Those keys count because a file may
/// never have been good, and the edit that broke it may also have named a new client.
fn merge_sound(defaults: &Settings, files: &[File], last_good: Option<&LastGood>) -> Layers {
    let none = BTreeMap::new();
    let earlier = last_good.map_or(&none, |good| &good.files);
    let names = earlier.keys().chain(files.iter().map(|(name, _)| name));
    let in_order: BTreeSet<(bool, &String)> = names.map(|name| (name != MAIN_FILE, name)).collect();
    let mut layers = Layers::over(defaults);
    for (_, name) in in_order {
        let now = sound(files).find(|(found, _)| found == name).map(|(_, text)| text);
        for text in earlier.get(name).map(String::as_str).into_iter().chain(now) {
            layers.add_sound_keys(&pasted::tidied(text));
        }
    }
    layers
}
