//! Keeps new pods off the node, and records that in an annotation so that a restarted agent can undo it.
//!
//! The agent's cordon is a taint of its own. `kubectl drain` writes nothing to a node that is `unschedulable` already,
//! so an agent that set that field would later lift what an administrator takes for their own cordon. Only credentials
//! that cannot taint use the field.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::node::{CORDON_ANNOTATION, Edit, Node};

const FORMAT_VERSION: u32 = 1;

/// The record of a cordon. It is written to the Node in the same patch as the taint, and stays until the change has
/// ended. The taint goes earlier, because it keeps the device plugin away too.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Cordon {
    version: u32,
    #[serde(with = "humantime_serde")]
    since: SystemTime,
    /// Whether the agent set `unschedulable` itself. If not, it leaves that field alone.
    owned: bool,
    /// Whether the node had a device plugin, which has to be back before the record goes.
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

    /// Whether the node is closed, and on record as such.
    pub fn is_in_force(node: &Node) -> bool {
        (node.has_own_taint || node.unschedulable) && Self::of(node).is_some()
    }

    /// Whether there is a taint or an `unschedulable` for the agent to remove.
    pub fn closes(node: &Node) -> bool {
        node.has_own_taint || Self::of(node).is_some_and(|record| record.owned)
    }

    pub fn age(&self) -> Duration {
        self.since.elapsed().unwrap_or_default()
    }

    /// Closes the node again if it has been opened in the middle of a change.
    pub fn keep(node: &Node, edit: &mut Edit) {
        if Self::of(node).is_some() {
            Self::set(node, false, edit);
        }
    }

    /// Closes the node by whichever means the credentials allow.
    pub fn set(node: &Node, plugin: bool, edit: &mut Edit) {
        if !edit.cannot_taint {
            return Self::taint(node, plugin, edit);
        }
        let record = Self::continued(node, plugin);
        Self { owned: record.owned || !node.unschedulable, ..record }.write(edit);
        edit.unschedulable = Some(true);
    }

    /// Closes the node with the taint.
    pub fn taint(node: &Node, plugin: bool, edit: &mut Edit) {
        Self::continued(node, plugin).write(edit);
        edit.own_taint = Some(true);
    }

    /// Lets pods in again, and keeps the record. An `unschedulable` that someone else has set stays.
    pub fn open(node: &Node, edit: &mut Edit) {
        edit.own_taint = Some(false);
        let Some(record) = Self::of(node) else { return };
        if record.owned && !node.cordoned_by_another {
            edit.unschedulable = Some(false);
        }
        Self { owned: false, ..record }.write(edit);
    }

    /// Lets pods in again, and removes the record.
    pub fn lift(node: &Node, edit: &mut Edit) {
        Self::open(node, edit);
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
