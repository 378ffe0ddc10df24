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
}

impl Grant {
    pub fn new(lease: Option<u64>, name: &str, uuids: Vec<String>) -> Self {
        let label = lease.map_or(("MIGD_INSTANCE", name.to_owned()), |id| ("MIGD_LEASE", id.to_string()));
        Self { label, uuids, owner: None }
    }

    pub fn of_lease(lease: &Lease) -> Self {
        Self { owner: Some(lease.uid), ..Self::new(Some(lease.id), "", lease.uuid.iter().cloned().collect()) }
    }

    /// The variables that point a program at the devices. Without `SPT_NOENV`, the setproctitle library would erase
    /// them from `/proc`.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let devices = VISIBLE_DEVICES.map(|name| (name, self.uuids.join(",")));
        devices.into_iter().chain([self.label.clone(), ("SPT_NOENV", "1".to_owned())]).collect()
    }

    /// Whether an environment comes from these devices, and not from earlier ones of the same name. One list of
    /// devices is enough, because launchers replace the other.
    pub fn is_inherited(&self, has: impl Fn(&str, &str) -> bool) -> bool {
        has(self.label.0, &self.label.1) && VISIBLE_DEVICES.iter().any(|name| has(name, &self.uuids.join(",")))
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
