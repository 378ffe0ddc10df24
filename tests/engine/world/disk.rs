//! A file system in memory that keeps only what POSIX promises over a power cut.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, RwLock};

use migd::store::{Disk, Lock};

use super::Trace;

/// What a power cut takes.
#[derive(Debug, Clone, Copy)]
pub enum Loss {
    /// All data and names that were not synced.
    Everything,
    /// Only the data: a rename can reach the disk ahead of it.
    Data,
    Nothing,
}

#[derive(Clone, Default)]
struct Content {
    now: String,
    synced: String,
}

/// `None` is a folder.
type Node = Option<Arc<RwLock<Content>>>;

#[derive(Default)]
struct State {
    names: BTreeMap<String, Node>,
    synced_names: BTreeMap<String, Node>,
    /// Writes fail in these folders.
    broken: Vec<(String, ErrorKind)>,
    fail_next: bool,
    /// Every folder is in memory, so a reboot empties it.
    is_diskless: bool,
    /// For each lock file, the number of readers, or -1 for a job.
    locks: BTreeMap<String, Arc<Mutex<i32>>>,
}

pub struct MemoryDisk {
    trace: Arc<Trace>,
    state: Mutex<State>,
}

fn key(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

impl MemoryDisk {
    pub fn new(trace: Arc<Trace>) -> Self {
        let names: BTreeMap<_, _> = ["", "/etc", "/run", "/var", "/var/lib"].map(|name| (name.to_owned(), None)).into();
        Self { trace, state: Mutex::new(State { synced_names: names.clone(), names, ..State::default() }) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn power_cut(&self, loss: Loss) {
        let mut state = self.state();
        let names = if matches!(loss, Loss::Everything) { state.synced_names.clone() } else { state.names.clone() };
        state.names.clear();
        let lost: &[&str] = if state.is_diskless { &["/run/", "/etc/", "/var/lib/"] } else { &["/run/"] };
        for (name, node) in names.into_iter().filter(|(name, _)| !lost.iter().any(|lost| name.starts_with(lost))) {
            if let Some(content) = &node {
                let mut content = content.write().unwrap();
                let kept = if matches!(loss, Loss::Nothing) { content.now.clone() } else { content.synced.clone() };
                *content = Content { now: kept.clone(), synced: kept };
            }
            if name.is_empty() || state.names.contains_key(parent(&name)) {
                state.names.insert(name, node);
            }
        }
        state.synced_names = state.names.clone();
    }

    pub fn break_folder(&self, folder: &str, kind: ErrorKind) {
        self.state().broken.push((folder.to_owned(), kind));
    }

    pub fn go_diskless(&self) {
        self.state().is_diskless = true;
    }

    pub fn mend(&self) {
        self.state().broken.clear();
    }

    pub fn fail_next(&self) {
        self.state().fail_next = true;
    }

    pub fn text(&self, path: &str) -> Option<String> {
        Some(self.state().names.get(path)?.as_ref()?.read().unwrap().now.clone())
    }

    /// Writes a file from outside, durably.
    pub fn put(&self, path: &str, text: &str) {
        let content = Arc::new(RwLock::new(Content { now: text.to_owned(), synced: text.to_owned() }));
        let State { names, synced_names, .. } = &mut *self.state();
        for names in [names, synced_names] {
            names.extend([(parent(path).to_owned(), None), (path.to_owned(), Some(content.clone()))]);
        }
    }

    pub fn files(&self) -> Vec<String> {
        self.state().names.iter().filter(|(_, node)| node.is_some()).map(|(name, _)| name.clone()).collect()
    }

    fn begin(&self, verb: &str, path: &Path) -> io::Result<MutexGuard<'_, State>> {
        self.trace.record(["disk", verb, key(path)].join(" "));
        let mut state = self.state();
        if std::mem::take(&mut state.fail_next) {
            return Err(io::Error::other("input/output error"));
        }
        let applies = |(folder, kind): &&(String, ErrorKind)| {
            path.starts_with(folder) && (verb == "write" || *kind != ErrorKind::StorageFull)
        };
        match state.broken.iter().find(applies) {
            Some((_, kind)) => Err((*kind).into()),
            None => Ok(state),
        }
    }
}

impl Disk for MemoryDisk {
    fn read(&self, path: &Path) -> io::Result<String> {
        self.text(key(path)).ok_or_else(|| ErrorKind::NotFound.into())
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        Ok(self.files().into_iter().filter(|file| parent(file) == key(folder)).map(PathBuf::from).collect())
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.state().names.entry(key(path).to_owned()).or_default();
        Ok(())
    }

    fn write(&self, path: &Path, text: &str) -> io::Result<()> {
        let mut state = self.begin("write", path)?;
        state.names.get(parent(key(path))).ok_or(ErrorKind::NotFound)?;
        let content = state.names.entry(key(path).to_owned()).or_default().get_or_insert_default();
        // The truncation may reach the disk at once.
        *content.write().unwrap() = Content { now: text.to_owned(), synced: String::new() };
        Ok(())
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        let State { names, synced_names, .. } = &mut *self.begin("sync", path)?;
        if let Some(content) = names.get(key(path)).ok_or(ErrorKind::NotFound)? {
            let content = &mut *content.write().unwrap();
            content.synced.clone_from(&content.now);
        } else {
            synced_names.retain(|name, _| parent(name) != key(path));
            let children = names.iter().filter(|(name, _)| parent(name) == key(path));
            synced_names.extend(children.map(|(name, node)| (name.clone(), node.clone())));
        }
        Ok(())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.begin("rename", to)?;
        let node = state.names.remove(key(from)).ok_or(ErrorKind::NotFound)?;
        state.names.insert(key(to).to_owned(), node);
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.begin("remove", path)?.names.remove(key(path)).map(drop).ok_or_else(|| ErrorKind::NotFound.into())
    }

    fn is_in_memory(&self, _folder: &Path) -> io::Result<bool> {
        Ok(self.state().is_diskless)
    }

    fn try_lock(&self, path: &Path, exclusive: bool) -> io::Result<Option<Lock>> {
        let lock = self.state().locks.entry(key(path).to_owned()).or_default().clone();
        let mut holders = lock.lock().unwrap();
        if *holders < 0 || (exclusive && *holders > 0) {
            return Ok(None);
        }
        let share = if exclusive { -1 } else { 1 };
        *holders += share;
        Ok(Some(Box::new(Held(lock.clone(), share))))
    }
}

struct Held(Arc<Mutex<i32>>, i32);

impl Drop for Held {
    fn drop(&mut self) {
        *self.0.lock().unwrap() -= self.1;
    }
}
