//! Pauses the GPU Operator's pods through their Node labels, and records that in an annotation so that a restarted
//! agent can undo it.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::node::{Edit, Node, PAUSE_ANNOTATION, UPGRADE_LABEL};
use crate::model::{JobReport, Status};

pub const PLUGIN_LABEL: &str = "nvidia.com/gpu.deploy.device-plugin";
const DRA_DRIVER_LABEL: &str = "nvidia.com/gpu.deploy.dra-driver";

/// Labels that are set to paused even if they are absent. Otherwise the operator could add one, and start a pod in the
/// middle of the change.
const OPERATOR_LABELS: [&str; 5] = [
    PLUGIN_LABEL,
    "nvidia.com/gpu.deploy.gpu-feature-discovery",
    "nvidia.com/gpu.deploy.dcgm-exporter",
    "nvidia.com/gpu.deploy.dcgm",
    "nvidia.com/gpu.deploy.nvsm",
];
/// Labels that are paused only where they exist: the one for third parties' DaemonSets, and the DRA stack's.
const OPTIONAL_LABELS: [&str; 5] = [
    "nvidia.com/gpu.deploy.client",
    "nvidia.com/gpu.deploy.dcgm-dra",
    "nvidia.com/gpu.deploy.dcgm-exporter-dra",
    "nvidia.com/gpu.deploy.dra-validator",
    DRA_DRIVER_LABEL,
];
const PAUSED: &str = "paused-for-mig-change";
/// The value with which the operator's driver manager pauses a label. It appends this to any other value, after an
/// underscore.
const PAUSED_FOR_DRIVER: &str = "paused-for-driver-upgrade";
pub const RUNNING: &str = "true";
/// The states of a driver upgrade, from the operator's cordon to the driver's restart. The later states are left out,
/// because in those the operator waits for the layout.
const UPGRADING: [&str; 6] = [
    "cordon-required",
    "wait-for-jobs-required",
    "pod-deletion-required",
    "drain-required",
    "node-maintenance-required",
    "pod-restart-required",
];
const FORMAT_VERSION: u32 = 2;

/// The longest that a pause may last. It exceeds a job and its rollback under the daemon's default timeouts.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(2 * 3600);

/// The record of a pause. It is written to the Node in the same patch as the labels that it lists.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Pause {
    version: u32,
    labels: BTreeSet<String>,
    /// Those of the labels that the Node did not have, and that go with the pause. Version 1 lacks this.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    added: BTreeSet<String>,
    /// The digest of the request for which the pods were paused.
    pub request: String,
    /// The time at which the pods are resumed, whatever has happened.
    #[serde(with = "humantime_serde")]
    until: SystemTime,
    /// The id of the daemon's newest job just before the apply. A job with a higher id belongs to this pause.
    pub after_job: Option<u64>,
    pub rebooting: bool,
}

impl Pause {
    /// Reads the Node's record. One that cannot be parsed is treated as an expired pause of every label.
    pub fn of(node: &Node) -> Option<Self> {
        let unreadable = || Self {
            version: FORMAT_VERSION,
            labels: all_labels().map(str::to_owned).collect(),
            added: BTreeSet::new(),
            request: String::new(),
            until: SystemTime::UNIX_EPOCH,
            after_job: Some(0),
            rebooting: false,
        };
        let record = serde_json::from_str::<Self>(node.annotation(PAUSE_ANNOTATION)?).ok();
        Some(record.filter(|record| (1..=FORMAT_VERSION).contains(&record.version)).unwrap_or_else(unreadable))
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
        for key in all_labels().filter(|key| self.labels.contains(*key)) {
            if self.added.contains(key) && node.label(key) == Some(PAUSED) {
                edit.label(key, None);
            } else {
                resume(node, key, edit);
            }
        }
        edit.annotate(PAUSE_ANNOTATION, None);
    }
}

/// Every label that a pause may set.
pub fn all_labels() -> impl Iterator<Item = &'static str> {
    OPERATOR_LABELS.into_iter().chain(OPTIONAL_LABELS)
}

/// Removes the agent's pause from a label. Anything that another program has written there since is kept.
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

/// Pauses the pods for a change. A label with a value other than `true` is left alone: someone else set it, and it
/// already keeps the pod away. `spare_dra_driver` leaves that driver running, for pods whose claims it has yet to release.
pub fn begin(node: &Node, files_digest: &str, after_job: Option<u64>, spare_dra_driver: bool, edit: &mut Edit) {
    let ours =
        |key: &&str| node.label(key).map_or(OPERATOR_LABELS.contains(key), |value| [RUNNING, PAUSED].contains(&value));
    let labels: BTreeSet<String> = all_labels().filter(ours).map(str::to_owned).collect();
    let mut added = Pause::of(node).map(|earlier| earlier.added).unwrap_or_default();
    added.extend(labels.iter().filter(|key| node.label(key).is_none()).cloned());
    for key in labels.iter().filter(|key| !(spare_dra_driver && *key == DRA_DRIVER_LABEL)) {
        edit.label(key, Some(PAUSED));
    }
    let until = SystemTime::now() + LONGEST_PAUSE;
    Pause {
        version: FORMAT_VERSION,
        labels,
        added,
        request: files_digest.to_owned(),
        until,
        after_job,
        rebooting: false,
    }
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
    const VERSION_2: &str = include_str!("../../../tests/fixtures/formats/v2/pause-annotation.json");

    fn read(record: &str) -> Pause {
        Pause::of(&Node { annotations: [(PAUSE_ANNOTATION.to_owned(), record.to_owned())].into(), ..Node::default() })
            .unwrap()
    }

    #[test]
    fn a_record_of_each_version_is_read_whole() {
        for record in [VERSION_1, VERSION_2] {
            assert_eq!(serde_json::to_string(&read(record)).unwrap(), record.trim());
        }
    }

    #[test]
    fn a_record_of_a_later_version_has_run_out_over_every_label() {
        let pause = read(&VERSION_1.replace(r#""version":1"#, r#""version":3"#));
        assert_eq!((pause.time_left(), pause.labels.len()), (None, all_labels().count()));
    }
}
