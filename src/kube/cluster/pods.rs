//! The pods on this node: listing, awaiting, deleting and evicting them.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::StreamExt;
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use kube::api::{DeleteParams, DynamicObject, ListParams, PostParams, Preconditions};
use kube::runtime::watcher::{self, Event};
use serde_json::{Value, json};

use super::client::{Cluster, Error, call, or_gone};
use super::pod::{Pod, Role};
use crate::kube::options::Options;

/// The node's pods as last seen, so that a waiting request need not ask the API server again.
pub struct Pods<'a> {
    cluster: Cluster,
    options: &'a Options,
    by_uid: BTreeMap<String, Pod>,
    /// Whether the pods have been listed since the agent last slept.
    is_fresh: bool,
    /// The pod UIDs that the last `look_up` was given, whether or not they were found.
    looked_up: BTreeSet<String>,
}

impl<'a> Pods<'a> {
    pub fn new(cluster: &Cluster, options: &'a Options) -> Self {
        Self { cluster: cluster.clone(), options, by_uid: BTreeMap::new(), is_fresh: false, looked_up: BTreeSet::new() }
    }

    pub async fn refresh(&mut self) -> Result<(), Error> {
        let on_node = ListParams::default().fields(&self.on_node());
        let list = call("list the node's pods", self.cluster.pods().list(&on_node)).await?;
        self.replace(&list.items);
        Ok(())
    }

    /// Lists the pods, unless that was done since `expire`.
    pub async fn ensure_fresh(&mut self) -> Result<(), Error> {
        if self.is_fresh { Ok(()) } else { self.refresh().await }
    }

    pub fn expire(&mut self) {
        self.is_fresh = false;
    }

    /// Lists the pods again if one of these UIDs is unknown, and was not asked for the time before.
    pub async fn look_up(&mut self, uids: BTreeSet<String>) -> Result<(), Error> {
        if uids.difference(&self.looked_up).any(|uid| !self.by_uid.contains_key(uid)) {
            self.refresh().await?;
        }
        self.looked_up = uids;
        Ok(())
    }

    /// The pods that have not ended.
    pub fn live(&self) -> impl Iterator<Item = &Pod> {
        self.by_uid.values().filter(|pod| !pod.ended)
    }

    pub fn by_uid(&self, uid: &str) -> Option<&Pod> {
        self.by_uid.get(uid)
    }

    /// The live pod that is called `namespace/name`.
    pub fn by_key(&self, key: &str) -> Option<&Pod> {
        self.live().find(|pod| pod.key() == key)
    }

    /// Whether kubelet runs a device plugin for the GPUs, or is starting one.
    pub fn has_plugin(&self) -> bool {
        self.live().any(|pod| pod.is_plugin && pod.admitted)
    }

    /// The names of the live pods in a role, or `None` if there are none.
    pub fn running(&self, role: Role) -> Option<String> {
        summary(self.live().filter(|pod| pod.role == role).map(Pod::key))
    }

    /// Watches until no pod in the role runs. The caller sets the deadline.
    pub async fn gone(&mut self, role: Role) -> Result<(), Error> {
        let events = watcher::watcher(self.cluster.pods(), watcher::Config::default().fields(&self.on_node()));
        let mut events = std::pin::pin!(events);
        let mut listed = Vec::new();
        while let Some(event) = events.next().await {
            match event.map_err(|error| Error::of_watch("watch the node's pods", &error))? {
                Event::Init => continue,
                Event::InitApply(object) => {
                    listed.push(object);
                    continue;
                }
                Event::InitDone => self.replace(&std::mem::take(&mut listed)),
                Event::Apply(object) => self.keep(&object),
                Event::Delete(object) => drop(self.by_uid.remove(&object.uid().unwrap_or_default())),
            }
            if self.running(role).is_none() {
                break;
            }
        }
        Ok(())
    }

    /// Deletes every pod in a role.
    pub async fn delete(&mut self, role: Role) -> Result<(), Error> {
        for pod in self.by_uid.values_mut().filter(|pod| pod.role == role && !pod.leaving) {
            let same_pod = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
            let (api, params) = (self.cluster.within::<core::Pod>(&pod.namespace), DeleteParams::default());
            or_gone(call("delete a pod", api.delete(&pod.name, &params.preconditions(same_pod))).await)?;
            pod.leaving = true;
        }
        Ok(())
    }

    /// Asks the API server to evict a pod, which it does if the pod's disruption budget allows.
    pub async fn evict(&self, pod: &Pod) -> Result<(), Error> {
        let eviction = json!({
            "apiVersion": "policy/v1", "kind": "Eviction",
            "metadata": { "name": pod.name, "namespace": pod.namespace },
            "deleteOptions": { "preconditions": { "uid": pod.uid } },
        });
        let (api, params) = (self.cluster.within::<core::Pod>(&pod.namespace), PostParams::default());
        or_gone::<Value>(call("evict a pod", api.create_subresource("eviction", &pod.name, &params, &eviction)).await)
    }

    fn on_node(&self) -> String {
        format!("spec.nodeName={}", self.options.node_name)
    }

    fn replace(&mut self, objects: &[DynamicObject]) {
        self.by_uid.clear();
        objects.iter().for_each(|object| self.keep(object));
        self.is_fresh = true;
    }

    fn keep(&mut self, object: &DynamicObject) {
        self.by_uid.insert(object.uid().unwrap_or_default(), Pod::new(object, self.options));
    }
}

/// The first few of some names, sorted, or `None` if there are none.
pub fn summary(names: impl IntoIterator<Item = String>) -> Option<String> {
    const SHOWN: usize = 8;
    let names: BTreeSet<String> = names.into_iter().collect();
    let shown = names.iter().take(SHOWN).map(String::as_str).collect::<Vec<_>>().join("; ");
    match names.len() {
        0 => None,
        1..=SHOWN => Some(shown),
        count => Some(format!("{shown}; and {} more", count - SHOWN)),
    }
}
