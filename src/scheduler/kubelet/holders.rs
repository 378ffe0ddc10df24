//! From kubelet's device IDs to the host's devices.

use std::collections::BTreeSet;

use super::pod_resources::{PluginDevices, PodResources};
use super::resources::{ANY_RESOURCE, DRA_DRIVER, could_be, is_gpu_resource, uuid_in};
use crate::model::{Allocations, Holder, Observation, PciAddress};
use crate::publish::{UsableDevice, usable_devices};

/// Collects which pod holds which device.
pub struct PodHolders<'a> {
    devices: Vec<UsableDevice<'a>>,
    pub allocated: Allocations,
    /// The pods whose IDs name no device. Each holds every device that it could have.
    pub unidentified: BTreeSet<String>,
}

impl<'a> PodHolders<'a> {
    pub fn new(observation: &'a Observation) -> Self {
        let devices = usable_devices(&observation.gpus);
        Self { devices, allocated: Allocations::new(), unidentified: BTreeSet::new() }
    }

    /// Adds a pod of the PodResources API.
    pub fn add_listed(&mut self, pod: &PodResources) {
        let name = format!("pod {}/{}", pod.namespace, pod.name);
        for container in &pod.containers {
            container.devices.iter().for_each(|given| self.add(&name, given));
            if container.claims.iter().flat_map(|claim| &claim.devices).any(|device| device.driver == DRA_DRIVER) {
                self.guess(&name, ANY_RESOURCE);
            }
        }
    }

    pub fn add(&mut self, pod: &str, given: &PluginDevices) {
        for id in &given.ids {
            if let Some(uuid) = self.device(id).and_then(|device| device.uuid().ok()) {
                self.hold(uuid.to_owned(), pod);
            } else if uuid_in(id).is_none() && is_gpu_resource(&given.resource) {
                self.guess(pod, &given.resource);
            }
        }
    }

    /// The GPUs whose instances a plugin would advertise: all, except one that has devices and has none advertised.
    pub fn offered(&self, observation: &Observation, advertised: &[PluginDevices]) -> BTreeSet<PciAddress> {
        let ids: Vec<&String> = gpu_ids(advertised).collect();
        let seen: BTreeSet<PciAddress> = ids.iter().filter_map(|id| Some(self.device(id)?.gpu.address)).collect();
        let is_hidden = |address: &PciAddress| {
            !seen.is_empty() && !seen.contains(address) && self.devices.iter().any(|it| it.gpu.address == *address)
        };
        observation.gpus.iter().map(|gpu| gpu.address).filter(|it| !ids.is_empty() && !is_hidden(it)).collect()
    }

    /// How many of the advertised devices do not exist.
    pub fn gone(&self, advertised: &[PluginDevices]) -> usize {
        let gone = gpu_ids(advertised).filter(|id| self.device(id).is_none());
        gone.filter_map(|id| uuid_in(id)).collect::<BTreeSet<_>>().len()
    }

    /// The device of an ID. Plugins that share a device put the replica's number after its UUID, in several ways.
    fn device(&self, id: &str) -> Option<&UsableDevice<'a>> {
        self.devices.iter().find(|device| device.uuid().is_ok_and(|uuid| id.starts_with(uuid)))
    }

    fn guess(&mut self, pod: &str, resource: &str) {
        let slices = |device: &UsableDevice<'_>| device.part.map(|(instance, _)| instance.profile.slices);
        let possible = self.devices.iter().filter(|device| could_be(resource, slices(device)));
        let uuids: Vec<String> = possible.filter_map(|device| device.uuid().ok().map(str::to_owned)).collect();
        uuids.into_iter().for_each(|uuid| self.hold(uuid, pod));
        self.unidentified.insert(pod.to_owned());
    }

    fn hold(&mut self, uuid: String, pod: &str) {
        let (holders, pod) = (self.allocated.entry(uuid).or_default(), Holder::Pod(pod.to_owned()));
        if !holders.contains(&pod) {
            holders.push(pod);
        }
    }
}

/// The IDs of the devices that may be GPUs. A site can rename a resource, and then only the ID tells.
pub fn gpu_ids(devices: &[PluginDevices]) -> impl Iterator<Item = &String> {
    devices.iter().flat_map(|it| it.ids.iter().filter(|id| is_gpu_resource(&it.resource) || uuid_in(id).is_some()))
}
