//! The file operations that the store uses, as a trait, so that tests can simulate power cuts and full disks.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, openat, renameat, unlinkat};

use super::resolve::{self, Missing};
use super::volatile;

/// The largest file that is read. It is far above any file that migd writes, so that a damaged one cannot fill the
/// memory.
const LARGEST_FILE_BYTES: u64 = 16 << 20;

/// A file system. Nothing is durable until it is synced.
pub trait Disk: Send + Sync {
    /// Reads a text file. Fails with `IsADirectory` on a folder, and with `InvalidData` on anything else but a regular
    /// file of text.
    fn read(&self, path: &Path) -> io::Result<String>;
    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>>;
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    /// Creates a new file, after removing any file of that name.
    fn write(&self, path: &Path, text: &str) -> io::Result<()>;
    /// Syncs a file's data, or a directory's names.
    fn sync(&self, path: &Path) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Whether a reboot empties this folder, however often its files are synced.
    fn is_in_memory(&self, folder: &Path) -> io::Result<bool>;
    /// Takes a lock until the value is dropped or the process dies. `None` means that another holds it.
    fn try_lock(&self, path: &Path, exclusive: bool) -> io::Result<Option<Lock>>;
}

/// A lock on a file, which is free again once this is dropped.
pub type Lock = Box<dyn Send + Sync>;

/// The host's file system. It follows no link that another user made and opens only regular files, because some
/// folders, such as node_exporter's, belong to that user.
pub struct RealDisk;

impl Disk for RealDisk {
    fn read(&self, path: &Path) -> io::Result<String> {
        let mut text = String::new();
        let bytes = resolve::regular_file(path)?.take(LARGEST_FILE_BYTES + 1).read_to_string(&mut text)?;
        if bytes as u64 > LARGEST_FILE_BYTES {
            return Err(io::Error::new(ErrorKind::InvalidData, "it is larger than 16 MiB"));
        }
        Ok(text)
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        resolve::folder(path, Missing::Create).map(drop)
    }

    fn write(&self, path: &Path, text: &str) -> io::Result<()> {
        let (folder, name) = resolve::parent(path)?;
        // If the old file cannot be removed, the exclusive create below fails.
        let _ = unlinkat(&folder, name, AtFlags::empty());
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(openat(&folder, name, flags, Mode::from(0o600))?);
        // Set the mode regardless of the umask, because exporters that read these files do not run as root.
        file.set_permissions(fs::Permissions::from_mode(0o644))?;
        file.write_all(text.as_bytes())
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        match resolve::folder(path, Missing::Fail) {
            Ok(folder) => File::from(openat(folder, ".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?),
            Err(error) if error.kind() == ErrorKind::NotADirectory => resolve::regular_file(path)?,
            Err(error) => return Err(error),
        }
        .sync_all()
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let ((from_folder, from), (to_folder, to)) = (resolve::parent(from)?, resolve::parent(to)?);
        Ok(renameat(from_folder, from, to_folder, to)?)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let (folder, name) = resolve::parent(path)?;
        Ok(unlinkat(folder, name, AtFlags::empty())?)
    }

    fn is_in_memory(&self, folder: &Path) -> io::Result<bool> {
        volatile::is_in_memory(folder)
    }

    fn try_lock(&self, path: &Path, exclusive: bool) -> io::Result<Option<Lock>> {
        let (folder, name) = resolve::parent(path)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        // Only the owner may open the lock file. Otherwise any user could take the lock and block every job.
        let file = File::from(openat(folder, name, flags, Mode::from(0o600))?);
        match if exclusive { file.try_lock() } else { file.try_lock_shared() } {
            Ok(()) => Ok(Some(Box::new(Held(file)))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

struct Held(File);

impl Drop for Held {
    fn drop(&mut self) {
        // Closing is not enough: a child between fork and exec shares the lock.
        let _ = self.0.unlock();
    }
}
