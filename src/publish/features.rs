//! The status as a feature file of Node Feature Discovery.

use crate::model::Status;

/// The file's text. Its keys differ from the node agent's labels, or the two would fight over them.
pub fn node_features(status: &Status) -> String {
    let (state, mode) = (status.state, status.mode_label().unwrap_or("unknown"));
    let layout = status.layout_label().unwrap_or_else(|| "none".to_owned());
    format!(
        "nvidia.com/migd.host.state={state}\nnvidia.com/migd.host.mode={mode}\nnvidia.com/migd.host.layout={layout}\n"
    )
}
