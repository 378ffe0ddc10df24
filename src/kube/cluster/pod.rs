//! One pod on the node: what a change does with it, and which GPUs it asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::Value;

use super::client::items;
use super::node::gpu_counts;
use super::pause;
use crate::kube::options::Options;

const OPERATOR_PLUGIN: &str = "nvidia-device-plugin-daemonset";
/// The pod labels of the plugin in NVIDIA's own chart, and in its static manifest.
const STANDALONE_PLUGINS: [(&str, &str); 2] =
    [("app.kubernetes.io/name", "nvidia-device-plugin"), ("name", "nvidia-device-plugin-ds")];

/// What a change does with a pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A pod that stops when its `gpu.deploy` label is paused.
    Client,
    /// A device plugin that follows no such label. Deleted after a change, which makes it read the GPUs again.
    StandalonePlugin,
    /// A GPU test that the operator's validator started. Deleted before a change.
    Check,
    /// The operator's validator. It is deleted after a change, so that it validates the node again.
    Validator,
    /// The operator's own MIG manager.
    Manager,
    /// NVIDIA's DRA driver with `DynamicMIG`, which destroys the instances that it did not make.
    DynamicDra,
    Workload,
}

/// The parts of a pod that the agent acts on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub role: Role,
    pub is_plugin: bool,
    /// Whether kubelet has admitted it.
    pub admitted: bool,
    /// Whether it is being deleted.
    pub leaving: bool,
    pub ended: bool,
    /// Whether it is tied to the node, as a DaemonSet's pod or a static pod is. An eviction would not move it.
    pub pinned: bool,
    /// What an eviction would lose, if anything. `kubectl drain` refuses the same pods.
    pub loss: Option<&'static str>,
    /// The start of its oldest running container, by the node's clock.
    pub started: Option<SystemTime>,
    /// The GPU resources of the containers that kubelet reports on.
    pub resources: BTreeSet<String>,
    /// The GPU resources of which an init container that may still run asks for more than the other containers. kubelet
    /// does not report which devices it has.
    pub init_resources: BTreeSet<String>,
    /// The names of its DRA claims, of any driver. One that has yet to be made from its template has none.
    pub claims: Vec<Option<String>>,
    /// The ConfigMaps that it mounts whole, by folder.
    pub config_maps: BTreeMap<PathBuf, String>,
}

impl Pod {
    pub fn new(object: &DynamicObject, options: &Options) -> Self {
        let (spec, status) = (&object.data["spec"], &object.data["status"]);
        let role = role(object, options);
        let is_operators = object.labels().get("app").is_some_and(|app| app == OPERATOR_PLUGIN);
        let starts = items(&status["containerStatuses"]).iter().map(|each| &each["state"]["running"]["startedAt"]);

        let (sidecars, inits): (Vec<&Value>, Vec<&Value>) =
            items(&spec["initContainers"]).iter().partition(|container| container["restartPolicy"] == "Always");
        let mut lasting = BTreeMap::<String, usize>::new();
        for (resource, count) in items(&spec["containers"]).iter().chain(sidecars).flat_map(gpu_limits) {
            *lasting.entry(resource).or_default() += count;
        }
        let inits = inits.into_iter().filter(|_| status["phase"] == "Pending").flat_map(gpu_limits);
        let unreported = inits.filter(|(resource, count)| lasting.get(resource).is_none_or(|kept| kept < count));
        Self {
            namespace: object.namespace().unwrap_or_default(),
            name: object.name_any(),
            uid: object.uid().unwrap_or_default(),
            role,
            is_plugin: match role {
                Role::Client => is_operators || mounts_plugin_sockets(spec),
                role => role == Role::StandalonePlugin,
            },
            admitted: status["startTime"].is_string(),
            leaving: object.metadata.deletion_timestamp.is_some(),
            ended: matches!(status["phase"].as_str(), Some("Succeeded" | "Failed")),
            pinned: has_owner(object, "DaemonSet") || has_owner(object, "Node"),
            loss: loss(object),
            started: starts.filter_map(|time| humantime::parse_rfc3339(time.as_str()?).ok()).min(),
            init_resources: unreported.map(|(resource, _)| resource).collect(),
            resources: lasting.into_keys().collect(),
            claims: items(&spec["resourceClaims"]).iter().map(|claim| claim_name(claim, status)).collect(),
            config_maps: config_maps(spec),
        }
    }

    /// Its name as `namespace/name`.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Whether the change itself stops this pod, so that it does not block the change.
    pub fn stops_for_change(&self) -> bool {
        matches!(self.role, Role::Client | Role::Check)
    }

    /// Whether it is in this role, and has not ended.
    pub fn runs_as(&self, role: Role) -> bool {
        self.role == role && !self.ended
    }

