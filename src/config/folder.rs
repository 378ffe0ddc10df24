//! Sorts a folder of `/etc/migd` into the files to read and those to name as ignored.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::copies::original_of;
use super::printable::shown;
use crate::model::{Fault, FaultKind};

/// The most names in one folder, not counting leftovers.
const MAX_FILES: usize = 1000;
/// The most warnings about one kind of file. Every job stores and logs each of them.
const MAX_WARNINGS: usize = 10;

/// What editors, patch and package managers leave beside a file, and notes for people.
const LEFTOVER_EXTENSIONS: [&str; 13] =
    ["bak", "disabled", "md", "new", "old", "orig", "rej", "rpmnew", "rpmorig", "rpmsave", "save", "swp", "tmp"];

/// What a folder holds, in name order and without leftovers.
#[derive(Debug, Default, Hash)]
pub struct Listing {
    /// A dangling link counts as a file, so that reading it gives a message.
    pub files: Vec<PathBuf>,
    /// Backups of other files, each with the path of its original.
    pub copies: Vec<(PathBuf, PathBuf)>,
    /// Folders, and pipes and devices, which could block a reader for ever.
    pub others: Vec<PathBuf>,
}

/// Lists a folder. One that is missing is empty, unless a link to it is there.
pub fn list(dir: &Path, kind: FaultKind) -> Result<Listing, Fault> {
    let names = match names_in(dir) {
        Ok(names) => names,
        Err(error) => match broken_link(dir) {
            Some(cause) => return Err(Fault::new(kind, cause)),
            None if error.kind() == ErrorKind::NotFound => Vec::new(),
            None => {
                return Err(Fault::new(kind, format!("cannot list {}: {error}; check its permissions", shown(dir))));
            }
        },
    };
    if names.len() > MAX_FILES {
        return Err(Fault::new(kind, format!("{} holds more than {MAX_FILES} files; remove or join some", shown(dir))));
    }
    let (files, others): (Vec<_>, Vec<_>) =
        names.into_iter().partition(|path| fs::metadata(path).map_or(true, |metadata| metadata.is_file()));
    let names: BTreeSet<String> = files.iter().map(|path| name_of(path)).collect();
    let mut listing = Listing { others, ..Listing::default() };
    for path in files {
        match original_of(&name_of(&path), &names) {
            Some(original) => listing.copies.push((path, dir.join(original))),
            None => listing.files.push(path),
        }
    }
    Ok(listing)
}

/// The message for a link on the way to `path` that leads nowhere, if there is one.
pub fn broken_link(path: &Path) -> Option<String> {
    let link = path.ancestors().find(|path| path.is_symlink() && !path.exists())?;
    Some(format!(
        "{} is a link to {}, which migd cannot reach (the daemon's sandbox hides /home, /root, /tmp and /var/tmp); \
         replace the link with a copy of its target",
        shown(link),
        shown(&fs::read_link(link).ok()?)
    ))
}

/// The warning for a backup that is not read.
pub fn copy_warning((copy, original): &(PathBuf, PathBuf)) -> String {
    format!("{} is ignored as a copy of {}; move it away, or end its name with .bak", shown(copy), shown(original))
}

/// The first few of `warnings`, and a line that counts the rest.
pub fn first_few(warnings: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut warnings = warnings.into_iter();
    let mut few: Vec<String> = warnings.by_ref().take(MAX_WARNINGS).collect();
    match warnings.count() {
        0 => {}
        more => few.push(format!("there are {more} more warnings of this kind; fix those above to see them")),
    }
    few
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The sorted paths, up to one more than the limit.
fn names_in(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(dir)?.map(|entry| entry.map(|entry| entry.path()));
    let wanted = paths.filter(|path| !path.as_ref().is_ok_and(|path| is_leftover(path)));
    let mut paths = wanted.take(MAX_FILES + 1).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

fn is_leftover(path: &Path) -> bool {
    let name = name_of(path);
    let extension = path.extension().unwrap_or_default().to_string_lossy();
    name.starts_with(['.', '#'])
        || name.starts_with("README")
        || name.ends_with('~')
        || extension.starts_with("dpkg-")
        || extension.starts_with("ucf-")
        || LEFTOVER_EXTENSIONS.contains(&&*extension)
}
