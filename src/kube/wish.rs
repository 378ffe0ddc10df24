//! What the node is asked for: its label, and the files that give the name a meaning.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::options::Options;
use crate::config;
use crate::model::{Fault, LayoutList, RebootPolicy, Request, digest};

pub struct Wish {
    pub name: String,
    /// An error if the layout file cannot be read, or has a mistake.
    pub request: Result<Request, Fault>,
    /// Changes with the name, and with any edit to a layout file.
    pub digest: String,
}

#[derive(PartialEq)]
struct Contents {
    document: Result<Option<String>, Fault>,
    host: LayoutList,
}

/// The layout files, watched with inotify.
pub struct Files<'a> {
    options: &'a Options,
    /// Not a pipe, but it reads like one.
    inotify: pipe::Receiver,
    contents: Contents,
}

impl<'a> Files<'a> {
    pub fn new(options: &'a Options) -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let inotify = pipe::Receiver::from_owned_fd_unchecked(inotify)?;
        Ok(Self { options, inotify, contents: Contents { document: Ok(None), host: LayoutList::default() } })
    }

    pub fn wish(&self, name: &str) -> Wish {
        let Contents { document, host } = &self.contents;
        // A reboot is allowed only by a second job, once the Node says so.
        let reboot = Some(RebootPolicy::Never);
        Wish {
            name: name.to_owned(),
            request: document.clone().and_then(|document| {
                self.check(name, document.as_deref())?;
                Ok(Request { document, reboot, ..Request::new(name) })
            }),
            digest: digest(&serde_json::json!([name, document, host])),
        }
    }

    /// The daemon would find the same mistakes, but could not name the file.
    fn check(&self, name: &str, document: Option<&str>) -> Result<(), Fault> {
        let Some((path, text)) = self.options.config_file().zip(document) else { return Ok(()) };
        config::Document::parse(&path.display().to_string(), text)?.layout(name).transpose().map(drop)
    }

    /// Reads the files again, and says whether they differ.
    pub fn reload(&mut self) -> bool {
        let file = self.options.config_file();
        // Editors and ConfigMap volumes replace a file or a link to it, so it is the folders that are watched.
        let paths = file.into_iter().flat_map(|file| [std::path::absolute(file), file.canonicalize()]).flatten();
        let folders: Vec<PathBuf> = paths.filter_map(|path| path.parent().map(Path::to_owned)).collect();
        folders.iter().chain([&self.options.layouts_dir]).for_each(|folder| self.watch(folder));

        let contents = Contents {
            document: file.map(config::read_document).transpose(),
            host: config::load_layouts(&self.options.layouts_dir),
        };
        std::mem::replace(&mut self.contents, contents) != self.contents
    }

    /// Waits for an edit. Safe to drop and call again.
    pub async fn edited(&mut self) -> io::Result<()> {
        let mut events = [0; 4096];
        while self.inotify.read(&mut events).await? > 0 && !self.reload() {}
        Ok(())
    }

    /// A folder that does not exist yet is awaited in the nearest one that does.
    fn watch(&self, folder: &Path) {
        let Some(existing) = folder.ancestors().find(|folder| folder.is_dir()) else { return };
        let edits = WatchFlags::CLOSE_WRITE | WatchFlags::MOVE | WatchFlags::CREATE | WatchFlags::DELETE;
        if let Err(error) = inotify::add_watch(&self.inotify, existing, edits) {
            tracing::warn!("edits in {} will go unnoticed: {error}", existing.display());
        }
    }
}
