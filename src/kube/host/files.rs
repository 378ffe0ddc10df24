//! The layout files, in which the label's value is looked up.

use std::io;
use std::path::Path;

use super::target::Target;
use crate::config;
use crate::host::folder_watch::FolderWatch;
use crate::kube::options::Options;
use crate::model::{Fault, LayoutList};

#[derive(PartialEq)]
struct Contents {
    document: Result<Option<String>, Fault>,
    host: LayoutList,
}

/// The layout files, watched with inotify.
pub struct Files<'a> {
    options: &'a Options,
    watch: FolderWatch,
    contents: Contents,
    /// The ConfigMap's text, while the file lags behind it. kubelet takes up to a minute to update a volume.
    unsynced: Option<String>,
    /// The request for which these contents were compared with the ConfigMap.
    compared_for: Option<String>,
}

impl<'a> Files<'a> {
    pub fn new(options: &'a Options) -> io::Result<Self> {
        let contents = Contents { document: Ok(None), host: LayoutList::default() };
        Ok(Self { options, watch: FolderWatch::new()?, contents, unsynced: None, compared_for: None })
    }

    pub fn target(&self, name: &str) -> Target {
        let document = self.unsynced.clone().map_or_else(|| self.contents.document.clone(), |text| Ok(Some(text)));
        Target::new(name, self.options.config_file.as_deref(), document, &self.contents.host)
    }

    /// Whether the file should be compared with its ConfigMap before `name` is looked up in it.
    pub fn may_be_unsynced(&self, name: &str) -> bool {
        self.unsynced.is_some() || self.compared_for.as_deref() != Some(name)
    }

    /// Uses the ConfigMap's text in place of the file's, for as long as the two differ.
    pub fn compare(&mut self, name: &str, config_map: Option<String>) {
        let text = config_map.map(|text| text.trim_start_matches('\u{feff}').to_owned());
        self.unsynced = text.filter(|text| self.contents.document.as_ref().ok().and_then(Option::as_ref) != Some(text));
        self.compared_for = Some(name.to_owned());
    }

    pub fn is_unsynced(&self) -> bool {
        self.unsynced.is_some()
    }

    /// Reads the files again, and says whether they differ.
    pub fn reload(&mut self) -> bool {
        let file = self.options.config_file.as_deref();
        // Editors and ConfigMap volumes replace a file or a link to it, so it is the folders that are watched.
        let paths = file.into_iter().flat_map(|file| [std::path::absolute(file), file.canonicalize()]).flatten();
        let folders = paths.filter_map(|path| path.parent().map(Path::to_owned));
        if let Err(error) = self.watch.follow(folders.chain([self.options.layouts_dir.clone()]).collect()) {
            tracing::warn!("edits of the layouts will go unnoticed in {error}");
        }

        let contents = Contents {
            document: file.map(config::read_document).transpose(),
            host: config::load_layouts(&self.options.layouts_dir),
        };
        let differ = std::mem::replace(&mut self.contents, contents) != self.contents;
        self.compared_for.take_if(|_| differ);
        differ
    }

    /// Waits for an edit. Safe to drop and call again.
    pub async fn edited(&mut self) -> io::Result<()> {
        loop {
            self.watch.changed(|_| true).await?;
            if self.reload() {
                return Ok(());
            }
        }
    }
}
