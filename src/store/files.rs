//! The paths of migd's files, and the code that reads and writes them. Only a [`StateGuard`](super::StateGuard) may
//! write the job state.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::atomic::{self, folder, replace_file};
use super::choice::Choice;
use super::disk::{Disk, Lock};
use super::error::{Obstacle, StoreError};
use super::format::Format;
use crate::model::Remedy;

/// Where the files lie.
#[derive(Debug, Clone)]
pub struct Paths {
    /// `selected.toml`.
    pub choice: PathBuf,
    /// The folder that survives a reboot.
    pub state: PathBuf,
    /// The folder that a reboot empties.
    pub runtime: PathBuf,
    /// The folder of the CDI specs that are generated at each boot.
    pub cdi: PathBuf,
    /// The folder of the CDI specs that survive a reboot.
    pub static_cdi: PathBuf,
}

impl Paths {
    pub fn under(root: &Path) -> Self {
        Self {
            choice: root.join("etc/migd/selected.toml"),
            state: root.join("var/lib/migd"),
            runtime: root.join("run/migd"),
            cdi: root.join("run/cdi"),
            static_cdi: root.join("etc/cdi"),
        }
    }
}

/// An empty file in the runtime folder, whose presence records a fact about this boot.
#[derive(Debug, Clone, Copy)]
pub enum Marker {
    /// The boot job has ended.
    Booted,
    /// Clients may start under `hold-clients`.
    Released,
    /// A job lost the driver, so the boot job is due again once the driver answers.
    DriverLost,
    /// A job has read the GPUs and ended, so a later boot job follows a driver reload.
    GpusRead,
    /// The whole host is in maintenance, so no client may start.
    Maintenance,
}

/// The ways to hold one of the lock files.
#[derive(Debug, Clone, Copy)]
pub enum LockKind {
    /// The job lock, held exclusively by one job from its start to its end.
    Job,
    /// The job lock, shared briefly by anyone who checks that no job runs.
    NoJob,
    /// The driver lock, held exclusively by a job while it has a session. A second session would block an Ampere mode
    /// change.
    DriverAlone,
    /// The driver lock, shared by any number of readers.
    DriverShared,
    /// The lease lock, held exclusively by a job while no lease may begin.
    LeasesAlone,
    /// The lease lock, shared while leases are placed or have a driver session.
    LeasesShared,
    /// Held by the process that owns the ledger and the queue.
    Ledger,
    /// Held briefly by whoever changes migd's CDI specs.
    CdiSpecs,
    /// Held by the daemon for as long as it runs.
    Daemon,
    /// The same lock, shared for a moment to see that no daemon runs.
    NoDaemon,
}

/// A state file's content, as far as it is known.
#[derive(Debug, Clone)]
pub struct Loaded<T> {
    /// The latest content. Empty if the file is absent, or is unusable with no copy.
    pub value: T,
    /// Why the file cannot be read. Such a file is overwritten only after `discard_damage`.
    pub unreadable: Option<StoreError>,
    /// Set if `value` comes from the copy in the runtime folder: what the file itself still holds, and why it could not
    /// be written.
    pub stale: Option<(T, StoreError)>,
}

/// A file's content under its version.
#[derive(Serialize)]
pub(super) struct Versioned<'a, T> {
    version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    unsaved: Option<Unsaved>,
    #[serde(flatten)]
    body: &'a T,
}

impl<'a, T> Versioned<'a, T> {
    pub fn new(version: u32, body: &'a T) -> Self {
        Self { version, unsaved: None, body }
    }
}

/// The one key that every version of every file has.
#[derive(Deserialize)]
pub(super) struct Version {
    pub version: u32,
}

#[derive(Deserialize)]
struct Header {
    version: u32,
    unsaved: Option<Unsaved>,
}

/// Why the file could not be written, as stored in its copy in the runtime folder.
#[derive(Serialize, Deserialize)]
struct Unsaved {
    cause: String,
    obstacle: Obstacle,
}

/// migd's files on one disk.
#[derive(Clone)]
pub struct Store {
    pub(super) disk: Arc<dyn Disk>,
    paths: Paths,
    /// A cache of the parsed choice, with the text that it was parsed from. A large choice is slow to parse, and is
    /// read often.
    pub(super) parsed_choice: Arc<Mutex<Option<(String, Choice)>>>,
}

impl Store {
    pub fn new(disk: Arc<dyn Disk>, paths: Paths) -> Self {
        Self { disk, paths, parsed_choice: Arc::default() }
    }

