//! The layout that the node is asked for: its name, and its definition in the layout files.

use std::path::Path;

use crate::config::Document;
use crate::model::{Change, Fault, GpuRef, LayoutList, LayoutRequest, RebootPolicy, Request, SmallChange, digest};

/// The layout that the node should have.
pub struct Target {
    pub name: String,
    /// An error if the layout file cannot be read, or has a mistake.
    pub request: Result<Request, Fault>,
    /// Changes with the name, and with any edit to a layout file.
    pub files_digest: String,
    /// Changes only with the name and this layout's own entries, and is the same on every node. `None` for
    /// the saved choice, which nobody has asked for.
    pub layout_digest: Option<String>,
    /// Whether the layout file as a whole cannot be read or parsed.
    file_is_broken: bool,
}

impl Target {
    pub fn new(name: &str, file: Option<&Path>, text: Result<Option<String>, Fault>, host: &LayoutList) -> Self {
        let files_digest = digest(&serde_json::json!([name, text, host]));
        let document = text.clone().and_then(|text| parse(name, file, text.as_deref()));
        let file_is_broken = document.is_err();
        let in_file = document.and_then(|document| document.and_then(|it| it.layout(name)).transpose());
        let on_host = host.layouts.iter().map(|known| &known.layout).find(|layout| layout.name == name);
        let entries = in_file.as_ref().ok().and_then(Option::as_ref).or(on_host).map(|layout| &layout.entries);
        let layout_digest = Some(digest(&(name, entries)));
        let request = in_file
            .and(text)
            .map(|document| without_reboot(Change::Layout(LayoutRequest { document, ..LayoutRequest::new(name) })));
        Self { name: name.to_owned(), request, files_digest, layout_digest, file_is_broken }
    }

    /// Leaves a broken file out of the request, if the layout that was applied last has this name and did not come
    /// from the file. Any other node cannot know that the file does not define the name.
    pub fn despite_broken_file(self, applied_digest: Option<&str>) -> Self {
        if self.file_is_broken && self.layout_digest.as_deref() == applied_digest {
            return Self { request: Ok(without_reboot(Change::Layout(LayoutRequest::new(&self.name)))), ..self };
        }
        self
    }

    /// The same layout, for only these GPUs.
    pub fn only(self, gpus: Vec<GpuRef>) -> Self {
        Self { request: self.request.map(|request| Request { gpus, ..request }), ..self }
    }

    /// The daemon's saved choice, which it calls `name`.
    pub fn saved(name: &str) -> Self {
        let request = Ok(without_reboot(Change::Small(SmallChange::Reapply)));
        Self { name: name.to_owned(), request, files_digest: digest(&name), layout_digest: None, file_is_broken: false }
    }
}

/// The request for an attempt's first job, which may not reboot. A second job may, after the Node has been marked as
/// rebooting.
fn without_reboot(change: Change) -> Request {
    Request { reboot: Some(RebootPolicy::Never), ..change.into() }
}

/// Parses the file's text. The daemon would find the same mistakes, but could not name the file.
fn parse(name: &str, file: Option<&Path>, text: Option<&str>) -> Result<Option<Document>, Fault> {
    let Some((path, text)) = file.zip(text) else { return Ok(None) };
    Document::parse_for(&path.display().to_string(), text, name).map(Some)
}
