//! `undo.json`: what the last requested change replaced.

use serde::{Deserialize, Serialize};

use super::choice::{Choice, Wants};
use super::format::Format;
use crate::model::digest;

/// What is needed to undo one job. The default value means that there is nothing to undo.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastChange {
    pub job: u64,
    /// What the GPUs that it selected held before.
    pub old: Wants,
    /// What was saved before. It has no entries if nothing was.
    pub choice: Choice,
    /// A digest of the choice that the job left.
    left: String,
}

impl Format for LastChange {
    const FILE: &str = "undo.json";
    /// Version 2 added names.
    const VERSION: u32 = 2;
}

impl LastChange {
    pub(super) fn new(job: u64, old: Wants, choice: Choice, left: Option<&Choice>) -> Self {
        Self { job, old, choice, left: digest_of(left) }
    }

    /// Whether the saved choice is still the one that the job left. The `layout` setting can replace it at a boot.
    pub fn led_to(&self, saved: Option<&Choice>) -> bool {
        self.left == digest_of(saved)
    }
}

fn digest_of(choice: Option<&Choice>) -> String {
    digest(&choice.map(|choice| (&choice.layout, &choice.entries)))
}