    pub fn load<T: Format>(&self) -> Loaded<T> {
        let path = self.state_path::<T>();
        let (on_disk, unreadable) = match self.parse::<T>(&path) {
            Ok(found) => (found.map(|(value, _)| value).unwrap_or_default(), None),
            Err(error) => (T::default(), Some(error)),
        };
        match self.parse::<T>(&self.runtime_path::<T>()) {
            Ok(Some((value, Some(Unsaved { cause, obstacle })))) => {
                Loaded { value, unreadable, stale: Some((on_disk, StoreError::Write { path, cause, obstacle })) }
            }
            Err(later) if later.is_later_version() => Loaded { value: on_disk, unreadable: Some(later), stale: None },
            _ => Loaded { value: on_disk, unreadable, stale: None },
        }
    }

    /// Replaces a file that another program reads, unless it already has this text.
    pub fn publish(&self, path: &Path, text: &str) -> Result<(), StoreError> {
        if self.disk.read(path).is_ok_and(|old| old == text) {
            return Ok(());
        }
        replace_file(&*self.disk, path, text).map_err(StoreError::writing(path))
    }

    /// Removes a file that `publish` wrote. It is no error if the file is absent.
    pub fn unpublish(&self, path: &Path) -> Result<(), StoreError> {
        atomic::remove_file(&*self.disk, path).map_err(StoreError::writing(path))
    }

    /// Lists another program's folder, sorted. A folder that cannot be read gives an empty list.
    pub fn files_in(&self, folder: &Path) -> Vec<PathBuf> {
        let mut files = self.disk.list(folder).unwrap_or_default();
        files.sort();
        files
    }

    /// Another program's file, if it can be read.
    pub fn text(&self, path: &Path) -> Option<String> {
        self.disk.read(path).ok()
    }

    pub fn paths(&self) -> &Paths {
        &self.paths
    }

    /// Whether a reboot loses the state files, and the reboot guard with them.
    pub fn is_state_in_memory(&self) -> Result<bool, StoreError> {
        self.disk.is_in_memory(&self.paths.state).map_err(StoreError::writing(&self.paths.state))
    }

    pub fn is_marked(&self, marker: Marker) -> bool {
        self.disk.read(&self.marker_path(marker)).is_ok()
    }

    pub fn mark(&self, marker: Marker) -> Result<(), StoreError> {
        self.write_unsynced(&self.marker_path(marker), "")
    }

    pub fn unmark(&self, marker: Marker) -> Result<(), StoreError> {
        let path = self.marker_path(marker);
        if self.is_marked(marker) { self.disk.remove(&path).map_err(StoreError::writing(&path)) } else { Ok(()) }
    }

    /// The line in which the lock's holder tells other processes what it is doing. Any user may read it.
    pub fn activity(&self) -> Option<String> {
        self.disk.read(&self.paths.runtime.join("activity")).ok()
    }

    pub fn set_activity(&self, line: &str) -> Result<(), StoreError> {
        self.write_unsynced(&self.paths.runtime.join("activity"), line)
    }

    /// Takes a lock without waiting. `None` means that another holds it.
    pub fn try_lock(&self, kind: LockKind) -> Result<Option<Lock>, StoreError> {
        let (name, exclusive) = match kind {
            LockKind::Job => ("lock", true),
            LockKind::NoJob => ("lock", false),
            LockKind::DriverAlone => ("driver-lock", true),
            LockKind::DriverShared => ("driver-lock", false),
            LockKind::LeasesAlone => ("lease-lock", true),
            LockKind::LeasesShared => ("lease-lock", false),
            LockKind::Ledger => ("ledger-lock", true),
            LockKind::CdiSpecs => ("cdi-lock", true),
            LockKind::NoDaemon => ("daemon-lock", false),
            LockKind::Daemon => ("daemon-lock", true),
        };
        let path = self.paths.runtime.join(name);
        let created = self.disk.create_dir(&self.paths.runtime);
        created.and_then(|()| self.disk.try_lock(&path, exclusive)).map_err(StoreError::writing(&path))
    }

    pub(super) fn save<T: Format>(&self, value: &T) -> Result<(), StoreError> {
        self.write_json(&self.state_path::<T>(), value, None)
    }

    /// Saves `value` as a copy in the runtime folder. It is read in place of the file until the file is written or the
    /// host reboots.
    pub(super) fn save_copy<T: Format>(&self, value: &T, why: &StoreError) -> Result<(), StoreError> {
        let unsaved = match why {
            StoreError::Write { cause, obstacle, .. } => Unsaved { cause: cause.clone(), obstacle: *obstacle },
            _ => Unsaved { cause: "it could not be read".to_owned(), obstacle: Obstacle::Other },
        };
        self.write_json(&self.runtime_path::<T>(), value, Some(unsaved))
    }

