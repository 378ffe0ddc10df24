//! `layouts.d`: a folder of layout files, each of which may be broken by itself.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::Arc;

use super::budget::Budget;
use super::document::Document;
use super::files::{head_of, read_file};
use super::folder::{self, Listing};
use super::printable::shown;
use super::suggest;
use crate::model::{Fault, FaultKind, KnownLayout, LayoutList, MAX_DOCUMENT_BYTES};

/// The most text in the folder. Every request reads all of it, to see whether it has changed.
const MAX_FOLDER_BYTES: u64 = 4 << 20;
/// The most generated names that files which do not parse can block. A host has a few dozen.
const MAX_BLOCKED_NAMES: usize = 1000;

/// What an empty file in the folder of layouts means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EmptyFiles {
    /// A write that went wrong.
    Broken,
    /// Nothing. On Talos a file that is taken out of the service's config stays as an empty mount point.
    Skipped,
}

/// Lists the folder, unless it is out of reach or past its limits.
pub fn list_layout_files(dir: &Path, kind: FaultKind) -> Result<Listing, Fault> {
    let listing = folder::list(dir, kind)?;
    let sizes = listing.files.iter().filter_map(|path| fs::metadata(path).ok());
    if sizes.map(|file| file.len().min(MAX_DOCUMENT_BYTES as u64)).sum::<u64>() > MAX_FOLDER_BYTES {
        let limit = MAX_FOLDER_BYTES >> 20;
        return Err(Fault::new(kind, format!("{} holds more than {limit} MiB; remove some files", shown(dir))));
    }
    Ok(listing)
}

/// A hash of the names and contents of a folder's files, which changes when any of them does.
pub fn hash_folder(dir: &Path) -> u64 {
    let mut hasher = DefaultHasher::new();
    let listing = list_layout_files(dir, FaultKind::InvalidLayout).map_err(|fault| fault.message);
    listing.hash(&mut hasher);
    for path in listing.iter().flat_map(|listing| &listing.files) {
        head_of(path, MAX_DOCUMENT_BYTES + 1).map_err(|error| error.kind()).hash(&mut hasher);
    }
    hasher.finish()
}

/// Every layout in a folder. What is broken becomes a warning and leaves the rest usable.
pub fn load_layouts(dir: &Path) -> LayoutList {
    load_layouts_with(dir, EmptyFiles::Broken)
}

pub fn load_layouts_with(dir: &Path, empty_files: EmptyFiles) -> LayoutList {
    let listing = match list_layout_files(dir, FaultKind::InvalidLayout) {
        Ok(listing) => listing,
        Err(fault) => return LayoutList { warnings: vec![fault.message], ..LayoutList::default() },
    };
    let mut loader = Loader::default();
    for path in &listing.files {
        if empty_files == EmptyFiles::Broken || !fs::metadata(path).is_ok_and(|metadata| metadata.len() == 0) {
            loader.read(path);
        }
    }
    let Loader { mut list, defined_in, .. } = loader;
    // A broken definition replaces too: the administrator no longer wants the earlier one.
    list.layouts.retain(|known| known.file.as_deref() == defined_in.get(&known.layout.name).map(|file| &**file));
    let no_file =
        |path: &_| format!("{} is ignored, because it is not a regular file; move it away", shown(Path::new(path)));
    let ignored = listing.copies.iter().map(folder::copy_warning).chain(listing.others.iter().map(no_file));
    LayoutList { warnings: [folder::first_few(ignored), folder::first_few(list.warnings)].concat(), ..list }
}

/// The files that have been read so far.
#[derive(Default)]
struct Loader {
    list: LayoutList,
    /// The last file that has each name.
    defined_in: HashMap<String, Arc<str>>,
    budget: Budget,
}

impl Loader {
    fn read(&mut self, path: &Path) {
        let file: Arc<str> = shown(path).into();
        // A file that is refused keeps no memory, and so takes nothing from the later ones.
        let mut budget = self.budget;
        let text = read_file(path, FaultKind::InvalidLayout);
        match text.and_then(|text| Document::parse_within(&file, &text, &mut budget)) {
            Ok(document) => {
                self.budget = budget;
                self.add(&file, document);
            }
            Err(fault) => self.block_names(path, &file, fault),
        }
    }

    fn add(&mut self, file: &Arc<str>, document: Document) {
        let mut replaced: BTreeMap<Arc<str>, Vec<String>> = BTreeMap::new();
        for (name, layout) in document.into_layouts() {
            if let Some(earlier) = self.defined_in.insert(name.clone(), file.clone()) {
                self.list.broken.remove(&name);
                replaced.entry(earlier).or_default().push(suggest::quoted(&name));
            }
            match layout {
                Ok(layout) => self.list.layouts.push(Arc::new(KnownLayout { layout, file: Some(file.to_string()) })),
                Err(fault) => {
                    self.list.warnings.push(fault.message.clone());
                    self.list.broken.insert(name, fault);
                }
            }
        }
        self.list.warnings.extend(replaced.iter().map(|(earlier, names)| match &names[..] {
            [name] => format!("{file}: layout {name} replaces the one in {earlier}"),
            _ => {
                let names = suggest::listed(&names.iter().map(String::as_str).collect::<Vec<_>>());
                format!("{file}: layouts {names} replace those in {earlier}")
            }
        }));
    }

    /// Notes a file that does not parse. Any word in it may be a layout that is meant to replace another of its name.
    fn block_names(&mut self, path: &Path, file: &Arc<str>, fault: Fault) {
        let bytes = head_of(path, MAX_DOCUMENT_BYTES).unwrap_or_default();
        // Without its zero bytes, the ASCII of a UTF-16 file reads as it should.
        let text = String::from_utf8_lossy(&bytes).replace('\0', "");
        let code = text.lines().filter(|line| !line.trim_start().starts_with('#'));
        let words = code.flat_map(|line| line.split(|c: char| c.is_whitespace() || "\"'{}[],:=".contains(c)));
        for name in words.map(|word| word.trim_start_matches("mig-configs.")) {
            let may_be_generated = name.starts_with("all-") && self.list.broken.len() < MAX_BLOCKED_NAMES;
            if self.defined_in.contains_key(name) || (may_be_generated && name.bytes().all(|it| it.is_ascii_graphic()))
            {
                self.defined_in.insert(name.to_owned(), file.clone());
                self.list.broken.insert(name.to_owned(), fault.clone());
            }
        }
        self.list.warnings.push(fault.message.clone());
        self.list.broken.insert(file.to_string(), fault);
    }
}
