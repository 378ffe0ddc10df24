//! Pausing the GPU Operator's pods through their labels, and the record that lets any later agent undo it.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::node::{Edit, Node};
use crate::model::{JobReport, Status};

/// Third-party DaemonSets select on this label to be paused with the operator's.
pub const CLIENT_LABEL: &str = "nvidia.com/gpu.deploy.client";

const OPERATOR_LABELS: [&str; 5] = [
    "nvidia.com/gpu.deploy.device-plugin",
    "nvidia.com/gpu.deploy.gpu-feature-discovery",
    "nvidia.com/gpu.deploy.dcgm-exporter",
    "nvidia.com/gpu.deploy.dcgm",
    "nvidia.com/gpu.deploy.nvsm",
];
const PAUSED: &str = "paused-for-mig-change";
const RUNNING: &str = "true";

/// Longer than a job and its rollback with the daemon's default timeouts, a drain included.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(2 * 3600);

/// Written to the Node in the same patch as the labels that it lists.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Pause {
    labels: BTreeSet<String>,
    /// The digest of the request that it serves.
    pub request: String,
    /// No pod is held back beyond this time, whatever happens.
    #[serde(with = "humantime_serde")]
    until: SystemTime,
    /// Set just before the apply, to the daemon's newest job at that time.
    pub after_job: Option<u64>,
    pub rebooting: bool,
}

impl Pause {
    /// A record that cannot be read counts as one that has run out, over every label.
    pub fn of(node: &Node) -> Option<Self> {
        let unreadable = |_| Self {
            labels: all_labels().map(str::to_owned).collect(),
            request: String::new(),
            until: SystemTime::UNIX_EPOCH,
            after_job: Some(0),
            rebooting: false,
        };
        Some(serde_json::from_str(node.pause.as_deref()?).unwrap_or_else(unreadable))
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.until.duration_since(SystemTime::now()).ok()
    }

    /// The newest job, if it ended since the apply was asked for.
    pub fn job<'a>(&self, status: &'a Status) -> Option<&'a JobReport> {
        status.last_job.as_ref().filter(|job| self.after_job.is_some_and(|before| job.id > before))
    }

    pub fn for_reboot(self, timeout: Duration) -> Self {
        if self.rebooting { self } else { Self { rebooting: true, until: SystemTime::now() + timeout, ..self } }
    }

    pub fn write(&self, edit: &mut Edit) {
        edit.pause = Some(serde_json::to_string(self).ok());
    }

    /// Resumes the pods. A label that someone has changed since stays as they left it.
    pub fn restore(&self, node: &Node, edit: &mut Edit) {
        for key in all_labels().filter(|key| self.labels.contains(*key) && node.label(key) == Some(PAUSED)) {
            edit.label(key, Some(RUNNING));
        }
    }
}

fn all_labels() -> impl Iterator<Item = &'static str> {
    OPERATOR_LABELS.into_iter().chain([CLIENT_LABEL])
}

/// Pauses the pods for `request`. Any value but `true` already keeps a pod away, and belongs to someone else.
/// An absent label is paused too, or the operator could add it and start a pod in the middle of the change.
pub fn begin(node: &Node, request: &str, after_job: Option<u64>, edit: &mut Edit) {
    let ours = |key: &&str| node.label(key).map_or(*key != CLIENT_LABEL, |value| [RUNNING, PAUSED].contains(&value));
    let labels: BTreeSet<String> = all_labels().filter(ours).map(str::to_owned).collect();
    for key in &labels {
        edit.label(key, Some(PAUSED));
    }
    let until = SystemTime::now() + LONGEST_PAUSE;
    Pause { labels, request: request.to_owned(), until, after_job, rebooting: false }.write(edit);
}

/// Resumes pods that the operator's MIG manager left paused, with no record, before it was removed.
pub fn restore_all(node: &Node, edit: &mut Edit) {
    for key in all_labels().filter(|key| node.label(key) == Some(PAUSED)) {
        edit.label(key, Some(RUNNING));
    }
}
