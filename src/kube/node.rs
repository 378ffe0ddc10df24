//! The agent's own Node: reading it, watching it, and writing to it without a race.

use std::collections::BTreeMap;

use futures_util::StreamExt;
use kube::api::{DynamicObject, Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::cluster::{COMPONENT, Cluster, Error, call, root_cause};

pub const REQUEST_LABEL: &str = "nvidia.com/mig.config";
pub const STATE_LABEL: &str = "nvidia.com/mig.config.state";
pub const CONDITION: &str = "MigLayoutReady";
pub const PAUSE_ANNOTATION: &str = "nvidia.com/migd.pause";

const WRITE_ATTEMPTS: usize = 8;

/// The parts of a Node that the agent acts on or keeps. A change to any other, such as a heartbeat, wakes nothing.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Node {
    pub uid: String,
    pub labels: BTreeMap<String, String>,
    pub pause: Option<String>,
    pub condition: Value,
    pub has_startup_taint: bool,
    /// The GPU Operator wrote the request label itself, as its default.
    pub operator_asked: bool,
}

impl Node {
    fn new(object: &DynamicObject, startup_taint: &str) -> Self {
        let mut labels = object.labels().clone();
        labels.retain(|key, _| {
            ["nvidia.com/mig.config", "nvidia.com/migd.", "nvidia.com/gpu.deploy."].iter().any(|of| key.starts_with(of))
        });
        let condition = items(object, "/status/conditions").iter().find(|condition| condition["type"] == CONDITION);
        let operator_asked = (object.managed_fields().iter())
            .filter(|entry| entry.manager.as_deref() == Some("gpu-operator"))
            .filter_map(|entry| entry.fields_v1.as_ref())
            .any(|fields| fields.0["f:metadata"]["f:labels"].get(format!("f:{REQUEST_LABEL}")).is_some());
        Self {
            uid: object.uid().unwrap_or_default(),
            labels,
            pause: object.annotations().get(PAUSE_ANNOTATION).cloned(),
            condition: condition.cloned().unwrap_or_default(),
            has_startup_taint: items(object, "/spec/taints").iter().any(|taint| taint["key"] == startup_taint),
            operator_asked,
        }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn request(&self) -> Option<&str> {
        self.label(REQUEST_LABEL).filter(|name| !name.is_empty())
    }
}

fn items<'a>(object: &'a DynamicObject, pointer: &str) -> &'a [Value] {
    object.data.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// What a write should leave on the Node. `None` removes a label or the annotation.
#[derive(Debug, Clone, Default)]
pub struct Edit {
    pub labels: BTreeMap<String, Option<String>>,
    pub pause: Option<Option<String>>,
    pub remove_startup_taint: bool,
}

impl Edit {
    pub fn label(&mut self, key: &str, value: Option<&str>) {
        self.labels.insert(key.to_owned(), value.map(str::to_owned));
    }
}

/// The one watch that an idle agent holds.
pub struct NodeWatch {
    latest: watch::Receiver<Option<Node>>,
    task: JoinHandle<()>,
}

impl NodeWatch {
    pub fn start(cluster: &Cluster, name: &str, startup_taint: &str) -> Self {
        let (sender, latest) = watch::channel(None);
        let events = watcher::watch_object(cluster.nodes(), name).default_backoff();
        let startup_taint = startup_taint.to_owned();
        let task = tokio::spawn(async move {
            let mut events = std::pin::pin!(events);
            while let Some(event) = events.next().await {
                match event {
                    Ok(object) => {
                        let node = object.map(|object| Node::new(&object, &startup_taint));
                        sender.send_if_modified(|old| std::mem::replace(old, node.clone()) != node);
                    }
                    Err(error) if matches!(watch_error("watch the Node", &error), Error::Unauthorized) => return,
                    Err(error) => tracing::warn!("{}", watch_error("watch the Node", &error)),
                }
            }
        });
        Self { latest, task }
    }

