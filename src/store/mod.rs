//! Versioned, synced, atomic files, and the lock.

mod disk;
mod records;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::model::{Fault, FaultKind};
pub use disk::{Disk, Lock, RealDisk};
pub use records::*;

const FORMAT_VERSION: u32 = 1;
const CHOICE_HEADER: &str = "# Written by migd. Change it with `migctl apply` or `migctl forget`.\n";

#[derive(Debug, Clone)]
pub struct Paths {
    /// `selected.toml`.
    pub choice: PathBuf,
    /// Survives a reboot.
    pub state: PathBuf,
    /// Does not.
    pub runtime: PathBuf,
}

impl Paths {
    pub fn under(root: &Path) -> Self {
        Self {
            choice: root.join("etc/migd/selected.toml"),
            state: root.join("var/lib/migd"),
            runtime: root.join("run/migd"),
        }
    }
}

/// An empty file in the runtime folder.
#[derive(Debug, Clone, Copy)]
pub enum Marker {
    /// The boot job has ended.
    Booted,
    /// Clients may start under `hold-clients`.
    Released,
}

/// A JSON file in the state folder.
pub trait Record: Serialize + DeserializeOwned + Default {
    const FILE: &str;
}

impl Record for Ledger {
    const FILE: &str = "intent.json";
}

impl Record for Guard {
    const FILE: &str = "reboot-guard.json";
}

impl Record for History {
    const FILE: &str = "history.json";
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot read {path}: {source}; check its permissions")]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot write {path}: {source}; {}", write_remedy(.source))]
    Write { path: PathBuf, source: io::Error },
    #[error("{path} is damaged ({cause}); restore it, or discard it with `migctl {command}`")]
    Damaged { path: PathBuf, cause: String, command: &'static str },
    #[error("{path} has format version {version}, and this migd reads {FORMAT_VERSION}; install a newer migd")]
    OtherVersion { path: PathBuf, version: u32 },
}

fn write_remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "free some space there",
        ErrorKind::PermissionDenied => "run as root, or go through the daemon",
        _ => "make that folder writable",
    }
}

impl From<StoreError> for Fault {
    fn from(error: StoreError) -> Self {
        let kind = match &error {
            StoreError::Write { source, .. } if source.kind() == ErrorKind::PermissionDenied => FaultKind::NoPermission,
            _ => FaultKind::Storage,
        };
        Fault::new(kind, error.to_string())
    }
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u32,
    #[serde(flatten)]
    body: &'a T,
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

pub struct Store {
    disk: Arc<dyn Disk>,
    paths: Paths,
}

impl Store {
    pub fn new(disk: Arc<dyn Disk>, paths: Paths) -> Self {
        Self { disk, paths }
    }

    /// An absent file is an empty record.
    pub fn load<R: Record>(&self) -> Result<R, StoreError> {
        let path = self.paths.state.join(R::FILE);
        let Some(text) = self.read(&path)? else { return Ok(R::default()) };
        let damaged = |error: serde_json::Error| StoreError::Damaged {
            path: path.clone(),
            cause: error.to_string(),
            command: "reset-failed",
        };
        check_version(&path, serde_json::from_str(&text).map_err(damaged)?)?;
        serde_json::from_str(&text).map_err(damaged)
    }

    pub fn save<R: Record>(&self, record: &R) -> Result<(), StoreError> {
        let path = self.paths.state.join(R::FILE);
        serde_json::to_string(&Versioned { version: FORMAT_VERSION, body: record })
            .map_err(io::Error::other)
            .and_then(|text| self.replace(&path, &(text + "\n")))
            .map_err(unwritable(&path))
    }

    /// Writes only if `change` changes something.
    pub fn update<R: Record + Clone + PartialEq>(&self, change: impl FnOnce(&mut R)) -> Result<(), StoreError> {
        let before: R = self.load()?;
        let mut after = before.clone();
        change(&mut after);
        if after == before { Ok(()) } else { self.save(&after) }
    }

