//! `followed-label.json`, in the runtime folder: the Node label that a node agent follows on this host.

use serde::{Deserialize, Serialize};

use super::error::StoreError;
use super::files::Store;
use super::format::Format;
use super::record::Record;
use crate::model::ProcessId;

/// A Node's layout label, which a node agent keeps the GPUs at.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FollowedLabel {
    /// The Node's name.
    pub node: String,
    /// The label's value.
    pub layout: String,
    /// The record counts only while this process lives. It is the agent, or the daemon if that cannot see the agent.
    pub process: ProcessId,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct LabelFile {
    label: Option<FollowedLabel>,
}

impl Format for LabelFile {
    const FILE: &str = "followed-label.json";
    const VERSION: u32 = 1;
}

impl Record for LabelFile {}

impl Store {
    /// The label that an agent last said it follows. The caller checks that its process still lives.
    pub fn followed_label(&self) -> Option<FollowedLabel> {
        self.record::<LabelFile>().ok()??.label
    }

    /// Replaces the record, or with `None` removes it. Nothing is written if it is already so.
    pub fn set_followed_label(&self, label: Option<FollowedLabel>) -> Result<(), StoreError> {
        match label {
            _ if label == self.followed_label() => Ok(()),
            None => self.remove_record::<LabelFile>().map(drop),
            label => self.save_record(&LabelFile { label }),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::Arc;

    use super::*;
    use crate::store::{Paths, RealDisk};

    const FIXTURE: &str = include_str!("../../tests/fixtures/formats/v1/followed-label.json");

    #[test]
    fn the_fixture_is_what_is_written_and_read_until_the_label_is_withdrawn() {
        let root = tempfile::tempdir().unwrap();
        let store = Store::new(Arc::new(RealDisk), Paths::under(root.path()));
        let process = ProcessId { pid: 4711, start_time: 98765 };
        let label = FollowedLabel { node: "gpu-7".to_owned(), layout: "all-1g.10gb".to_owned(), process };
        store.set_followed_label(Some(label.clone())).unwrap();
        assert_eq!(fs::read_to_string(root.path().join("run/migd/followed-label.json")).unwrap(), FIXTURE);
        assert_eq!(store.followed_label(), Some(label));
        store.set_followed_label(None).unwrap();
        assert!(!root.path().join("run/migd/followed-label.json").exists());
    }
}
