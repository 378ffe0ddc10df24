//! Waits that cost nothing while they last: for a process to end, and for a folder to change.
//!
//! tokio's safe way to wait on a descriptor is its type for a pipe's end, which serves for any that can be polled.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};

use futures_util::FutureExt;
use futures_util::future::select_all;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::net::unix::pipe::Receiver;

use super::processes::start_time;
use crate::model::ProcessId;

/// A pidfd for each of some processes. `None` stands for one that has ended already.
#[derive(Default)]
pub struct ProcessWatch(BTreeMap<ProcessId, Option<Receiver>>);

impl ProcessWatch {
    /// Watches these processes and no others. After an error, some are not watched.
    pub fn follow(&mut self, processes: &[ProcessId]) -> io::Result<()> {
        self.0.retain(|process, _| processes.contains(process));
        for process in processes {
            if !self.0.contains_key(process) {
                self.0.insert(*process, open(*process)?);
            }
        }
        Ok(())
    }

    /// Returns when one has ended, which is then no longer watched.
    pub async fn ended(&mut self) {
        if self.0.is_empty() {
            return std::future::pending().await;
        }
        let ends = self.0.iter().map(|(process, pidfd)| {
            async move {
                if let Some(pidfd) = pidfd {
                    let _ = pidfd.readable().await;
                }
                *process
            }
            .boxed()
        });
        let process = select_all(ends).await.0;
        self.0.remove(&process);
    }
}

fn open(process: ProcessId) -> io::Result<Option<Receiver>> {
    let pid = i32::try_from(process.pid).ok().and_then(Pid::from_raw).ok_or(Errno::INVAL)?;
    match pidfd_open(pid, PidfdFlags::empty()) {
        Err(Errno::SRCH) => Ok(None),
        // The PID may have gone to another process first.
        Ok(_) if start_time(process.pid) != Some(process.start_time) => Ok(None),
        pidfd => Receiver::from_owned_fd_unchecked(pidfd?).map(Some),
    }
}

/// An inotify watch on the files of some folders.
pub struct FolderWatch {
    events: Receiver,
    folders: Vec<PathBuf>,
}

impl FolderWatch {
    /// A folder that does not exist yet is watched from when it is made.
    pub fn new(folders: &[PathBuf]) -> io::Result<Self> {
        let watch = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let missing = folders.iter().filter(|folder| !folder.is_dir());
        for parent in missing.filter_map(|folder| folder.parent()).filter(|parent| parent.is_dir()) {
            inotify::add_watch(&watch, parent, WatchFlags::CREATE)?;
        }
        let watch = Self { events: Receiver::from_owned_fd_unchecked(watch)?, folders: folders.to_vec() };
        folders.iter().filter(|folder| folder.is_dir()).try_for_each(|folder| watch.add(folder))?;
        Ok(watch)
    }

    fn add(&self, folder: &Path) -> io::Result<()> {
        inotify::add_watch(&self.events, folder, WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO | WatchFlags::DELETE)?;
        Ok(())
    }

    /// Returns once a file whose name `matters` has been written or removed, or one of the folders has been made.
    pub async fn changed(&self, matters: impl Fn(&str) -> bool) {
        while self.events.readable().await.is_ok() {
            let mut buffer = [MaybeUninit::uninit(); 4096];
            let mut events = inotify::Reader::new(&self.events, &mut buffer);
            let mut has_changed = false;
            // The last read would block, which tells tokio to wait again.
            let _: io::Result<()> = self.events.try_io(|| {
                loop {
                    let event = events.next()?;
                    let name = event.file_name().map(CStr::to_string_lossy);
                    if !event.events().contains(ReadFlags::CREATE) {
                        has_changed |= name.is_none_or(|name| matters(&name));
                    } else if let Some(name) = name {
                        for folder in self.folders.iter().filter(|folder| folder.ends_with(&*name)) {
                            has_changed |= self.add(folder).is_ok();
                        }
                    }
                }
            });
            if has_changed {
                return;
            }
        }
        std::future::pending().await
    }
}
