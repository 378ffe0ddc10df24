//! The file operations that durability rests on.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

/// A file system. Nothing is durable until it is synced.
pub trait Disk: Send + Sync {
    fn read(&self, path: &Path) -> io::Result<String>;
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    fn write(&self, path: &Path, text: &str) -> io::Result<()>;
    /// Syncs a file's data, or a directory's names.
    fn sync(&self, path: &Path) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Takes a lock until the value is dropped or the process dies. `None` means that another holds it.
    fn try_lock(&self, path: &Path, exclusive: bool) -> io::Result<Option<Lock>>;
}

pub type Lock = Box<dyn Send>;

pub struct RealDisk;

impl Disk for RealDisk {
    fn read(&self, path: &Path) -> io::Result<String> {
        fs::read_to_string(path)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        fs::create_dir_all(path)
    }

    fn write(&self, path: &Path, text: &str) -> io::Result<()> {
        let mut file = File::create(path)?;
        // Whatever the umask: exporters that read these files do not run as root.
        file.set_permissions(fs::Permissions::from_mode(0o644))?;
        file.write_all(text.as_bytes())
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn try_lock(&self, path: &Path, exclusive: bool) -> io::Result<Option<Lock>> {
        // Private, or any user could hold every job off.
        let file = OpenOptions::new().create(true).append(true).mode(0o600).open(path)?;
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
