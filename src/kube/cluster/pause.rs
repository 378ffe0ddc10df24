//! Pausing the GPU Operator's pods through their labels, and the record that lets any later agent undo it.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::node::{Edit, Node, PAUSE_ANNOTATION, UPGRADE_LABEL};
use crate::model::{JobReport, Status};

pub const PLUGIN_LABEL: &str = "nvidia.com/gpu.deploy.device-plugin";

/// Labels that are paused even if absent, or the operator could add one and start a pod in the middle of the change.
const OPERATOR_LABELS: [&str; 5] = [
    PLUGIN_LABEL,
    "nvidia.com/gpu.deploy.gpu-feature-discovery",
    "nvidia.com/gpu.deploy.dcgm-exporter",
    "nvidia.com/gpu.deploy.dcgm",
    "nvidia.com/gpu.deploy.nvsm",
];
/// Labels that are paused only where they exist: the one for third parties' DaemonSets, and the DRA stack's.
const OPTIONAL_LABELS: [&str; 4] = [
    "nvidia.com/gpu.deploy.client",
    "nvidia.com/gpu.deploy.dcgm-dra",
    "nvidia.com/gpu.deploy.dcgm-exporter-dra",
    "nvidia.com/gpu.deploy.dra-driver",
];
const PAUSED: &str = "paused-for-mig-change";
/// The driver manager's own pause. It joins this to any other value with an underscore.
const PAUSED_FOR_DRIVER: &str = "paused-for-driver-upgrade";
pub const RUNNING: &str = "true";
/// The operator's upgrade states from its cordon to the driver's restart. The later ones wait for the layout.
const UPGRADING: [&str; 6] = [
    "cordon-required",
    "wait-for-jobs-required",
    "pod-deletion-required",
    "drain-required",
    "node-maintenance-required",
    "pod-restart-required",
];
const FORMAT_VERSION: u32 = 1;

/// The most that a pause may last: longer than a job and its rollback with the daemon's default timeouts.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(2 * 3600);

/// The record of a pause. It is written to the Node in the same patch as the labels that it lists.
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
    /// The Node's record. One that cannot be read counts as one that has run out, over every label.
    pub fn of(node: &Node) -> Option<Self> {
        let unreadable = || Self {
            version: FORMAT_VERSION,
            labels: all_labels().map(str::to_owned).collect(),
            request: String::new(),
            until: SystemTime::UNIX_EPOCH,
            after_job: Some(0),
            rebooting: false,
        };
        let record = serde_json::from_str::<Self>(node.annotation(PAUSE_ANNOTATION)?).ok();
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
        edit.annotate(PAUSE_ANNOTATION, serde_json::to_string(self).ok());
    }

    /// Resumes the pods, and removes the record.
    pub fn end(&self, node: &Node, edit: &mut Edit) {
        all_labels().filter(|key| self.labels.contains(*key)).for_each(|key| resume(node, key, edit));
        edit.annotate(PAUSE_ANNOTATION, None);
    }
}

/// Every label that a pause may set.
pub fn all_labels() -> impl Iterator<Item = &'static str> {
    OPERATOR_LABELS.into_iter().chain(OPTIONAL_LABELS)
}

/// Takes the agent's part out of a label. What someone else has written there since stays.
fn resume(node: &Node, key: &str, edit: &mut Edit) {
    match node.label(key).and_then(|value| value.strip_prefix(PAUSED)) {
        Some("") => edit.label(key, Some(RUNNING)),
        Some(rest) if rest.strip_prefix('_') == Some(PAUSED_FOR_DRIVER) => edit.label(key, Some(PAUSED_FOR_DRIVER)),
        _ => {}
    }
}

/// The label which shows that the operator is replacing the node's driver, as `key=value`.
pub fn driver_upgrade(node: &Node) -> Option<String> {
    let shows_upgrade = |key: &str, value: &str| {
        value.ends_with(PAUSED_FOR_DRIVER) || (key == UPGRADE_LABEL && UPGRADING.contains(&value))
    };
    node.labels.iter().find(|(key, value)| shows_upgrade(key, value)).map(|(key, value)| format!("{key}={value}"))
}

/// Pauses the pods for a change. Any value but `true` already keeps a pod away, and belongs to someone else.
pub fn begin(node: &Node, files_digest: &str, after_job: Option<u64>, edit: &mut Edit) {
    let ours =
        |key: &&str| node.label(key).map_or(OPERATOR_LABELS.contains(key), |value| [RUNNING, PAUSED].contains(&value));
    let labels: BTreeSet<String> = all_labels().filter(ours).map(str::to_owned).collect();
    for key in &labels {
        edit.label(key, Some(PAUSED));
    }
    let until = SystemTime::now() + LONGEST_PAUSE;
    Pause { version: FORMAT_VERSION, labels, request: files_digest.to_owned(), until, after_job, rebooting: false }
        .write(edit);
}

/// Resumes pods that the operator's MIG manager left paused, with no record, before it was removed.
pub fn resume_all(node: &Node, edit: &mut Edit) {
    all_labels().for_each(|key| resume(node, key, edit));
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../../../tests/fixtures/formats/v1/pause-annotation.json");

    fn read(record: &str) -> Pause {
        Pause::of(&Node { annotations: [(PAUSE_ANNOTATION.to_owned(), record.to_owned())].into(), ..Node::default() })
            .unwrap()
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
