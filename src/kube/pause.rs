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
const FORMAT_VERSION: u32 = 1;

/// Longer than a job and its rollback with the daemon's default timeouts, a drain included.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(2 * 3600);

/// Written to the Node in the same patch as the labels that it lists.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Pause {
    version: u32,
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
        let unreadable = || Self {
            version: FORMAT_VERSION,
            labels: all_labels().map(str::to_owned).collect(),
            request: String::new(),
            until: SystemTime::UNIX_EPOCH,
            after_job: Some(0),
            rebooting: false,
        };
        let record = serde_json::from_str::<Self>(node.pause.as_deref()?).ok();
        Some(record.filter(|record| record.version == FORMAT_VERSION).unwrap_or_else(unreadable))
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
    Pause { version: FORMAT_VERSION, labels, request: request.to_owned(), until, after_job, rebooting: false }
        .write(edit);
}

/// Resumes pods that the operator's MIG manager left paused, with no record, before it was removed.
pub fn restore_all(node: &Node, edit: &mut Edit) {
    for key in all_labels().filter(|key| node.label(key) == Some(PAUSED)) {
        edit.label(key, Some(RUNNING));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../../tests/fixtures/formats/v1/pause-annotation.json");

    fn read(record: &str) -> Pause {
        Pause::of(&Node { pause: Some(record.to_owned()), ..Node::default() }).unwrap()
    }

    #[test]
    fn a_record_of_version_1_is_read_whole() {
        assert_eq!(serde_json::to_string(&read(VERSION_1)).unwrap(), VERSION_1.trim());
    }

    #[test]
    fn a_record_of_a_later_version_has_run_out_over_every_label() {
        let pause = read(&VERSION_1.replace(r#""version":1"#, r#""version":2"#));
        assert_eq!((pause.time_left(), pause.labels.len()), (None, all_labels().count()));
    }
}
