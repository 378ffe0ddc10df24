//! Labels that say what the GPUs hold, whatever was asked for.

use super::node::Edit;
use crate::model::{HostState, Status};

const STATE_LABEL: &str = "nvidia.com/migd.state";
const LAYOUT_LABEL: &str = "nvidia.com/migd.layout";
const MODE_LABEL: &str = "nvidia.com/migd.mode";

/// What is not known has no label. The default knows nothing.
#[derive(Debug, Default)]
pub struct Observed {
    state: Option<HostState>,
    layout: Option<String>,
    mode: Option<&'static str>,
}

impl Observed {
    /// While a job changes the GPUs, no earlier reading holds.
    pub const APPLYING: Self = Self { state: Some(HostState::Applying), layout: None, mode: None };

    pub fn of(status: &Status) -> Self {
        if status.state == HostState::Applying {
            return Self::APPLYING;
        }
        Self { state: Some(status.state), layout: status.layout_label(), mode: status.mode_label() }
    }

    pub fn write(&self, edit: &mut Edit) {
        edit.label(STATE_LABEL, Some(self.state.map_or("unknown", HostState::as_str)));
        edit.label(LAYOUT_LABEL, self.layout.as_deref());
        edit.label(MODE_LABEL, self.mode);
    }
}