    pub fn choice(&self) -> Result<Option<Choice>, StoreError> {
        let path = &self.paths.choice;
        let Some(text) = self.read(path)? else { return Ok(None) };
        let damaged = |error: toml::de::Error| StoreError::Damaged {
            path: path.clone(),
            cause: error.message().to_owned(),
            command: "forget",
        };
        check_version(path, toml::from_str(&text).map_err(damaged)?)?;
        toml::from_str(&text).map(Some).map_err(damaged)
    }

    /// `None` removes the file.
    pub fn save_choice(&self, choice: Option<&Choice>) -> Result<(), StoreError> {
        let path = &self.paths.choice;
        match choice {
            Some(choice) => choice_text(choice).and_then(|text| self.replace(path, &text)),
            None => match self.disk.remove(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                removed => removed.and_then(|()| self.disk.sync(folder(path))),
            },
        }
        .map_err(unwritable(path))
    }

    /// Finds a full or read-only disk while nothing has changed yet.
    pub fn rehearse_choice(&self, choice: &Choice) -> Result<(), StoreError> {
        let path = &self.paths.choice;
        choice_text(choice)
            .and_then(|text| self.stage(path, &text))
            .and_then(|staged| self.disk.remove(&staged))
            .map_err(unwritable(path))
    }

    /// Replaces a file that another program reads.
    pub fn publish(&self, path: &Path, text: &str) -> Result<(), StoreError> {
        if self.disk.read(path).is_ok_and(|old| old == text) {
            return Ok(());
        }
        self.replace(path, text).map_err(unwritable(path))
    }

    pub fn is_marked(&self, marker: Marker) -> bool {
        self.disk.read(&self.marker_path(marker)).is_ok()
    }

    pub fn mark(&self, marker: Marker) -> Result<(), StoreError> {
        let path = self.marker_path(marker);
        self.disk.create_dir(&self.paths.runtime).and_then(|()| self.disk.write(&path, "")).map_err(unwritable(&path))
    }

    /// A job holds the lock exclusively; whoever reads the driver shares it.
    pub fn try_lock(&self, exclusive: bool) -> Result<Option<Lock>, StoreError> {
        let path = self.paths.runtime.join("lock");
        let created = self.disk.create_dir(&self.paths.runtime);
        created.and_then(|()| self.disk.try_lock(&path, exclusive)).map_err(unwritable(&path))
    }

    fn marker_path(&self, marker: Marker) -> PathBuf {
        self.paths.runtime.join(match marker {
            Marker::Booted => "booted",
            Marker::Released => "released",
        })
    }

    fn read(&self, path: &Path) -> Result<Option<String>, StoreError> {
        match self.disk.read(path) {
            Ok(text) => Ok(Some(text)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(source) => Err(StoreError::Read { path: path.to_owned(), source }),
        }
    }

    fn replace(&self, path: &Path, text: &str) -> io::Result<()> {
        let staged = self.stage(path, text)?;
        self.disk.rename(&staged, path)?;
        self.disk.sync(folder(path))?;
        // The folder may be as new as the file.
        self.disk.sync(folder(folder(path)))
    }

    /// Writes beside `path`, under a name that node_exporter and Node Feature Discovery both ignore.
    fn stage(&self, path: &Path, text: &str) -> io::Result<PathBuf> {
        let staged = path.with_file_name(format!(".{}.new", path.file_name().unwrap_or_default().display()));
        self.disk.create_dir(folder(path))?;
        self.disk.write(&staged, text).and_then(|()| self.disk.sync(&staged)).inspect_err(|_| {
            let _ = self.disk.remove(&staged);
        })?;
        Ok(staged)
    }
}

fn choice_text(choice: &Choice) -> io::Result<String> {
    let body = toml::to_string(&Versioned { version: FORMAT_VERSION, body: choice }).map_err(io::Error::other)?;
    Ok(format!("{CHOICE_HEADER}{body}"))
}

fn check_version(path: &Path, Header { version }: Header) -> Result<(), StoreError> {
    if version == FORMAT_VERSION { Ok(()) } else { Err(StoreError::OtherVersion { path: path.to_owned(), version }) }
}

fn folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn unwritable(path: &Path) -> impl FnOnce(io::Error) -> StoreError {
    move |source| StoreError::Write { path: path.to_owned(), source }
}
