//! The start order that unit files declare. A generator runs before systemd can be asked.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

const UNIT_FOLDERS: [&str; 5] = ["etc", "run", "usr/local/lib", "usr/lib", "lib"];

/// Which units start after which, and which are started by others.
#[derive(Default)]
pub struct Ordering {
    after: BTreeMap<String, BTreeSet<String>>,
    files: BTreeSet<String>,
    /// The units that are enabled, or that another unit's file pulls in.
    wanted: BTreeSet<String>,
}

impl Ordering {
    /// Reads the units that are installed under `root`.
    pub fn under(root: &Path) -> Self {
        Self::read(&UNIT_FOLDERS.map(|base| root.join(base).join("systemd/system")))
    }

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
                let links: Vec<_> =
                    entries(&path).filter_map(|link| Some(link.file_name()?.to_str()?.to_owned())).collect();
                ordering.files.extend(links.iter().cloned());
                ordering.wanted.extend(links);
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
                    "Wants" | "Requires" | "BindsTo" | "Upholds" | "Unit" | "Service" => {
                        _ = self.wanted.insert(other.to_owned())
                    }
                    _ => {}
                }
            }
        }
    }

    /// Whether a service has a file here, and nothing would start it. One that another generator makes has no file here.
    pub fn is_disabled(&self, service: &str) -> bool {
        let stem = service.trim_end_matches(".service");
        let file = stem.split_once('@').map_or(service.to_owned(), |(template, _)| format!("{template}@.service"));
        let is_wanted =
            ["service", "socket", "timer", "path"].iter().any(|kind| self.wanted.contains(&format!("{stem}.{kind}")));
        !is_wanted && (self.files.contains(&file) || self.files.contains(service))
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
