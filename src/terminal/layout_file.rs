//! A layout file that a command line names.

use std::path::Path;

use crate::config::{self, Document};
use crate::model::{Fault, LayoutRequest};

/// A layout file, parsed here so that a mistake in it needs no daemon to be found.
pub struct LayoutFile {
    pub text: String,
    pub document: Document,
    name: String,
}

impl LayoutFile {
    /// Reads and parses a file. `-` is standard input.
    pub fn read(path: &Path) -> Result<Self, Fault> {
        let text = config::read_document(path)?;
        let name = if path == Path::new("-") { "standard input".to_owned() } else { path.display().to_string() };
        Ok(Self { document: Document::parse(&name, &text)?, text, name })
    }

    /// A request for the layout `name`, which is looked for in this file first.
    pub fn request(&self, name: &str) -> LayoutRequest {
        LayoutRequest {
            document: Some(self.text.clone()),
            document_name: Some(self.name.clone()),
            ..LayoutRequest::new(name)
        }
    }
}
