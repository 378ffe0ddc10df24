//! The agent's own Node on the API server: reading it, watching it, and writing to it without a race.

use futures_util::StreamExt;
use kube::api::{DynamicObject, Patch};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::client::{Cluster, Error, as_agent, call, has_expired, items};
use super::node::{Edit, Node};

const WRITE_ATTEMPTS: usize = 8;

/// The watch on the agent's Node. It is the only watch that an idle agent holds.
pub struct NodeWatch {
    /// `None` if the Node is gone, or the watch has failed.
    latest: watch::Receiver<Option<Node>>,
    task: JoinHandle<()>,
}

impl NodeWatch {
    pub fn start(cluster: &Cluster, name: &str, startup_taint: &str) -> Self {
        let (sender, latest) = watch::channel(None);
        // The API server's cache will do, because the agent reads the Node before it acts. Only a list with no pages
        // is served from there.
        let config = watcher::Config { page_size: None, ..watcher::Config::default().any_semantic() };
        let events =
            watcher::watcher(cluster.nodes(), config.fields(&format!("metadata.name={name}"))).default_backoff();
        let startup_taint = startup_taint.to_owned();
        let task = tokio::spawn(async move {
            let mut events = std::pin::pin!(events);
            while let Some(event) = events.next().await {
                let node = match event {
                    Ok(Event::Init | Event::InitDone) => continue,
                    Ok(Event::InitApply(object) | Event::Apply(object)) => Some(Node::new(&object, &startup_taint)),
                    Ok(Event::Delete(_)) => None,
                    Err(error) if has_expired(&error) => continue,
                    Err(error) => {
                        match Error::of_watch("watch the Node", &error) {
                            Error::Unauthorized => return,
                            error => tracing::warn!("{error}"),
                        }
                        // The agent then reads the Node, and so learns whether it can still work.
                        sender.send_replace(None);
                        continue;
                    }
                };
                sender.send_if_modified(|old| std::mem::replace(old, node.clone()) != node);
            }
        });
        Self { latest, task }
    }

    /// Waits until the watch delivers a Node that differs from `known`. That Node may be older than `known`, so read
    /// the Node before acting.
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

/// The Node as last read or written.
pub struct OwnNode {
    api: Api<DynamicObject>,
    name: String,
    startup_taint: String,
    version: Option<String>,
    taints: Vec<Value>,
    cannot_taint: bool,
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
            cannot_taint: false,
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

    /// Writes the edit that `fill` makes, if it changes anything. The write succeeds only on the version of the Node
    /// that `fill` saw. So a result is never written beside a newer request, and resuming the pods never overwrites
    /// another program's label.
    pub async fn edit(&mut self, fill: &dyn Fn(&Node, &mut Edit)) -> Result<(), Error> {
        self.edit_while(&|_| true, fill).await
    }

    /// Like `edit`, for an edit that depends on more than the request. It fails with `Superseded` if `holds` is false
    /// for a newer version of the Node.
    pub async fn edit_while(
        &mut self,
        holds: &dyn Fn(&Node) -> bool,
        fill: &dyn Fn(&Node, &mut Edit),
    ) -> Result<(), Error> {
        let action = "change the Node";
        let request = self.known.request().map(str::to_owned);
        for _ in 0..WRITE_ATTEMPTS {
            let mut edit = Edit::new(self.cannot_taint);
            fill(&self.known, &mut edit);
            let Some(mut patch) = edit.patch(&self.known, &self.taints, &self.startup_taint) else { return Ok(()) };
            patch["metadata"]["resourceVersion"] = self.version.clone().into();
            match call(action, self.api.patch(&self.name, &as_agent(), &Patch::Merge(patch))).await {
                Ok(object) => {
                    self.keep(&object);
                    return Ok(());
                }
                Err(Error::Conflict { .. }) => self.refresh().await?,
                Err(error) if error.forbids_taints() && !self.cannot_taint => self.cannot_taint = true,
                Err(error) => return Err(error),
            }
            if self.known.request() != request.as_deref() || !holds(&self.known) {
                return Err(Error::Superseded);
            }
        }
        Err(Error::Conflict { action })
    }

    /// Writes the condition. Other changes that the reply shows are not stored, so that the watch still reports them as
    /// changes.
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

    /// Stores `object` as the Node's current state.
    pub fn keep(&mut self, object: &DynamicObject) {
        self.version = object.resource_version();
        self.taints = items(&object.data["spec"]["taints"]).to_vec();
        self.known = Node::new(object, &self.startup_taint);
    }
}
