//! Reads a file as text, within the limit on its size.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::folder::broken_link;
use super::printable::shown;
use super::toml_syntax;
use crate::model::{Fault, FaultKind, MAX_DOCUMENT_BYTES};

/// A layout file's text. `-` is standard input.
pub fn read_document(path: &Path) -> Result<String, Fault> {
    match path == Path::new("-") {
        true => read_text("standard input", Ok(io::stdin()), FaultKind::InvalidLayout),
        false => read_file(path, FaultKind::InvalidLayout),
    }
}

pub fn read_file(path: &Path, kind: FaultKind) -> Result<String, Fault> {
    read_text(&shown(path), File::open(path), kind)
        .map_err(|fault| broken_link(path).map_or(fault, |cause| Fault::new(kind, cause)))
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

/// The first bytes of a file.
pub fn head_of(path: &Path, most: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(most as u64).read_to_end(&mut bytes).map(|_| bytes)
}
