//! `reboot-guard.json`: the targets that have had their one reboot.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::format::Format;

/// The content of `reboot-guard.json`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reboots {
    /// From a target's digest to the id of the boot in which its reboot was asked for.
    pub spent: BTreeMap<String, String>,
}

impl Format for Reboots {
    const FILE: &str = "reboot-guard.json";
    const VERSION: u32 = 1;
}
