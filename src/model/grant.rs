//! What a process or a container is given with a lease or a name, and by which it is found again.

use super::Lease;

const VISIBLE_DEVICES: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"];

/// The devices of one lease or one name, as those who are given them see it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Grant {
    /// The variable that says whose devices they are, with its value.
    pub label: (&'static str, String),
    pub uuids: Vec<String>,
    /// If set, only the work of this user and of root holds the devices.
    pub owner: Option<u32>,
    /// The device nodes that make a process a holder while it has one open. If there is an owner, only that user's
    /// processes count, because root's monitors open every node.
    pub nodes: Vec<String>,
}

/// The end of the path of a GPU's node. A driver container has its own `dev` folder.
pub fn gpu_node(minor: u32) -> String {
    format!("/dev/nvidia{minor}")
}

/// The same for a GPU instance or a compute instance.
pub fn cap_node(minor: u32) -> String {
    format!("/dev/nvidia-caps/nvidia-cap{minor}")
}

impl Grant {
    pub fn new(lease: Option<u64>, name: &str, uuids: Vec<String>) -> Self {
        let label = lease.map_or(("MIGD_INSTANCE", name.to_owned()), |id| ("MIGD_LEASE", id.to_string()));
        Self { label, uuids, owner: None, nodes: Vec::new() }
    }

    /// Finds the processes that have these nodes open, and no others.
    pub fn of_nodes(nodes: Vec<String>) -> Self {
        Self { nodes, ..Self::new(None, "", Vec::new()) }
    }

    pub fn of_lease(lease: &Lease) -> Self {
        let uuids = lease.devices.iter().filter_map(|device| device.uuid.clone()).collect();
        Self { owner: Some(lease.uid), ..Self::new(Some(lease.id), "", uuids) }
    }

    /// Finds the work of a lease that the ledger has lost, by the UUID of its instance alone.
    pub fn of_lost_lease(uuid: String) -> Self {
        Self { label: ("MIGD_LEASE", String::new()), ..Self::new(None, "", vec![uuid]) }
    }

    /// The variables that point a program at the devices. Without `SPT_NOENV`, the setproctitle library would erase
    /// them from `/proc`.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let devices = VISIBLE_DEVICES.map(|name| (name, self.uuids.join(",")));
        devices.into_iter().chain([self.label.clone(), ("SPT_NOENV", "1".to_owned())]).collect()
    }

    /// Whether an environment comes from these devices, and not from earlier ones of the same name. One device in
    /// one of the lists is enough, because launchers narrow or replace them.
    pub fn is_inherited<'v>(&self, value_of: impl Fn(&str) -> Option<&'v str>) -> bool {
        let has_label = value_of(self.label.0).is_some_and(|value| self.label.1.is_empty() || value == self.label.1);
        let mut devices = VISIBLE_DEVICES.iter().filter_map(|name| value_of(name)).flat_map(|list| list.split(','));
        has_label && devices.any(|device| self.uuids.iter().any(|uuid| uuid == device))
    }

    /// Where the CDI device mounts an empty folder. Unlike a variable, a mount is not replaced by that of a second
    /// device, and a container's processes can neither drop it nor forge it.
    pub fn mount_point(&self) -> String {
        format!("/run/migd-devices/{}/{}", self.label.1, self.uuids.first().map_or("", String::as_str))
    }

    pub fn is_held_by(&self, uid: u32) -> bool {
        uid == 0 || self.owner.is_none_or(|owner| owner == uid)
    }
}