    /// Whether it is a client that cannot finish stopping without the DRA driver.
    pub fn needs_dra_driver(&self) -> bool {
        self.role == Role::Client && !self.claims.is_empty() && (self.leaving || !self.ended)
    }

    /// Whether `kubectl drain` would have to remove it. The others belong to the node, and never leave it.
    pub fn is_work(&self) -> bool {
        self.runs_as(Role::Workload) && !self.pinned
    }
}

/// Decides a pod's role. Any tenant can set a pod's labels. So a role that makes the agent delete the pod, or stop
/// working, also requires something that a tenant lacks, such as a privileged container. Posing as a `Client` gains
/// nothing: the change waits for the pod to go, and then fails.
fn role(object: &DynamicObject, options: &Options) -> Role {
    let (spec, labels) = (&object.data["spec"], object.labels());
    let containers = items(&spec["containers"]);
    let is_operators = object.metadata.namespace.as_ref() == Some(&options.gpu_clients_namespace);
    let is_daemon = has_owner(object, "DaemonSet");
    // A privileged pod counts in any namespace, so that a wrong namespace setting does not make two managers change the
    // same GPUs.
    let may_manage = is_operators || containers.iter().any(|each| each["securityContext"]["privileged"] == true);
    let follows_pause = pause::all_labels().any(|key| spec["nodeSelector"][key] == pause::RUNNING);
    let is_selected = options.plugin_selector.as_ref().map_or_else(
        || STANDALONE_PLUGINS.iter().any(|(key, value)| labels.get(*key).is_some_and(|has| has == value)),
        |selector| selector.matches(labels),
    );
    match labels.get("app").map_or("", String::as_str) {
        "nvidia-mig-manager" if may_manage => Role::Manager,
        _ if may_manage && containers.iter().any(has_dynamic_mig) => Role::DynamicDra,
        _ if is_daemon && follows_pause => Role::Client,
        _ if is_daemon && is_selected && mounts_plugin_sockets(spec) => Role::StandalonePlugin,
        _ if !is_operators => Role::Workload,
        OPERATOR_PLUGIN | "gpu-feature-discovery" | "nvidia-dcgm-exporter" | "nvidia-dcgm" => Role::Client,
        "nvidia-cuda-validator" | "nvidia-device-plugin-validator" => Role::Check,
        "nvidia-operator-validator" => Role::Validator,
        _ => Role::Workload,
    }
}

fn loss(object: &DynamicObject) -> Option<&'static str> {
    if !object.owner_references().iter().any(|owner| owner.controller == Some(true)) {
        return Some("no controller would replace it");
    }
    let has_data = items(&object.data["spec"]["volumes"]).iter().any(|volume| volume["emptyDir"].is_object());
    has_data.then_some("its emptyDir would be lost")
}

fn claim_name(claim: &Value, status: &Value) -> Option<String> {
    let generated = items(&status["resourceClaimStatuses"]).iter().find(|it| it["name"] == claim["name"]);
    generated.unwrap_or(claim)["resourceClaimName"].as_str().map(str::to_owned)
}

fn has_owner(object: &DynamicObject, kind: &str) -> bool {
    object.owner_references().iter().any(|owner| owner.kind == kind)
}

/// Whether this is the DRA driver's container for GPUs, with the feature gate on.
fn has_dynamic_mig(container: &Value) -> bool {
    let variables = items(&container["env"]).iter().filter(|variable| variable["name"] == "FEATURE_GATES");
    let mut gates = variables.filter_map(|variable| variable["value"].as_str()).flat_map(|gates| gates.split(','));
    container["name"] == "gpus" && gates.any(|gate| gate.replace(' ', "").eq_ignore_ascii_case("DynamicMIG=true"))
}

fn mounts_plugin_sockets(spec: &Value) -> bool {
    let mut paths = items(&spec["volumes"]).iter().filter_map(|volume| volume["hostPath"]["path"].as_str());
    paths.any(|path| Path::new(path).ends_with("device-plugins"))
}

fn gpu_limits(container: &Value) -> impl Iterator<Item = (String, usize)> {
    gpu_counts(&container["resources"]["limits"])
}

fn config_maps(spec: &Value) -> BTreeMap<PathBuf, String> {
    let source = |mount: &Value| {
        let map = &items(&spec["volumes"]).iter().find(|volume| volume["name"] == mount["name"])?["configMap"];
        let name = map["name"].as_str().filter(|_| map["items"].is_null() && mount["subPath"].is_null())?;
        Some((PathBuf::from(mount["mountPath"].as_str()?), name.to_owned()))
    };
    items(&spec["containers"]).iter().flat_map(|each| items(&each["volumeMounts"])).filter_map(source).collect()
}
