//! What migd keeps on disk. A change here needs a new format version and a fixture.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{HostState, JobKind, JobReport, JobResult, PciAddress, PlacedInstance, Selector, Want};

pub type Wants = BTreeMap<PciAddress, Want>;

/// `selected.toml`: the verified layout.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    /// The name last applied.
    pub layout: String,
    /// The `layout` setting at the time, to notice when it changes.
    pub configured: Option<Configured>,
    /// The last entry that selects a GPU decides for it.
    pub entries: Vec<SavedEntry>,
    /// Hints, so that instances come back where they were.
    #[serde(default)]
    pub placements: BTreeMap<PciAddress, Vec<PlacedInstance>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Configured {
    pub name: String,
    /// A digest of its entries, if `layouts.d` defines it.
    pub definition: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedEntry {
    pub layout: String,
    #[serde(flatten)]
    pub selector: Selector,
    /// `None` releases GPUs from an earlier `all`.
    pub want: Option<Want>,
}

/// `intent.json`: unfinished business. One file, so that it changes in one step.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    pub running: Option<Intent>,
    /// A job that waits for a new boot id.
    pub parked: Option<Intent>,
    pub alarm: Option<Alarm>,
}

/// Enough to undo or finish a job without the process that began it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Intent {
    pub job: u64,
    pub kind: JobKind,
    pub layout: String,
    pub requested_by: String,
    pub started_usec: u64,
    pub boot_id: String,
    /// What the GPUs that may change held before.
    pub old: Wants,
    pub target: Wants,
    /// What to save once the target verifies.
    pub choice: Option<Choice>,
    pub manage_clients: bool,
    /// Units to start again.
    pub stopped: Vec<String>,
    /// `after` units that have yet to run.
    pub after: Vec<String>,
    /// How the GPUs ended, where `selected.toml` does not show it.
    pub settled: Option<JobResult>,
}

/// A state that lasts until a job succeeds or `reset-failed` runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alarm {
    pub state: HostState,
    pub message: String,
    /// A target failed although it had its reboot. Later boots neither reboot nor clear the state.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub after_reboot: bool,
    #[serde(default, skip_serializing_if = "Owed::is_empty")]
    pub owed: Owed,
}

/// What failed after the GPUs were final. The next apply tries it again.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owed {
    /// The device nodes and the `refresh` units.
    pub refresh: bool,
    pub clients: Vec<String>,
    pub after: Vec<String>,
}

impl Owed {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn add(&mut self, more: Self) {
        self.refresh |= more.refresh;
        for (units, more) in [(&mut self.clients, more.clients), (&mut self.after, more.after)] {
            let new: Vec<String> = more.into_iter().filter(|unit| !units.contains(unit)).collect();
            units.extend(new);
        }
    }
}

/// `reboot-guard.json`: the targets that have had their reboot.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guard {
    /// From a target's digest to the boot that it ended.
    pub spent: BTreeMap<String, String>,
}

/// `history.json`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// Every job ever, so that counters do not fall as old jobs drop out.
    pub totals: BTreeMap<JobResult, u64>,
    /// Oldest first.
    pub jobs: Vec<JobReport>,
}

impl History {
    const KEPT_JOBS: usize = 100;

    /// A recovered job replaces its earlier record.
    pub fn add(&mut self, report: &JobReport) {
        let before = self.jobs.len();
        self.jobs.retain(|job| job.id != report.id);
        if self.jobs.len() == before {
            *self.totals.entry(report.result).or_default() += 1;
        }
        self.jobs.push(JobReport { gpus: Vec::new(), ..report.clone() });
        self.jobs.drain(..self.jobs.len().saturating_sub(Self::KEPT_JOBS));
    }
}