    /// Waits for news of a Node unlike `known`. The news may be older than `known`, so read the Node before acting.
    pub async fn differs_from(&mut self, known: &Node) -> Result<(), Error> {
        loop {
            self.latest.changed().await.map_err(|_| Error::Unauthorized)?;
            if self.latest.borrow_and_update().as_ref() != Some(known) {
                return Ok(());
            }
        }
    }
}

impl Drop for NodeWatch {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub fn watch_error(action: &'static str, error: &watcher::Error) -> Error {
    match error {
        watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error) => Error::new(action, error),
        _ => Error::Unavailable { action, cause: root_cause(error) },
    }
}

/// The Node as last read or written.
pub struct OwnNode {
    api: Api<DynamicObject>,
    name: String,
    startup_taint: String,
    version: Option<String>,
    taints: Vec<Value>,
    known: Node,
}

impl OwnNode {
    pub fn new(cluster: &Cluster, name: &str, startup_taint: &str) -> Self {
        Self {
            api: cluster.nodes(),
            name: name.to_owned(),
            startup_taint: startup_taint.to_owned(),
            version: None,
            taints: Vec::new(),
            known: Node::default(),
        }
    }

    pub fn known(&self) -> &Node {
        &self.known
    }

    pub async fn refresh(&mut self) -> Result<(), Error> {
        let object = call("read the Node", self.api.get(&self.name)).await?;
        self.keep(&object);
        Ok(())
    }

    /// Writes only if something differs, and only to the Node that `edit` saw. So a result can never land beside a
    /// newer request, nor a restore undo another program's label.
    pub async fn edit(&mut self, edit: &dyn Fn(&Node) -> Edit) -> Result<(), Error> {
        let request = self.known.request().map(str::to_owned);
        for _ in 0..WRITE_ATTEMPTS {
            let Some(patch) = self.patch_for(edit(&self.known)) else { return Ok(()) };
            match call("change the Node", self.api.patch(&self.name, &as_agent(), &Patch::Merge(patch))).await {
                Ok(object) => {
                    self.keep(&object);
                    return Ok(());
                }
                Err(Error::Conflict) => self.refresh().await?,
                Err(error) => return Err(error),
            }
            if self.known.request() != request.as_deref() {
                return Err(Error::Superseded);
            }
        }
        Err(Error::Conflict)
    }

    /// The reply is kept for the condition alone: any other news in it must still look like news to the watch.
    pub async fn set_condition(&mut self, condition: Value) -> Result<(), Error> {
        let patch = Patch::Strategic(json!({ "status": { "conditions": [condition] } }));
        let object = call("set the Node's condition", self.api.patch_status(&self.name, &as_agent(), &patch)).await?;
        let written = Node::new(&object, &self.startup_taint);
        self.known.condition = written.condition.clone();
        if written == self.known {
            self.keep(&object);
        }
        Ok(())
    }

    fn keep(&mut self, object: &DynamicObject) {
        self.version = object.resource_version();
        self.taints = items(object, "/spec/taints").to_vec();
        self.known = Node::new(object, &self.startup_taint);
    }

    fn patch_for(&self, mut edit: Edit) -> Option<Value> {
        edit.labels.retain(|key, value| self.known.label(key) != value.as_deref());
        let pause = edit.pause.filter(|pause| *pause != self.known.pause);
        let untaint = edit.remove_startup_taint && self.known.has_startup_taint;
        if edit.labels.is_empty() && pause.is_none() && !untaint {
            return None;
        }
        let mut patch = json!({ "metadata": { "resourceVersion": self.version, "labels": edit.labels } });
        if let Some(pause) = pause {
            patch["metadata"]["annotations"] = json!({ PAUSE_ANNOTATION: pause });
        }
        if untaint {
            let others: Vec<&Value> = self.taints.iter().filter(|taint| taint["key"] != *self.startup_taint).collect();
            patch["spec"] = json!({ "taints": others });
        }
        Some(patch)
    }
}

fn as_agent() -> PatchParams {
    PatchParams { field_manager: Some(COMPONENT.to_owned()), ..PatchParams::default() }
}
