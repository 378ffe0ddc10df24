//! The pods on this node: listing, awaiting, deleting and evicting them.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::StreamExt;
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use kube::api::{DeleteParams, DynamicObject, ListParams, PostParams, Preconditions};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use serde_json::{Value, json};

use super::client::{Cluster, Error, call, has_expired, items, or_gone};
use super::pod::{Pod, Role};
use crate::kube::options::Options;
use crate::scheduler::kubelet::resources::DRA_DRIVER;

/// The versions of the API for ResourceClaims: that of Kubernetes 1.34, and that of 1.32 and 1.33.
const CLAIM_VERSIONS: [&str; 2] = ["v1", "v1beta1"];

/// The node's pods as last seen, so that a waiting request need not ask the API server again.
pub struct Pods<'a> {
    cluster: Cluster,
    options: &'a Options,
    by_uid: BTreeMap<String, Pod>,
    /// Whether the pods have been listed since the agent last slept.
    is_fresh: bool,
    /// The pod UIDs that the last `look_up` was given, whether or not they were found.
    looked_up: BTreeSet<String>,
    /// Whether a pod's DRA claims have a GPU, by its UID. A claim's devices stay the same while a pod uses it.
    claims_gpu: BTreeMap<String, bool>,
}

impl<'a> Pods<'a> {
    pub fn new(cluster: &Cluster, options: &'a Options) -> Self {
        Self {
            cluster: cluster.clone(),
            options,
            by_uid: BTreeMap::new(),
            is_fresh: false,
            looked_up: BTreeSet::new(),
            claims_gpu: BTreeMap::new(),
        }
    }

    pub async fn refresh(&mut self) -> Result<(), Error> {
        self.list(ListParams::default()).await
    }

    /// Lists the pods from the API server's cache, which may lag. It is for a node that is open, because the pods are
    /// listed again once it is closed.
    pub async fn refresh_from_cache(&mut self) -> Result<(), Error> {
        self.list(ListParams::default().match_any()).await
    }

    async fn list(&mut self, params: ListParams) -> Result<(), Error> {
        let on_node = params.fields(&self.on_node());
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

    /// Reads which driver each new pod's DRA claims belong to. kubelet tells that only of a claim that is prepared and
    /// that a container names.
    pub async fn read_claims(&mut self) -> Result<(), Error> {
        self.claims_gpu.retain(|uid, _| self.by_uid.contains_key(uid));
        let claimants = self.live().filter(|pod| !pod.claims.is_empty() && !pod.stops_for_change());
        let unread: Vec<Pod> = claimants.filter(|pod| self.claims_gpu(pod).is_none()).cloned().collect();
        for pod in unread {
            let mut answers = Vec::new();
            for name in pod.claims.iter().flatten() {
                answers.extend(self.claim_has_gpu(&pod.namespace, name).await?);
            }
            if answers.len() == pod.claims.len() {
                self.claims_gpu.insert(pod.uid, answers.contains(&true));
            }
        }
        Ok(())
    }

    /// `None` if the claim cannot be read, or has no devices yet.
    async fn claim_has_gpu(&self, namespace: &str, name: &str) -> Result<Option<bool>, Error> {
        for version in CLAIM_VERSIONS {
            match call("read a ResourceClaim", self.cluster.claims(namespace, version).get(name)).await {
                Ok(claim) => {
                    let allocation = &claim.data["status"]["allocation"];
                    let has_gpu = items(&allocation["devices"]["results"]).iter().any(|it| it["driver"] == DRA_DRIVER);
                    return Ok(allocation.is_object().then_some(has_gpu));
                }
                Err(error) if error.needs_administrator() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    /// Whether a pod's DRA claims have a GPU, if `read_claims` could tell.
    pub fn claims_gpu(&self, pod: &Pod) -> Option<bool> {
        self.claims_gpu.get(&pod.uid).copied()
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
        self.named(|pod| pod.runs_as(role))
    }

    /// The names of the pods that `is_meant` picks, or `None` if there are none.
    pub fn named(&self, is_meant: impl Fn(&Pod) -> bool) -> Option<String> {
        summary(self.by_uid.values().filter(|pod| is_meant(pod)).map(Pod::key))
    }

    /// Watches until `is_meant` picks no pod. The caller sets the deadline.
    pub async fn gone(&mut self, is_meant: impl Fn(&Pod) -> bool) -> Result<(), Error> {
        let events = watcher::watcher(self.cluster.pods(), watcher::Config::default().fields(&self.on_node()));
        let mut events = std::pin::pin!(events.default_backoff());
        let mut listed = Vec::new();
        while let Some(event) = events.next().await {
            if event.as_ref().is_err_and(has_expired) {
                continue;
            }
            match event.map_err(|error| Error::of_watch("watch the node's pods", &error))? {
                Event::Init => {
                    listed.clear();
                    continue;
                }
                Event::InitApply(object) => {
                    listed.push(object);
                    continue;
                }
                Event::InitDone => self.replace(&std::mem::take(&mut listed)),
                Event::Apply(object) => self.keep(&object),
                Event::Delete(object) => drop(self.by_uid.remove(&object.uid().unwrap_or_default())),
            }
            if self.named(&is_meant).is_none() {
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

    /// Asks the API server to evict a pod, which it does if the pod's disruption budget allows. A dry run only
    /// asks whether it would.
    pub async fn evict(&self, pod: &Pod, dry_run: bool) -> Result<(), Error> {
        let eviction = json!({
            "apiVersion": "policy/v1", "kind": "Eviction",
            "metadata": { "name": pod.name, "namespace": pod.namespace },
            "deleteOptions": { "preconditions": { "uid": pod.uid } },
        });
        let (api, params) = (self.cluster.evictable(&pod.namespace), PostParams { dry_run, field_manager: None });
        call::<Value>("evict a pod", api.create_subresource("eviction", &pod.name, &params, &eviction)).await.map(drop)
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
