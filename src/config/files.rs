//! Reading files and folders of them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::toml_syntax;
use crate::model::{Fault, FaultKind, MAX_DOCUMENT_BYTES};

/// What editors, patch and package managers leave beside a file, and notes for people.
const SKIPPED_EXTENSIONS: [&str; 13] =
    ["bak", "disabled", "md", "new", "old", "orig", "rej", "rpmnew", "rpmorig", "rpmsave", "save", "swp", "tmp"];

/// A layout file's text. `-` is standard input.
pub fn read_document(path: &Path) -> Result<String, Fault> {
    match path == Path::new("-") {
        true => read_text("standard input", Ok(io::stdin()), FaultKind::InvalidLayout),
        false => read_file(path, FaultKind::InvalidLayout),
    }
}

pub fn read_file(path: &Path, kind: FaultKind) -> Result<String, Fault> {
    read_text(&path.display().to_string(), File::open(path), kind)
}

fn read_text(origin: &str, source: io::Result<impl Read>, kind: FaultKind) -> Result<String, Fault> {
    let mut bytes = Vec::new();
    source.and_then(|source| source.take(MAX_DOCUMENT_BYTES as u64 + 1).read_to_end(&mut bytes)).map_err(|error| {
        Fault::new(kind, format!("cannot read {origin}: {error}; check the path and its permissions"))
    })?;
    check_size(origin, bytes.len(), kind)?;
    // No layout holds a NUL, and no D-Bus string can.
    let valid = bytes.utf8_chunks().next().and_then(|chunk| chunk.valid().split('\0').next()).unwrap_or_default();
    if valid.len() < bytes.len() {
        let at = toml_syntax::position(valid, valid.len());
        return Err(at
            .mistake("this is not UTF-8 text; save the file with the UTF-8 encoding")
            .into_fault(kind, origin));
    }
    Ok(valid.trim_start_matches('\u{feff}').to_owned())
}

pub fn check_size(origin: &str, bytes: usize, kind: FaultKind) -> Result<(), Fault> {
    if bytes <= MAX_DOCUMENT_BYTES {
        return Ok(());
    }
    Err(Fault::new(kind, format!("{origin} is larger than the limit of {} MiB; split it", MAX_DOCUMENT_BYTES >> 20)))
}

/// The files of a folder in name order, without leftovers. A missing folder has none.
pub fn files_in(dir: &Path, kind: FaultKind) -> Result<Vec<PathBuf>, Fault> {
    let listing = fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = match listing {
        Ok(paths) => paths,
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        Err(error) => {
            return Err(Fault::new(kind, format!("cannot list {}: {error}; check its permissions", dir.display())));
        }
    };
    // Opening a pipe would block for ever. A dangling link stays in, so that reading it gives a message.
    paths.retain(|path| !is_leftover(path) && fs::metadata(path).map_or(true, |metadata| metadata.is_file()));
    paths.sort();
    Ok(paths)
}

fn is_leftover(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let extension = path.extension().unwrap_or_default().to_string_lossy();
    name.starts_with(['.', '#'])
        || name.starts_with("README")
        || name.ends_with('~')
        || extension.starts_with("dpkg-")
        || extension.starts_with("ucf-")
        || SKIPPED_EXTENSIONS.contains(&&*extension)
}
