//! Who asks for a change, and who looks at the host.

/// Whoever asked for a change.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Requester {
    /// For the history and the journal.
    pub name: String,
    pub pid: Option<u32>,
}

impl From<&str> for Requester {
    fn from(name: &str) -> Self {
        Self { name: name.to_owned(), pid: None }
    }
}

/// Whoever is shown processes. Each sees of them what `/proc` would show.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Viewer {
    /// Root, or the user that this process runs as.
    Root,
    User {
        uid: u32,
        groups: Vec<u32>,
    },
    /// A file, a signal or a report that every user can read.
    Anyone,
}
