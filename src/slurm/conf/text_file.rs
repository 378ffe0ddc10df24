//! Reads and replaces files that are not migd's own.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{Access, access};
use rustix::io::Errno;

use crate::model::{Fault, FaultKind};

const LARGEST_FILE_BYTES: u64 = 16 << 20;
/// The file that migd locks while it replaces another in the same folder, which other nodes may have mounted too.
const LOCK_FILE: &str = ".migd.lock";
/// How long a node waits for its turn at files that nodes share.
pub const TURN_DEADLINE: Duration = Duration::from_secs(60);

/// A file's content, with one character for each byte, so that a comment in any encoding survives an edit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TextFile {
    pub path: PathBuf,
    pub text: String,
}

impl TextFile {
    /// Reads a file. `None` means that there is no such file.
    pub fn read(path: &Path) -> Result<Option<Self>, Fault> {
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(LARGEST_FILE_BYTES + 1).read_to_end(&mut bytes)) {
            Ok(size) if size as u64 > LARGEST_FILE_BYTES => Err(failure("read", path, "it is larger than 16 MiB")),
            Ok(_) => Ok(Some(Self { path: path.to_owned(), text: bytes.into_iter().map(char::from).collect() })),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(failure("read", path, error)),
        }
    }

    pub fn with_text(&self, text: String) -> Self {
        Self { path: self.path.clone(), text }
    }

    pub fn save(&self) -> Result<(), Fault> {
        replace(&self.path, &bytes(&self.text)).inspect(|()| tracing::info!("rewrote {}", self.path.display()))
    }

    /// Saves it in the place of `old`. It does not, and returns false, if someone has changed the file since.
    pub fn save_over(&self, old: &Self) -> Result<bool, Fault> {
        let _lock = lock_beside(&self.path).map_err(|error| failure("write", &self.path, error))?;
        let is_as_read = Self::read(&self.path)?.map(|now| now.text).unwrap_or_default() == old.text;
        if is_as_read { self.save().map(|()| true) } else { Ok(false) }
    }

    /// Checks that the file and its folder may be written. It writes nothing, so that any reader may ask.
    pub fn check_access(&self) -> Result<(), Fault> {
        let real = real_path(&self.path);
        // A file that is itself a read-only mount cannot be replaced.
        let allowed = match access(&real, Access::WRITE_OK) {
            Err(Errno::ROFS) => Err(Errno::ROFS),
            _ => access(folder(&real), Access::WRITE_OK),
        };
        allowed.map_err(|error| failure("write", &self.path, error))
    }

    /// Checks that `save` would work, by doing all of it but the rename.
    pub fn rehearse_save(&self) -> Result<(), Fault> {
        stage(&real_path(&self.path), &bytes(&self.text)).map(drop).map_err(|error| failure("write", &self.path, error))
    }

    /// Checks that `save_over` would get its lock.
    pub fn rehearse_lock(&self) -> Result<(), Fault> {
        lock_beside(&self.path).map(drop).map_err(|error| failure("lock", &self.path, error))
    }
}

fn lock_beside(path: &Path) -> io::Result<File> {
    let path = folder(&real_path(path)).join(LOCK_FILE);
    let (file, began) = (File::options().append(true).create(true).mode(0o600).open(&path)?, Instant::now());
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) if began.elapsed() < TURN_DEADLINE => {
                std::thread::sleep(Duration::from_millis(20));
            }
            Err(error) => return Err(io::Error::other(format!("{}: {error}", path.display()))),
        }
    }
}

/// Converts text from a [`TextFile`] back to the file's bytes.
pub fn bytes(text: &str) -> Vec<u8> {
    text.chars().map(|letter| u8::try_from(letter).unwrap_or(b'?')).collect()
}

/// Replaces a file atomically and durably. It keeps its owner and its mode, and a link to it stays a link.
pub fn replace(path: &Path, content: &[u8]) -> Result<(), Fault> {
    let real = real_path(path);
    let replaced = stage(&real, content).and_then(|staged| Ok(staged.persist(&real)?));
    replaced.and_then(|_| File::open(folder(&real))?.sync_all()).map_err(|error| failure("write", path, error))
}

fn stage(path: &Path, content: &[u8]) -> io::Result<tempfile::NamedTempFile> {
    let mut staged = tempfile::Builder::new().prefix(".migd").tempfile_in(folder(path))?;
    let old = fs::metadata(path).ok();
    fchown(&staged, old.as_ref().map(MetadataExt::uid), old.as_ref().map(MetadataExt::gid))?;
    staged.as_file().set_permissions(old.map_or(Permissions::from_mode(0o644), |old| old.permissions()))?;
    staged.write_all(content)?;
    staged.as_file().sync_all()?;
    Ok(staged)
}

fn real_path(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

pub fn folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

pub fn failure(verb: &str, path: &Path, cause: impl std::fmt::Display) -> Fault {
    Fault::new(FaultKind::Storage, format!("cannot {verb} {}: {cause}; check that file and its folder", path.display()))
}
