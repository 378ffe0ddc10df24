//! The stored record of a migration's changes, from which an interrupted one is finished or a finished one is undone.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::model::{Fault, FaultKind};
use crate::store::{RealDisk, replace_file};

const PATH: &str = "var/lib/migd/migration.json";
const FORMAT: u64 = 1;
const SHOWN_LINES: usize = 12;

/// The record of a migration. Its paths are relative to the root.
#[derive(Serialize, Deserialize)]
pub struct Record {
    format: u64,
    pub layout: Option<String>,
    /// The files that the migration creates. None of them existed before it.
    pub files: Vec<WrittenFile>,
    /// The links that enabled the old unit.
    pub links: Vec<Link>,
}

/// A file that the migration makes.
#[derive(Serialize, Deserialize)]
pub struct WrittenFile {
    pub path: PathBuf,
    pub content: String,
}

/// A symbolic link.
#[derive(Serialize, Deserialize)]
pub struct Link {
    pub path: PathBuf,
    pub target: PathBuf,
}

/// One step of a migration, or of its undoing.
#[derive(Serialize)]
#[serde(tag = "action", rename_all = "kebab-case")]
pub enum Change<'a> {
    Write(&'a WrittenFile),
    Link(&'a Link),
    Remove {
        path: &'a Path,
    },
    /// Renames a file that was edited after the migration, so that the edit is kept but no longer loaded.
    Rename {
        path: &'a Path,
        to: PathBuf,
    },
}

impl Record {
    pub fn new() -> Self {
        Self { format: FORMAT, layout: None, files: Vec::new(), links: Vec::new() }
    }

    pub fn load(root: &Path) -> Result<Option<Self>, Fault> {
        let path = root.join(PATH);
        let text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(|error| failure("read", &path, &error))?,
        };
        let refuse = |cause: String| Fault::new(FaultKind::Storage, format!("{} {cause}", path.display()));
        let damaged =
            |error| refuse(format!("is damaged ({error}); undo the migration by hand, then delete this file"));
        let value: serde_json::Value = serde_json::from_str(&text).map_err(damaged)?;
        match value.get("format").and_then(serde_json::Value::as_u64) {
            Some(format) if format > FORMAT => {
                Err(refuse(format!("has format {format}; use the newer migctl that wrote it")))
            }
            _ => serde_json::from_value(value).map(Some).map_err(damaged),
        }
    }

    pub fn save(&self, root: &Path) -> Result<(), Fault> {
        let path = root.join(PATH);
        let written = serde_json::to_string_pretty(self).map_err(io::Error::from).and_then(|text| write(&path, &text));
        written.map_err(|error| failure("write", &path, &error))
    }

    pub fn delete(root: &Path) -> Result<(), Fault> {
        Change::Remove { path: Path::new(PATH) }.make(root)
    }

    /// Returns the changes that are still to be made. migd's files are written before the old unit is disabled, so
    /// that a boot after an interruption still applies the layout.
    pub fn to_do(&self, root: &Path) -> Vec<Change<'_>> {
        let files = self.files.iter().filter(|file| !root.join(&file.path).exists()).map(Change::Write);
        let links = self.links.iter().filter(|link| root.join(&link.path).is_symlink());
        files.chain(links.map(|link| Change::Remove { path: &link.path })).collect()
    }

    pub fn to_undo(&self, root: &Path) -> Vec<Change<'_>> {
        let links = self.links.iter().filter(|link| !root.join(&link.path).is_symlink()).map(Change::Link);
        let files = self.files.iter().rev().filter(|file| root.join(&file.path).exists()).map(|file| {
            match fs::read(root.join(&file.path)).is_ok_and(|bytes| bytes == file.content.as_bytes()) {
                true => Change::Remove { path: &file.path },
                false => Change::Rename { path: &file.path, to: file.path.with_added_extension("save") },
            }
        });
        links.chain(files).collect()
    }
}

impl Change<'_> {
    fn path(&self) -> &Path {
        match self {
            Self::Write(file) => &file.path,
            Self::Link(link) => &link.path,
            Self::Remove { path } | Self::Rename { path, .. } => path,
        }
    }

    pub fn make(&self, root: &Path) -> Result<(), Fault> {
        let path = root.join(self.path());
        let made = match self {
            Self::Write(file) => write(&path, &file.content),
            Self::Link(link) => fs::create_dir_all(folder(&path)).and_then(|()| symlink(&link.target, &path)),
            Self::Remove { .. } => fs::remove_file(&path),
            Self::Rename { to, .. } => fs::rename(&path, root.join(to)),
        };
        made.and_then(|()| sync_folder(&path)).map_err(|error| failure("change", &path, &error))
    }

    pub fn describe(&self, root: &Path) -> String {
        let path = root.join(self.path());
        let path = path.display();
        match self {
            Self::Write(file) => {
                let shown = file
                    .content
                    .lines()
                    .take(SHOWN_LINES)
                    .map(|line| format!("\n    {line}").trim_end_matches(' ').to_owned());
                let rest = file.content.lines().count().saturating_sub(SHOWN_LINES);
                let rest = (rest > 0).then(|| format!("\n    ... and {rest} more lines"));
                format!("write {path}{}", shown.chain(rest).collect::<String>())
            }
            Self::Link(link) => format!("link {path} to {}", link.target.display()),
            Self::Remove { .. } => format!("remove {path}"),
            Self::Rename { to, .. } => format!("rename {path}, which was edited, to {}", root.join(to).display()),
        }
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn write(path: &Path, content: &str) -> io::Result<()> {
    replace_file(&RealDisk, path, content)
}

fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(folder(path))?.sync_all()
}

fn failure(verb: &str, path: &Path, error: &io::Error) -> Fault {
    let (kind, advice) = match error.kind() {
        io::ErrorKind::PermissionDenied => (FaultKind::NoPermission, "run this as root"),
        _ => (FaultKind::Storage, "fix that and run this again"),
    };
    Fault::new(kind, format!("cannot {verb} {}: {error}; {advice}", path.display()))
}
