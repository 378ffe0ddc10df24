//! Cordons the node, and records that in an annotation so that a restarted agent can undo it.
//!
//! `kubectl drain` writes nothing to a node that is cordoned already, so the agent would lift what an administrator
//! takes for their own cordon. A wait for pods may last a day, and therefore uses a taint under the same record. The
//! change itself needs the cordon, which the device plugin's DaemonSet tolerates.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::node::{CORDON_ANNOTATION, Edit, Node};

const FORMAT_VERSION: u32 = 1;

/// The record of a cordon. It is written to the Node in the same patch as `unschedulable`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Cordon {
    version: u32,
    #[serde(with = "humantime_serde")]
    since: SystemTime,
    /// Whether the agent set `unschedulable` itself. If not, the node was cordoned already, and stays cordoned.
    owned: bool,
    /// Whether the node had a device plugin, which has to be back before the cordon is lifted.
    pub plugin: bool,
}

impl Cordon {
    /// Reads the Node's record. If it cannot be parsed, the field manager of `unschedulable` alone decides whose cordon
    /// it is.
    pub fn of(node: &Node) -> Option<Self> {
        let unreadable = Self { version: FORMAT_VERSION, since: SystemTime::UNIX_EPOCH, owned: true, plugin: false };
        let record = serde_json::from_str::<Self>(node.annotation(CORDON_ANNOTATION)?).ok();
        Some(record.filter(|record| record.version == FORMAT_VERSION).unwrap_or(unreadable))
    }

    /// Whether the node is cordoned, and on record as such.
    pub fn is_in_force(node: &Node) -> bool {
        node.unschedulable && Self::of(node).is_some()
    }

    pub fn age(&self) -> Duration {
        self.since.elapsed().unwrap_or_default()
    }

    /// Cordons the node again if someone has lifted the cordon in the middle of a change, or if only the taint closes it.
    pub fn keep(node: &Node, edit: &mut Edit) {
        edit.drain_taint = Some(false);
        if Self::of(node).is_some() && !node.unschedulable {
            Self::set(node, false, edit);
        }
    }

    /// Cordons the node, in place of the taint if it has that.
    pub fn set(node: &Node, plugin: bool, edit: &mut Edit) {
        let record = Self::continued(node, plugin);
        Self { owned: record.owned || !node.unschedulable, ..record }.write(edit);
        (edit.unschedulable, edit.drain_taint) = (Some(true), Some(false));
    }

    /// Closes the node with the taint, in place of the agent's own cordon if it has that.
    pub fn taint(node: &Node, plugin: bool, edit: &mut Edit) {
        Self::lift(node, edit);
        Self { owned: false, ..Self::continued(node, plugin) }.write(edit);
        edit.drain_taint = Some(true);
    }

    /// Removes the record and the taint, and lifts the cordon unless someone else has set it.
    pub fn lift(node: &Node, edit: &mut Edit) {
        if Self::of(node).is_some_and(|record| record.owned) && !node.cordoned_by_another {
            edit.unschedulable = Some(false);
        }
        edit.drain_taint = Some(false);
        edit.annotate(CORDON_ANNOTATION, None);
    }

    /// The Node's record, or a new one.
    fn continued(node: &Node, plugin: bool) -> Self {
        let new = Self { version: FORMAT_VERSION, since: SystemTime::now(), owned: false, plugin };
        Self::of(node).map_or(new, |record| Self { plugin: record.plugin || plugin, ..record })
    }

    fn write(&self, edit: &mut Edit) {
        edit.annotate(CORDON_ANNOTATION, serde_json::to_string(self).ok());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../../../tests/fixtures/formats/v1/cordon-annotation.json");

    #[test]
    fn a_record_of_version_1_is_read_whole() {
        let node =
            Node { annotations: [(CORDON_ANNOTATION.to_owned(), VERSION_1.to_owned())].into(), ..Node::default() };
        assert_eq!(serde_json::to_string(&Cordon::of(&node).unwrap()).unwrap(), VERSION_1.trim());
    }
}