    pub(super) fn remove_copy<T: Format>(&self) -> Result<(), StoreError> {
        self.remove_file::<T>(&self.runtime_path::<T>())
    }

    pub(super) fn read_file<T: Format>(&self, path: &Path) -> Result<Option<T>, StoreError> {
        Ok(self.parse(path)?.map(|(value, _)| value))
    }

    pub(super) fn write_file<T: Format>(&self, path: &Path, body: &T) -> Result<(), StoreError> {
        self.write_json(path, body, None)
    }

    fn parse<T: Format>(&self, path: &Path) -> Result<Option<(T, Option<Unsaved>)>, StoreError> {
        let remedy = Remedy::ResetFailed;
        let Some(text) = self.read(path, &remedy)? else { return Ok(None) };
        let damaged = |error: serde_json::Error| damage(path, error, &remedy);
        let header = serde_json::from_str::<Header>(&text);
        let header = header.map_err(|error| self.refuse_later::<T>(path).err().unwrap_or_else(|| damaged(error)))?;
        check_version(path, header.version, T::VERSION, &remedy)?;
        Ok(Some((T::parse(&text, header.version).map_err(damaged)?, header.unsaved)))
    }

    fn write_json<T: Format>(&self, path: &Path, body: &T, unsaved: Option<Unsaved>) -> Result<(), StoreError> {
        self.refuse_later::<T>(path)?;
        serde_json::to_string(&Versioned { version: T::VERSION, unsaved, body })
            .map_err(io::Error::other)
            .and_then(|text| replace_file(&*self.disk, path, &(text + "\n")))
            .map_err(StoreError::writing(path))
    }

    pub(super) fn remove_file<T: Format>(&self, path: &Path) -> Result<(), StoreError> {
        self.refuse_later::<T>(path)?;
        atomic::remove_file(&*self.disk, path).map_err(StoreError::writing(path))
    }

    /// Fails if a later release wrote the file. Every write and every removal asks this first.
    fn refuse_later<T: Format>(&self, path: &Path) -> Result<(), StoreError> {
        match self.text(path).and_then(|text| serde_json::from_str(&text).ok()) {
            Some(Version { version: found }) if found > T::VERSION => {
                Err(StoreError::LaterVersion { path: path.to_owned(), found, known: T::VERSION })
            }
            _ => Ok(()),
        }
    }

    pub(super) fn write_unsynced(&self, path: &Path, text: &str) -> Result<(), StoreError> {
        let created = self.disk.create_dir(folder(path));
        created.and_then(|()| self.disk.write(path, text)).map_err(StoreError::writing(path))
    }

    pub(super) fn state_path<T: Format>(&self) -> PathBuf {
        self.paths.state.join(T::FILE)
    }

    pub(super) fn runtime_path<T: Format>(&self) -> PathBuf {
        self.paths.runtime.join(T::FILE)
    }

    fn marker_path(&self, marker: Marker) -> PathBuf {
        self.paths.runtime.join(match marker {
            Marker::Booted => "booted",
            Marker::Released => "released",
            Marker::DriverLost => "driver-lost",
            Marker::GpusRead => "gpus-read",
            Marker::Maintenance => "maintenance",
        })
    }

    pub(super) fn read(&self, path: &Path, remedy: &Remedy) -> Result<Option<String>, StoreError> {
        match self.disk.read(path) {
            Ok(text) => Ok(Some(text)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) if error.kind() == ErrorKind::InvalidData => Err(damage(path, error, remedy)),
            Err(error) if error.kind() == ErrorKind::IsADirectory => Err(StoreError::Folder { path: path.to_owned() }),
            Err(error) => Err(StoreError::Read { path: path.to_owned(), cause: error.to_string() }),
        }
    }
}

pub(super) fn check_version(path: &Path, found: u32, known: u32, remedy: &Remedy) -> Result<(), StoreError> {
    match found {
        0 => Err(damage(path, "no format has version 0", remedy)),
        _ if found > known => Err(StoreError::LaterVersion { path: path.to_owned(), found, known }),
        _ => Ok(()),
    }
}

pub(super) fn damage(path: &Path, cause: impl ToString, remedy: &Remedy) -> StoreError {
    StoreError::Damaged { path: path.to_owned(), cause: cause.to_string(), remedy: remedy.clone() }
}
