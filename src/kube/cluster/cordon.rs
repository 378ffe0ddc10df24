//! Cordons the node, and records that in an annotation so that a restarted agent can undo it.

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

    /// Cordons the node again if someone has lifted the cordon in the middle of a change.
    pub fn keep(node: &Node, edit: &mut Edit) {
        if Self::of(node).is_some() && !node.unschedulable {
            Self::set(node, false, edit);
        }
    }

    /// Cordons the node.
    pub fn set(node: &Node, plugin: bool, edit: &mut Edit) {
        let new = Self { version: FORMAT_VERSION, since: SystemTime::now(), owned: false, plugin };
        let mut record = Self::of(node).unwrap_or(new);
        record.owned |= !node.unschedulable;
        record.plugin |= plugin;
        edit.unschedulable = Some(true);
        edit.annotate(CORDON_ANNOTATION, serde_json::to_string(&record).ok());
    }

    /// Removes the record, and lifts the cordon unless someone else has set it.
    pub fn lift(node: &Node, edit: &mut Edit) {
        if Self::of(node).is_some_and(|record| record.owned) && !node.cordoned_by_another {
            edit.unschedulable = Some(false);
        }
        edit.annotate(CORDON_ANNOTATION, None);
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
