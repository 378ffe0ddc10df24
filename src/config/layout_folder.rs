//! `layouts.d`: a folder of layout files, each of which may be broken by itself.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use super::document::Document;
use super::files::{files_in, read_file};
use crate::model::{FaultKind, KnownLayout, LayoutList, MAX_DOCUMENT_BYTES};

/// The words of a file that does not parse. Any may be a layout that is meant to replace another of its name.
fn names_in_unparsed(path: &Path) -> Vec<String> {
    let bytes = head_of(path).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let code = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let words = code.flat_map(|line| line.split(|c: char| c.is_whitespace() || "\"'{}[],:=".contains(c)));
    words.map(|word| word.trim_start_matches("mig-configs.").to_owned()).collect()
}

/// What an empty file in the folder of layouts means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EmptyFiles {
    /// A write that went wrong.
    Broken,
    /// Nothing. On Talos a file that is taken out of the service's config stays as an empty mount point.
    Skipped,
}

/// A hash of the names and contents of a folder's files, which changes when any of them does.
pub fn hash_folder(dir: &Path) -> u64 {
    let mut hasher = DefaultHasher::new();
    let paths = files_in(dir, FaultKind::InvalidLayout).map_err(|fault| fault.message);
    paths.hash(&mut hasher);
    for path in paths.iter().flatten() {
        head_of(path).map_err(|error| error.kind()).hash(&mut hasher);
    }
    hasher.finish()
}

/// As much of a file as shows whether it is within the limit.
fn head_of(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_DOCUMENT_BYTES as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
}

/// Every layout in a folder. What is broken becomes a warning and leaves the rest usable.
pub fn load_layouts(dir: &Path) -> LayoutList {
    load_layouts_with(dir, EmptyFiles::Broken)
}

pub fn load_layouts_with(dir: &Path, empty_files: EmptyFiles) -> LayoutList {
    let mut warnings = Vec::new();
    let mut layouts = Vec::new();
    let mut broken = BTreeMap::new();
    let mut defined_in: HashMap<String, String> = HashMap::new();
    let paths = files_in(dir, FaultKind::InvalidLayout).unwrap_or_else(|fault| {
        warnings.push(fault.message);
        Vec::new()
    });
    for path in paths {
        if empty_files == EmptyFiles::Skipped && fs::metadata(&path).is_ok_and(|metadata| metadata.len() == 0) {
            continue;
        }
        let file = path.display().to_string();
        let document = match read_file(&path, FaultKind::InvalidLayout).and_then(|text| Document::parse(&file, &text)) {
            Ok(document) => document,
            Err(fault) => {
                for name in names_in_unparsed(&path) {
                    if name.starts_with("all-") || defined_in.contains_key(&name) {
                        defined_in.insert(name.clone(), file.clone());
                        broken.insert(name, fault.clone());
                    }
                }
                warnings.push(fault.message.clone());
                broken.insert(file, fault);
                continue;
            }
        };
        for (name, layout) in document.into_layouts() {
            if let Some(earlier) = defined_in.insert(name.clone(), file.clone()) {
                warnings.push(format!("{file}: layout {name:?} replaces the one in {earlier}"));
                broken.remove(&name);
            }
            match layout {
                Ok(layout) => layouts.push(Arc::new(KnownLayout { layout, file: Some(file.clone()) })),
                Err(fault) => {
                    warnings.push(fault.message.clone());
                    broken.insert(name, fault);
                }
            }
        }
    }
    // A broken definition replaces too: the administrator no longer wants the earlier one.
    layouts.retain(|known| known.file.as_ref() == defined_in.get(&known.layout.name));
    LayoutList { layouts, warnings, broken }
}
