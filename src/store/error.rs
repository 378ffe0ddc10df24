//! The errors of stored files, each with its remedy.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::atomic::folder;
use crate::model::{Fault, FaultKind, Remedy};

/// A stored file that cannot be read or written.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("cannot read {path}: {cause}; check its permissions")]
    Read { path: PathBuf, cause: String },
    #[error("cannot write {path}: {cause}; {}", .obstacle.advice())]
    Write { path: PathBuf, cause: String, obstacle: Obstacle },
    #[error("{path} is damaged ({cause}); restore it, or to discard it {remedy}")]
    Damaged { path: PathBuf, cause: String, remedy: Remedy },
    /// A folder is in the file's place. A rename cannot replace it, and migd must not delete its contents.
    #[error("{path} should be a file, and is a folder; {}", remove_folder(.path))]
    Folder { path: PathBuf },
    #[error("{path} has format version {found}, and this migd reads up to {known}; {}", Remedy::Upgrade)]
    LaterVersion { path: PathBuf, found: u32, known: u32 },
}

/// What kept a file from being written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Obstacle {
    Full,
    Denied,
    Other,
}

impl Obstacle {
    fn advice(self) -> &'static str {
        match self {
            Self::Full => "free some space there",
            Self::Denied => "run as root, or go through the daemon",
            Self::Other => "make that folder writable",
        }
    }
}

impl StoreError {
    /// Turns the error of a write to `path` into this one.
    pub(super) fn writing(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| {
            let obstacle = match error.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Obstacle::Full,
                ErrorKind::PermissionDenied => Obstacle::Denied,
                _ => Obstacle::Other,
            };
            Self::Write { path: path.to_owned(), cause: error.to_string(), obstacle }
        }
    }

    pub fn is_full_disk(&self) -> bool {
        matches!(self, Self::Write { obstacle: Obstacle::Full, .. })
    }

    pub fn is_later_version(&self) -> bool {
        matches!(self, Self::LaterVersion { .. })
    }

    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged { .. })
    }
}

impl From<StoreError> for Fault {
    fn from(error: StoreError) -> Self {
        let kind = match error {
            StoreError::Write { obstacle: Obstacle::Denied, .. } => FaultKind::NoPermission,
            _ => FaultKind::Storage,
        };
        Fault::new(kind, error.to_string()).with_remedy(match error {
            StoreError::Read { path, .. } | StoreError::Write { path, .. } => {
                Remedy::MendDisk { folder: folder(&path).display().to_string() }
            }
            StoreError::Damaged { remedy, .. } => remedy,
            StoreError::Folder { path } => remove_folder(&path),
            StoreError::LaterVersion { .. } => Remedy::Upgrade,
        })
    }
}

fn remove_folder(path: &Path) -> Remedy {
    Remedy::RemoveFolder { path: path.display().to_string() }
}
