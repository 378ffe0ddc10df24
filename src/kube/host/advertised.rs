//! Compares what the node advertises with the devices that exist.

use std::collections::{BTreeMap, BTreeSet};

use crate::kube::devices::{Devices, Owner};
use crate::scheduler::kubelet::pod_resources::PluginDevices;
use crate::scheduler::kubelet::resources::{is_gpu_resource, uuid_in};

/// The GPU devices that kubelet has from its plugins.
#[derive(Debug, Default)]
pub struct Advertised {
    ids_by_resource: BTreeMap<String, BTreeSet<String>>,
}

impl Advertised {
    pub fn new(listed: Vec<PluginDevices>) -> Self {
        let mut all = Self::default();
        for each in listed.into_iter().filter(|each| is_gpu_resource(&each.resource) && !each.ids.is_empty()) {
            all.ids_by_resource.entry(each.resource).or_default().extend(each.ids);
        }
        all
    }

    pub fn is_empty(&self) -> bool {
        self.ids_by_resource.is_empty()
    }

    /// How many advertised devices do not exist. A new instance may get an old UUID, so the resource's name has to
    /// match the instance too.
    pub fn dead(&self, devices: &Devices) -> usize {
        self.uuids().filter(|(resource, uuid)| devices.get(*uuid).is_none_or(|it| !it.could_be(resource))).count()
    }

    /// How many devices of the layout are not advertised. It is 0 if the plugin advertises anything and uses no UUIDs,
    /// since its devices cannot be told apart.
    pub fn missing(&self, devices: &Devices) -> usize {
        let uuids: BTreeSet<&str> = self.uuids().map(|(_, uuid)| uuid).collect();
        if uuids.is_empty() && !self.is_empty() {
            return 0;
        }
        devices.iter().filter(|(uuid, device)| device.owner == Owner::Layout && !uuids.contains(uuid.as_str())).count()
    }

    /// The UUIDs of the advertised devices that are leased.
    pub fn leased(&self, devices: &Devices) -> impl Iterator<Item = String> {
        let uuids = self.uuids().map(|(_, uuid)| uuid.to_owned());
        uuids.filter(|uuid| devices.get(uuid).is_some_and(|device| device.owner == Owner::Lease))
    }

    /// Whether the Node's allocatable has the same count of each resource.
    pub fn matches(&self, allocatable: &BTreeMap<String, usize>) -> bool {
        let counts = self.ids_by_resource.iter().map(|(resource, ids)| (resource, ids.len()));
        counts.eq(allocatable.iter().map(|(resource, count)| (resource, *count)))
    }

    fn uuids(&self) -> impl Iterator<Item = (&str, &str)> {
        let resources = self.ids_by_resource.iter();
        resources.flat_map(|(resource, ids)| ids.iter().filter_map(|id| Some((resource.as_str(), uuid_in(id)?))))
    }
}

/// Whether allocatable alone looks like the layout, for an agent that cannot ask kubelet.
pub fn looks_like(allocatable: &BTreeMap<String, usize>, devices: &Devices) -> bool {
    let mut managed = devices.values().filter(|device| device.owner == Owner::Layout);
    let unleased = devices.values().filter(|device| device.owner != Owner::Lease).count();
    // Shared devices are advertised several times over.
    allocatable.values().sum::<usize>().is_multiple_of(unleased)
        && allocatable.keys().all(|resource| devices.values().any(|device| device.could_be(resource)))
        && managed.all(|device| allocatable.keys().any(|resource| device.could_be(resource)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::devices::{Device, MigDevice};

    fn advertised(resource: &str, ids: &[&str]) -> Advertised {
        let ids = ids.iter().map(ToString::to_string).collect();
        Advertised::new(vec![PluginDevices { resource: format!("nvidia.com/{resource}"), ids }])
    }

    #[test]
    fn each_plugins_way_of_naming_devices_is_judged() {
        let mig = Some(MigDevice { slices: 3, start: 0, compute_id: 0 });
        let devices = [("MIG-a".to_owned(), Device { gpu: 0, mig, owner: Owner::Layout })].into();
        for (resource, ids, dead_and_missing) in [
            ("mig-3g.40gb", &["MIG-a"][..], (0, 0)),
            ("gpu", &["MIG-a"], (0, 0)),
            ("mig-3g.40gb.shared", &["MIG-a::0", "MIG-a::1"], (0, 0)),
            ("gpu", &["nvidia0/gi1"], (0, 0)),
            ("mig-2g.20gb", &["MIG-a"], (1, 0)),
            ("gpu", &["GPU-a"], (1, 1)),
            ("hostdev", &["0000:3b:00.0"], (0, 1)),
        ] {
            let advertised = advertised(resource, ids);
            assert_eq!((advertised.dead(&devices), advertised.missing(&devices)), dead_and_missing, "{resource}");
        }
    }
}
