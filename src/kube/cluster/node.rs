//! The parts of a Node that the agent reads, and the edits that it makes to them.

use std::collections::BTreeMap;

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::client::{COMPONENT, items};
use crate::scheduler::kubelet::resources::is_gpu_resource;

pub const REQUEST_LABEL: &str = "nvidia.com/mig.config";
pub const STATE_LABEL: &str = "nvidia.com/mig.config.state";
pub const UPGRADE_LABEL: &str = "nvidia.com/gpu-driver-upgrade-state";
pub const CONDITION: &str = "MigLayoutReady";
pub const PAUSE_ANNOTATION: &str = "nvidia.com/migd.pause";
pub const CORDON_ANNOTATION: &str = "nvidia.com/migd.cordon";
/// The last boot in which the agent has dealt with the GPUs. In a later one, an admission policy keeps kubelet from
/// offering them.
pub const BOOT_ANNOTATION: &str = "nvidia.com/migd.boot";
/// The taint that keeps new pods off during a change, and while the agent waits for others to end.
pub const OWN_TAINT: &str = "nvidia.com/migd.draining";

/// The start of every label and annotation that the agent reads.
const KEY_PREFIXES: [&str; 4] = [REQUEST_LABEL, UPGRADE_LABEL, "nvidia.com/migd.", "nvidia.com/gpu.deploy."];

/// The fields of a Node that the agent acts on or writes. A change to any other field, such as a heartbeat, starts no
/// pass.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Node {
    pub uid: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub condition: Value,
    /// The GPU resources that the scheduler may hand out. Those with a count of 0 are left out.
    pub allocatable: BTreeMap<String, usize>,
    pub unschedulable: bool,
    /// Whether a program other than the agent has written `unschedulable`.
    pub cordoned_by_another: bool,
    pub has_startup_taint: bool,
    pub has_own_taint: bool,
    /// Whether the GPU Operator wrote the request label itself, as its default.
    pub operator_asked: bool,
}

impl Node {
    pub fn new(object: &DynamicObject, startup_taint: &str) -> Self {
        let (spec, status) = (&object.data["spec"], &object.data["status"]);
        let relevant = |all: &BTreeMap<String, String>| {
            let mut kept = all.clone();
            kept.retain(|key, _| KEY_PREFIXES.iter().any(|prefix| key.starts_with(prefix)));
            kept
        };
        let condition = items(&status["conditions"]).iter().find(|condition| condition["type"] == CONDITION);
        let has_taint = |key: &str| items(&spec["taints"]).iter().any(|taint| taint["key"] == key);
        let request_field = format!("/f:metadata/f:labels/f:{}", REQUEST_LABEL.replace('/', "~1"));
        Self {
            uid: object.uid().unwrap_or_default(),
            labels: relevant(object.labels()),
            annotations: relevant(object.annotations()),
            condition: condition.cloned().unwrap_or_default(),
            allocatable: gpu_counts(&status["allocatable"]).collect(),
            unschedulable: spec["unschedulable"] == true,
            cordoned_by_another: managers(object, "/f:spec/f:unschedulable").any(|manager| manager != COMPONENT),
            has_startup_taint: has_taint(startup_taint),
            has_own_taint: has_taint(OWN_TAINT),
            operator_asked: managers(object, &request_field).any(|manager| manager == "gpu-operator"),
        }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    /// The name of the layout that the Node asks for.
    pub fn request(&self) -> Option<&str> {
        self.label(REQUEST_LABEL).filter(|name| !name.is_empty())
    }

    /// Whether it has a pause, a cordon or a taint that the agent must undo.
    pub fn is_held(&self) -> bool {
        self.has_own_taint || [PAUSE_ANNOTATION, CORDON_ANNOTATION].iter().any(|key| self.annotation(key).is_some())
    }
}

/// The programs that have written the field at a JSON pointer into `managedFields`.
fn managers<'a>(object: &'a DynamicObject, field: &'a str) -> impl Iterator<Item = &'a str> {
    let entries = object.managed_fields().iter();
    let owners = entries.filter(|entry| entry.fields_v1.as_ref().is_some_and(|all| all.0.pointer(field).is_some()));
    owners.filter_map(|entry| entry.manager.as_deref())
}

/// The GPU resources in a map of quantities, without those of 0.
pub fn gpu_counts(quantities: &Value) -> impl Iterator<Item = (String, usize)> {
    // The API server writes whole thousands with a suffix.
    let count = |quantity: &Value| quantity.as_str()?.replace('k', "000").parse().ok().filter(|count| *count > 0);
    let resources = quantities.as_object().into_iter().flatten().filter(|(name, _)| is_gpu_resource(name));
    resources.filter_map(move |(name, quantity)| Some((name.clone(), count(quantity)?)))
}

/// What a write should leave on the Node. `None` removes a label or an annotation.
#[derive(Debug, Clone, Default)]
pub struct Edit {
    labels: BTreeMap<String, Option<String>>,
    annotations: BTreeMap<String, Option<String>>,
    pub unschedulable: Option<bool>,
    pub remove_startup_taint: bool,
    pub own_taint: Option<bool>,
    /// Whether the API server has said that these credentials cannot change taints.
    pub cannot_taint: bool,
}

impl Edit {
    pub fn new(cannot_taint: bool) -> Self {
        Self { cannot_taint, ..Self::default() }
    }

    pub fn label(&mut self, key: &str, value: Option<&str>) {
        self.labels.insert(key.to_owned(), value.map(str::to_owned));
    }

    pub fn annotate(&mut self, key: &str, value: Option<String>) {
        self.annotations.insert(key.to_owned(), value);
    }

    /// A merge patch of what differs from `node`, or `None` if nothing does.
    pub fn patch(mut self, node: &Node, taints: &[Value], startup_taint: &str) -> Option<Value> {
        self.labels.retain(|key, value| node.label(key) != value.as_deref());
        self.annotations.retain(|key, value| node.annotation(key) != value.as_deref());
        let mut spec = serde_json::Map::new();
        if let Some(unschedulable) = self.unschedulable.filter(|wanted| *wanted != node.unschedulable) {
            spec.insert("unschedulable".to_owned(), unschedulable.then_some(true).into());
        }
        let mut wanted = taints.to_vec();
        wanted.retain(|taint| !(self.remove_startup_taint && taint["key"] == startup_taint));
        match self.own_taint.filter(|on| *on != node.has_own_taint) {
            Some(true) => wanted.push(json!({ "key": OWN_TAINT, "effect": "NoSchedule" })),
            Some(false) => wanted.retain(|taint| taint["key"] != OWN_TAINT),
            None => {}
        }
        if wanted != taints {
            spec.insert("taints".to_owned(), wanted.into());
        }
        let differs = !(self.labels.is_empty() && self.annotations.is_empty() && spec.is_empty());
        differs.then(|| json!({ "metadata": { "labels": self.labels, "annotations": self.annotations }, "spec": spec }))
    }
}
