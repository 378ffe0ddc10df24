//! Labels that say what the GPUs hold, whatever was asked for.

use std::collections::BTreeSet;

use super::node::Edit;
use crate::model::{HostState, Status};

const STATE_LABEL: &str = "nvidia.com/migd.state";
const LAYOUT_LABEL: &str = "nvidia.com/migd.layout";
const MODE_LABEL: &str = "nvidia.com/migd.mode";
const MIXED: &str = "mixed";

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
        let modes = status.gpus.iter().filter_map(|gpu| gpu.gpu.mig.as_ref());
        let mode = common(modes.map(|mig| if mig.enabled { "enabled" } else { "disabled" }));
        let intact = status.state != HostState::Drifted && status.gpus.iter().all(|gpu| gpu.differences.is_empty());
        let layout = common(status.gpus.iter().filter_map(|gpu| gpu.layout.as_deref())).filter(|_| intact);
        Self { state: Some(status.state), layout: layout.map(label_value), mode }
    }

    pub fn write(&self, edit: &mut Edit) {
        edit.label(STATE_LABEL, Some(self.state.map_or("unknown", HostState::as_str)));
        edit.label(LAYOUT_LABEL, self.layout.as_deref());
        edit.label(MODE_LABEL, self.mode);
    }
}

fn common<'a>(values: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let values: BTreeSet<&str> = values.collect();
    if values.len() > 1 { Some(MIXED) } else { values.first().copied() }
}

/// A label value has at most 63 of `A-Za-z0-9._-`, and a letter or digit at each end.
fn label_value(name: &str) -> String {
    let allowed = |c: char| if c.is_ascii_alphanumeric() || ".-".contains(c) { c } else { '_' };
    let value: String = name.chars().map(allowed).take(63).collect();
    value.trim_matches(|c: char| !c.is_ascii_alphanumeric()).to_owned()
}

#[cfg(test)]
mod tests {
    use super::label_value;

    #[test]
    fn any_layout_name_becomes_a_label_value() {
        assert_eq!(label_value("all-1g.10gb"), "all-1g.10gb");
        assert_eq!(label_value("3g.40gb,1g.10gb+me:1"), "3g.40gb_1g.10gb_me_1");
        assert_eq!(label_value("(équipe a)"), "quipe_a");
        assert_eq!(label_value(&format!("{}-b", "a".repeat(62))), "a".repeat(62));
    }
}
