//! Replaces a file so that a crash or a power cut leaves the old one or the new.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::disk::Disk;

/// Writes beside `path`, syncs, renames, and syncs the folder.
pub fn replace_file(disk: &dyn Disk, path: &Path, text: &str) -> io::Result<()> {
    let staged = stage(disk, path, text)?;
    disk.rename(&staged, path)?;
    sync_name(disk, path)
}

/// Makes a file's name durable.
pub fn sync_name(disk: &dyn Disk, path: &Path) -> io::Result<()> {
    disk.sync(folder(path))?;
    // The folder may have been created just now, so sync its own name too.
    disk.sync(folder(folder(path)))
}

/// Removes a file durably. One that is absent is no error.
pub fn remove_file(disk: &dyn Disk, path: &Path) -> io::Result<()> {
    match disk.remove(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.and_then(|()| disk.sync(folder(path))),
    }
}

/// Writes and syncs a temporary file beside `path`, under a name that node_exporter and Node Feature Discovery both
/// ignore.
pub fn stage(disk: &dyn Disk, path: &Path, text: &str) -> io::Result<PathBuf> {
    let staged = path.with_file_name(format!(".{}.new", path.file_name().unwrap_or_default().display()));
    disk.create_dir(folder(path))?;
    disk.write(&staged, text).and_then(|()| disk.sync(&staged)).inspect_err(|_| {
        let _ = disk.remove(&staged);
    })?;
    Ok(staged)
}

pub fn folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
