//! Waits for a folder to change, without polling.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use futures_util::{FutureExt, StreamExt};
use inotify::{EventMask, EventOwned, EventStream, Inotify, WatchDescriptor, WatchMask};

/// An inotify watch on the files of some folders.
pub struct FolderWatch {
    events: EventStream<Vec<u8>>,
    folders: Vec<PathBuf>,
    /// The watches on those of the folders that exist. For each other one, the nearest folder above it is watched.
    existing: Vec<(WatchDescriptor, PathBuf)>,
}

impl FolderWatch {
    /// A watch on no folder yet.
    pub fn new() -> io::Result<Self> {
        let events = Inotify::init()?.into_event_stream(vec![0; 4096])?;
        Ok(Self { events, folders: Vec::new(), existing: Vec::new() })
    }

    /// Reports changes in these folders and no others. A folder that does not exist is watched from when it is made.
    /// After an error, the other folders are still watched.
    pub fn follow(&mut self, folders: Vec<PathBuf>) -> io::Result<()> {
        self.folders = folders;
        self.add_watches()
    }

    /// Returns once a file whose name `matters` has been written or removed, or one of the folders has been made.
    /// Safe to drop and call again.
    pub async fn changed(&mut self, matters: impl Fn(&str) -> bool) -> io::Result<()> {
        loop {
            let event = self.events.next().await.ok_or(io::ErrorKind::UnexpectedEof)??;
            if self.is_change(&event, &matters) {
                // The events that are queued behind it are part of the same change, such as a rename's second half.
                while let Some(Some(Ok(event))) = self.events.next().now_or_never() {
                    self.is_change(&event, &matters);
                }
                return Ok(());
            }
        }
    }

    fn is_change(&mut self, event: &EventOwned, matters: impl Fn(&str) -> bool) -> bool {
        match (self.existing.iter().find(|(watch, _)| *watch == event.wd), &event.name) {
            (Some((_, folder)), Some(name)) => {
                // A new plain file is still empty. Its own event follows when it is closed.
                let is_plain = || folder.join(name).symlink_metadata().is_ok_and(|it| it.is_file() && it.nlink() == 1);
                matters(&name.to_string_lossy()) && !(event.mask.contains(EventMask::CREATE) && is_plain())
            }
            // An event with no name says that a folder is gone, or that the kernel has dropped events.
            (_, name) => {
                let before = self.existing.len();
                let _ = self.add_watches();
                name.is_none() || self.existing.len() != before
            }
        }
    }

    fn add_watches(&mut self) -> io::Result<()> {
        let (mut watches, mut result) = (self.events.watches(), Ok(()));
        self.existing.clear();
        for folder in &self.folders {
            let Some(nearest) = folder.ancestors().find(|it| it.is_dir()) else { continue };
            let (exists, arrivals) = (nearest == folder, WatchMask::CREATE | WatchMask::MOVED_TO | WatchMask::MASK_ADD);
            let edits = arrivals | WatchMask::CLOSE_WRITE | WatchMask::MOVED_FROM | WatchMask::DELETE;
            match watches.add(nearest, if exists { edits } else { arrivals }) {
                Ok(watch) => self.existing.extend(exists.then(|| (watch, folder.clone()))),
                Err(error) => result = Err(io::Error::new(error.kind(), format!("{}: {error}", nearest.display()))),
            }
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::time::Duration;

    use super::*;

    async fn has_changed(watch: &mut FolderWatch) -> bool {
        // The kernel has queued the event already, so the watch needs only to be polled.
        tokio::time::timeout(Duration::from_millis(50), watch.changed(|name| name != "own")).await.is_ok()
    }

    #[tokio::test]
    async fn a_folder_is_watched_from_when_it_is_made_and_again_after_it_is_replaced() {
        let root = tempfile::tempdir().unwrap();
        let (folder, mut watch) = (root.path().join("run/cdi"), FolderWatch::new().unwrap());
        watch.follow(vec![folder.clone()]).unwrap();
        fs::write(root.path().join("elsewhere"), "").unwrap();
        assert!(!has_changed(&mut watch).await);
        for _ in 0..2 {
            fs::create_dir_all(&folder).unwrap();
            assert!(has_changed(&mut watch).await);
            fs::write(folder.join("own"), "").unwrap();
            assert!(!has_changed(&mut watch).await);
            fs::write(folder.join("nvidia.yaml"), "").unwrap();
            assert!(has_changed(&mut watch).await);
            fs::remove_dir_all(&folder).unwrap();
            assert!(has_changed(&mut watch).await);
        }
    }
}
