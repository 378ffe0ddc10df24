//! The start order that unit files declare. A generator runs before systemd can be asked.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// Which units start after which.
#[derive(Default)]
pub struct Ordering {
    after: BTreeMap<String, BTreeSet<String>>,
    files: BTreeSet<String>,
}

impl Ordering {
    /// Reads units and their drop-ins. An overridden file counts too, which errs towards seeing a cycle.
    pub fn read(folders: &[PathBuf]) -> Self {
        let mut ordering = Self::default();
        for path in folders.iter().flat_map(|folder| entries(folder)) {
            let Some(name) = path.file_name().and_then(|name| name.to_str()) else { continue };
            if let Some(unit) = name.strip_suffix(".d") {
                let drop_ins = entries(&path).filter(|file| file.extension().is_some_and(|end| end == "conf"));
                drop_ins.for_each(|file| ordering.read_file(unit, &file));
            } else if name.ends_with(".wants") || name.ends_with(".requires") {
                // An instance of a template has no file but its link.
                ordering.files.extend(entries(&path).filter_map(|link| Some(link.file_name()?.to_str()?.to_owned())));
            } else if path.is_file() {
                ordering.files.insert(name.to_owned());
                ordering.read_file(name, &path);
            }
        }
        ordering
    }

    fn read_file(&mut self, unit: &str, path: &Path) {
        let text = fs::read_to_string(path).unwrap_or_default().replace("\\\n", " ");
        for (key, value) in text.lines().filter_map(|line| line.split_once('=')) {
            for other in value.split_whitespace() {
                match key.trim() {
                    "After" => self.add(unit, other),
                    "Before" => self.add(other, unit),
                    _ => {}
                }
            }
        }
    }

    pub fn unit_files(&self) -> impl Iterator<Item = &String> {
        self.files.iter()
    }

    pub fn add(&mut self, later: &str, earlier: &str) {
        self.after.entry(later.to_owned()).or_default().insert(earlier.to_owned());
    }

    /// Adds the order unless it would close a cycle, which systemd would break by dropping some job.
    pub fn try_add(&mut self, later: &str, earlier: &str) -> bool {
        let mut seen = BTreeSet::new();
        let mut open = vec![earlier];
        while let Some(unit) = open.pop() {
            if unit == later {
                return false;
            }
            if seen.insert(unit) {
                open.extend(self.after.get(unit).into_iter().flatten().map(String::as_str));
            }
        }
        self.add(later, earlier);
        true
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
