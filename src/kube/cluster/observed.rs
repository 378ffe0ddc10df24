//! Labels that say what the GPUs hold, whatever was asked for.

use super::node::{Edit, Node};
use crate::model::{HostState, Status};

pub const HOST_STATE_LABEL: &str = "nvidia.com/migd.state";
const LAYOUT_LABEL: &str = "nvidia.com/migd.layout";
const MODE_LABEL: &str = "nvidia.com/migd.mode";
pub const DIGEST_LABEL: &str = "nvidia.com/migd.digest";
pub const ALL_LABELS: [&str; 4] = [HOST_STATE_LABEL, LAYOUT_LABEL, MODE_LABEL, DIGEST_LABEL];

/// The values of those labels. A value that is not known has no label, and in the default none is known.
#[derive(Debug, Default)]
pub struct Observed {
    state: Option<HostState>,
    layout: Option<String>,
    mode: Option<&'static str>,
    /// The digest of the requested layout, once a plan has shown that the GPUs hold it.
    pub digest: Option<String>,
}

impl Observed {
    /// The values while a job changes the GPUs, when the earlier layout and mode may no longer be true.
    pub const APPLYING: Self = Self { state: Some(HostState::Applying), layout: None, mode: None, digest: None };

    pub fn of(status: &Status) -> Self {
        if status.state == HostState::Applying {
            return Self::APPLYING;
        }
        Self { state: Some(status.state), layout: status.layout_label(), mode: status.mode_label(), digest: None }
    }

    pub fn write(&self, node: &Node, edit: &mut Edit) {
        edit.label(HOST_STATE_LABEL, Some(self.state.map_or("unknown", Into::into)));
        edit.label(LAYOUT_LABEL, self.layout.as_deref());
        edit.label(MODE_LABEL, self.mode);
        if self.digest.is_some() || self.has_left_layout(node) {
            edit.label(DIGEST_LABEL, self.digest.as_deref());
        }
    }

    /// Whether the GPUs no longer hold the layout that was verified last. It is false during a job, which may still
    /// roll back to that layout.
    fn has_left_layout(&self, node: &Node) -> bool {
        let is_read = self.state.is_some_and(|state| state != HostState::Applying);
        let is_other = |layout: &String| node.label(LAYOUT_LABEL).is_some_and(|before| before != layout);
        node.request().is_none() || (is_read && self.layout.as_ref().is_none_or(is_other))
    }
}
