//! The pods on this node: which are the GPU Operator's, and which are in the way.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::SystemTime;

use futures_util::StreamExt;
use kube::ResourceExt;
use kube::api::{DeleteParams, DynamicObject, ListParams};
use kube::runtime::watcher::{self, Event};

use super::cluster::{Cluster, Error, call};
use super::node::watch_error;
use super::pause::CLIENT_LABEL;
use crate::model::Blocker;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Leaves when its `gpu.deploy` label is paused.
    Client,
    /// A GPU test that the operator's validator started. Deleted before a change.
    Check,
    /// Deleted after a change, which makes it validate the node again.
    Validator,
    /// The operator's own MIG manager.
    Manager,
    Workload,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Pod {
    namespace: String,
    name: String,
    role: Role,
    ended: bool,
    /// Of its oldest running container, by the node's clock.
    started: Option<SystemTime>,
}

impl Pod {
    fn new(object: &DynamicObject, operator_namespace: &str) -> Self {
        let namespace = object.namespace().unwrap_or_default();
        let app = object.labels().get("app").map_or("", String::as_str);
        let opted_in = object.data["spec"]["nodeSelector"].get(CLIENT_LABEL).is_some()
            && object.owner_references().iter().any(|owner| owner.kind == "DaemonSet");
        let role = match app {
            // In any namespace: a wrong setting must not start a fight.
            "nvidia-mig-manager" => Role::Manager,
            _ if opted_in => Role::Client,
            _ if namespace != operator_namespace => Role::Workload,
            "nvidia-device-plugin-daemonset" | "gpu-feature-discovery" | "nvidia-dcgm-exporter" | "nvidia-dcgm" => {
                Role::Client
            }
            "nvidia-cuda-validator" | "nvidia-device-plugin-validator" => Role::Check,
            "nvidia-operator-validator" => Role::Validator,
            _ => Role::Workload,
        };
        let ended = matches!(object.data["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
        let containers = object.data["status"]["containerStatuses"].as_array().into_iter().flatten();
        let starts = containers.filter_map(|container| container["state"]["running"]["startedAt"].as_str());
        let started = starts.filter_map(|time| humantime::parse_rfc3339(time).ok()).min();
        Self { namespace, name: object.name_any(), role, ended, started }
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// The node's pods as last seen, so that a waiting request need not ask the API server again.
pub struct Pods {
    cluster: Cluster,
    on_node: String,
    operator_namespace: String,
    by_uid: BTreeMap<String, Pod>,
    /// The blockers' pod UIDs at the last look, found or not.
    looked_up: BTreeSet<String>,
}

impl Pods {
    pub fn new(cluster: &Cluster, node: &str, operator_namespace: &str) -> Self {
        Self {
            cluster: cluster.clone(),
            on_node: format!("spec.nodeName={node}"),
            operator_namespace: operator_namespace.to_owned(),
            by_uid: BTreeMap::new(),
            looked_up: BTreeSet::new(),
        }
    }

    pub async fn refresh(&mut self) -> Result<(), Error> {
        let on_node = ListParams::default().fields(&self.on_node);
        let list = call("list the node's pods", self.cluster.pods().list(&on_node)).await?;
        self.by_uid.clear();
        list.iter().for_each(|object| self.keep(object));
        Ok(())
    }

    /// The names of the pods in a role that have not ended, or `None` if there are none.
    pub fn running(&self, role: Role) -> Option<String> {
        let running = self.by_uid.values().filter(|pod| pod.role == role && !pod.ended);
        summary(running.map(Pod::to_string).collect())
    }

    pub fn has_client_older_than(&self, time: SystemTime) -> bool {
        self.by_uid.values().any(|pod| pod.role == Role::Client && pod.started.is_some_and(|started| started < time))
    }

    /// Names the blockers that a pause would not remove. A pod stands for all its processes, so that their coming
    /// and going does not rewrite the Node.
    pub async fn workloads(&mut self, blockers: &[Blocker]) -> Result<Option<String>, Error> {
        let uids: BTreeSet<String> = blockers.iter().filter_map(|blocker| blocker.process.pod.clone()).collect();
        if uids.difference(&self.looked_up).any(|uid| !self.by_uid.contains_key(uid)) {
            self.refresh().await?;
        }
        self.looked_up = uids;
        let name = |blocker: &Blocker| match blocker.process.pod.as_ref().and_then(|uid| self.by_uid.get(uid)) {
            Some(pod) if matches!(pod.role, Role::Client | Role::Check) => None,
            Some(pod) => Some(format!("pod {pod} on GPU {}", blocker.gpu)),
            None => Some(blocker.to_string()),
        };
        Ok(summary(blockers.iter().filter_map(name).collect()))
    }

    /// Watches until no pod in the role runs. The caller sets the deadline.
    pub async fn gone(&mut self, role: Role) -> Result<(), Error> {
        let events = watcher::watcher(self.cluster.pods(), watcher::Config::default().fields(&self.on_node));
        let mut events = std::pin::pin!(events);
        let mut listed = Vec::new();
        while let Some(event) = events.next().await {
            match event.map_err(|error| watch_error("watch the node's pods", &error))? {
                Event::Init => continue,
                Event::InitApply(object) => {
                    listed.push(object);
                    continue;
                }
                Event::InitDone => {
                    self.by_uid.clear();
                    listed.drain(..).for_each(|object| self.keep(&object));
                }
                Event::Apply(object) => self.keep(&object),
                Event::Delete(object) => drop(self.by_uid.remove(&object.uid().unwrap_or_default())),
            }
            if self.running(role).is_none() {
                break;
            }
        }
        Ok(())
    }

    pub async fn delete(&self, role: Role) -> Result<(), Error> {
        for pod in self.by_uid.values().filter(|pod| pod.role == role) {
            let api = self.cluster.pods_in(&pod.namespace);
            match call("delete a validator pod", api.delete(&pod.name, &DeleteParams::default())).await {
                Ok(_) | Err(Error::NotFound { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn keep(&mut self, object: &DynamicObject) {
        self.by_uid.insert(object.uid().unwrap_or_default(), Pod::new(object, &self.operator_namespace));
    }
}

fn summary(names: BTreeSet<String>) -> Option<String> {
    const SHOWN: usize = 8;
    let shown = names.iter().take(SHOWN).map(String::as_str).collect::<Vec<_>>().join("; ");
    match names.len() {
        0 => None,
        1..=SHOWN => Some(shown),
        count => Some(format!("{shown}; and {} more", count - SHOWN)),
    }
}
