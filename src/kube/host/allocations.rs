//! Which pod holds which device, from kubelet's answer and the node's pods.

use std::collections::{BTreeMap, BTreeSet};

use crate::kube::cluster::pod::Pod;
use crate::kube::cluster::pods::Pods;
use crate::kube::devices::Devices;
use crate::model::join;
use crate::scheduler::kubelet::pod_resources::{KubeletError, PodResources};
use crate::scheduler::kubelet::resources::{ANY_RESOURCE, DRA_DRIVER, is_gpu_resource, uuid_in};

/// The devices that pods hold, whether or not a process runs on them. Pods are named `namespace/name`.
#[derive(Debug, Default)]
pub struct Allocations {
    /// The pods that hold each UUID. A shared device has several.
    holders: BTreeMap<String, BTreeSet<String>>,
    /// The pods whose devices are not known, each with the cause. Such a pod holds every device that it could have.
    pub unidentified: BTreeMap<String, String>,
    /// The pods that ask for a GPU and are bound to the node, and that kubelet has yet to admit.
    pub arriving: BTreeSet<String>,
}

impl Allocations {
    pub fn new(listed: &Result<Vec<PodResources>, KubeletError>, pods: &Pods, devices: &Devices) -> Self {
        let mut all = Self::default();
        let mut guesses: Vec<(String, &str, String)> = Vec::new();
        let (mut reported, mut prepared) = (BTreeSet::new(), BTreeSet::new());
        for pod in listed.iter().flatten() {
            let key = format!("{}/{}", pod.namespace, pod.name);
            if pods.by_key(&key).is_some_and(Pod::stops_for_change) {
                continue;
            }
            for given in pod.containers.iter().flat_map(|container| &container.devices) {
                reported.insert((key.clone(), given.resource.clone()));
                for id in &given.ids {
                    if let Some(uuid) = uuid_in(id) {
                        all.holders.entry(uuid.to_owned()).or_default().insert(key.clone());
                    } else if is_gpu_resource(&given.resource) {
                        guesses.push((key.clone(), &given.resource, "its plugin does not name devices by UUID".into()));
                    }
                }
            }
            let claims = pod.containers.iter().flat_map(|container| &container.claims);
            for device in claims.flat_map(|claim| &claim.devices) {
                prepared.insert(key.clone());
                if device.driver == DRA_DRIVER {
                    guesses.push((key.clone(), ANY_RESOURCE, "it has a DRA claim".into()));
                }
            }
        }

        let unlisted = listed.as_ref().map_or_else(ToString::to_string, |_| "kubelet does not list its devices".into());
        for pod in pods.live().filter(|pod| !pod.stops_for_change()) {
            match pods.claims_gpu(pod) {
                Some(true) => guesses.push((pod.key(), ANY_RESOURCE, "it has a DRA claim".into())),
                None if !pod.claims.is_empty() && !prepared.contains(&pod.key()) => {
                    guesses.push((pod.key(), ANY_RESOURCE, "its DRA claim cannot be read".into()));
                }
                _ => {}
            }
            let missing =
                pod.resources.iter().filter(|resource| !reported.contains(&(pod.key(), resource.to_string())));
            let missing = missing.map(|resource| (pod.key(), resource.as_str(), unlisted.clone()));
            let in_init = pod.init_resources.iter();
            let in_init = in_init.map(|resource| (pod.key(), resource.as_str(), "its init container has a GPU".into()));
            let unknown: Vec<_> = missing.chain(in_init).collect();
            if pod.admitted {
                guesses.extend(unknown);
            } else if !unknown.is_empty() {
                all.arriving.insert(pod.key());
            }
        }

        for (pod, resource, cause) in guesses {
            for (uuid, _) in devices.iter().filter(|(_, device)| device.could_be(resource)) {
                all.holders.entry(uuid.clone()).or_default().insert(pod.clone());
            }
            all.unidentified.insert(pod, cause);
        }
        all
    }

    /// Whether all of it comes from kubelet's answer, so that it is right even if the list of pods is out of date.
    pub fn is_certain(&self) -> bool {
        self.unidentified.is_empty() && self.arriving.is_empty()
    }

    /// Whether a pod holds a device of this GPU.
    pub fn holds_gpu(&self, gpu: u32, devices: &Devices) -> bool {
        self.holders.keys().any(|uuid| devices.get(uuid).is_some_and(|device| device.gpu == gpu))
    }

    /// The holder of each UUID, as a request names it.
    pub fn for_request(&self) -> BTreeMap<String, String> {
        self.holders.iter().map(|(uuid, pods)| (uuid.clone(), holder(pods))).collect()
    }

    /// The pods that a holder's name from `for_request` stands for.
    pub fn pods_of(&self, name: &str) -> impl Iterator<Item = &String> {
        self.holders.values().find(|pods| holder(pods) == name).into_iter().flatten()
    }
}

/// Names a device's pods. The count keeps the name short on a device with many replicas.
fn holder(pods: &BTreeSet<String>) -> String {
    const NAMED: usize = 3;
    let named = join(pods.iter().take(NAMED).map(|pod| format!("pod {pod}")), ", ");
    if pods.len() > NAMED { format!("{named} and {} more", pods.len() - NAMED) } else { named }
}
