//! What is stored of a lease, of its devices, and of a request that waits for one.

use serde::{Deserialize, Serialize};

use crate::model::{
    Demand, DeviceProfile, Gpu, GpuInstance, GpuRef, LeaseName, PciAddress, Placement, ProcessId, Share, cap_node,
    gpu_node,
};

/// The user to whom a lease belongs. The name tells them from a later account with the same uid.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub uid: u32,
    pub user: String,
}

/// What ends a lease, apart from its time and a release.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Lifetime {
    /// The exit of this process.
    Process(ProcessId),
    /// The end of this boot.
    Boot,
    /// Nothing: it comes back after a reboot.
    UntilReleased,
}

/// A lease.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseRecord {
    pub id: u64,
    pub name: Option<LeaseName>,
    pub owner: Owner,
    pub lifetime: Lifetime,
    /// The id of the Slurm job that it is for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<u32>,
    pub since_usec: u64,
    pub expires_usec: Option<u64>,
    pub devices: Vec<Device>,
    /// Its number among the leases that this boot has placed.
    pub serial: u64,
    /// False until its devices are made and its owner is told. After a crash, such a lease ends.
    pub is_granted: bool,
    /// The time up to which its use has been charged. `None` while it has no devices to use.
    pub charged_usec: Option<u64>,
    /// Why it is to end as soon as nothing holds it, unless that is only its time.
    pub ending: Option<Ending>,
    /// How far the stopping of its work has got.
    pub stop: Option<Stop>,
    /// What holds it past its end, or keeps its devices away.
    pub problem: Option<String>,
}

/// Why a lease is to end.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    Exited,
    /// This user has released it.
    Released(String),
    /// Its owner's uid has gone to another account.
    Orphaned,
}

/// The stopping of a lease's work.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    /// Whether `release --force` asked for it. Otherwise it goes on only while a request waits for the room.
    pub is_forced: bool,
    /// When SIGKILL is due. `None` once it has been sent.
    pub kill_usec: Option<u64>,
    /// The processes that got SIGTERM. A child is no longer found once its parent has exited.
    pub processes: Vec<ProcessId>,
}

/// An instance or a whole GPU, and its place.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    pub address: PciAddress,
    /// The GPU's index when it was last seen.
    pub gpu: u32,
    pub profile: DeviceProfile,
    pub placement: Placement,
    pub share: Share,
    pub stage: Stage,
    /// Its UUID and device numbers when it was last made.
    pub identity: Option<Identity>,
}

/// Whether a device exists. Each stage is stored before the driver's call, so that after a crash the ledger says which
/// instance is whose.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// It does not exist. An instance at its placement belongs to someone else.
    Absent,
    /// The driver has been asked, so it may exist in part. An instance of its profile at its placement belongs to it.
    Partial,
    Made,
}

/// The UUID and the device numbers of a device.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub uuid: String,
    pub gpu_minor: Option<u32>,
    pub cap_minors: Vec<u32>,
}

/// The device of an ended lease, until it has been destroyed or given to the next lease.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spare {
    pub device: Device,
    /// The id of the ended lease. `owner` and `since_usec` are that lease's too.
    pub lease: u64,
    pub owner: Owner,
    pub since_usec: u64,
    /// Why the last try at destroying it failed.
    pub problem: Option<String>,
    /// Whether its GPU cannot be read. It is then not listed, since nobody can do anything about it.
    pub is_out_of_reach: bool,
}

/// A request for a lease.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waiter {
    /// The id that its lease will have. It is 0 until the request has a place or has to wait.
    pub id: u64,
    /// The process that asked. When it asks again after a restart of the daemon, it gets its old place.
    pub asker: Option<ProcessId>,
    pub owner: Owner,
    pub demand: Demand,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<LeaseName>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<GpuRef>,
    /// The id of the Slurm job that it is for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<u32>,
    /// The least share that would serve it.
    pub share: Share,
    pub since_usec: u64,
    pub until_usec: Option<u64>,
    /// How many requests have been served ahead of it while it was its owner's oldest.
    pub overtaken: u32,
}

impl Owner {
    /// Whether the owner's uid now has this other name. A bare uid stands for a name that could not be looked up.
    pub fn is_renamed_to(&self, name: &str) -> bool {
        let uid = self.uid.to_string();
        self.user != name && self.user != uid && name != uid
    }
}

impl Waiter {
    /// The uid whose limits and share it counts against. Slurm has decided for its jobs, so theirs count against none.
    pub fn account(&self) -> Option<u32> {
        self.job.is_none().then_some(self.owner.uid)
    }
}

impl LeaseRecord {
    /// As [`Waiter::account`].
    pub fn account(&self) -> Option<u32> {
        self.job.is_none().then_some(self.owner.uid)
    }

    pub fn process(&self) -> Option<ProcessId> {
        if let Lifetime::Process(process) = self.lifetime { Some(process) } else { None }
    }

    pub fn has_all_devices(&self) -> bool {
        self.devices.iter().all(|device| device.stage == Stage::Made)
    }

    pub fn share(&self) -> Share {
        self.devices.iter().map(|device| device.share).sum()
    }

    /// A granted lease whose devices have yet to be made.
    pub fn new(id: u64, owner: Owner, lifetime: Lifetime, since_usec: u64, devices: Vec<Device>) -> Self {
        Self {
            id,
            name: None,
            owner,
            lifetime,
            job: None,
            since_usec,
            expires_usec: None,
            devices,
            serial: 0,
            is_granted: true,
            charged_usec: None,
            ending: None,
            stop: None,
            problem: None,
        }
    }

    /// The lease as the next boot finds it, if it lasts that long.
    pub(super) fn after_reboot(&self) -> Option<Self> {
        (self.is_granted && self.lifetime == Lifetime::UntilReleased && self.ending.is_none()).then(|| {
            let absent = |device: &Device| Device { stage: Stage::Absent, identity: None, ..device.clone() };
            let devices = self.devices.iter().map(absent).collect();
            let new = Self::new(self.id, self.owner.clone(), self.lifetime, self.since_usec, devices);
            Self { name: self.name.clone(), expires_usec: self.expires_usec, ..new }
        })
    }
}

impl Device {
    /// Its instance in a read of its GPU. One with another UUID has only taken its place.
    pub fn instance_on<'g>(&self, gpu: &'g Gpu) -> Option<&'g GpuInstance> {
        let instance = gpu.instance_at(self.placement.start).filter(|_| gpu.address == self.address)?;
        let uuid = instance.compute.first().and_then(|compute| compute.uuid.as_ref());
        let is_own = match (self.stage, &self.identity, uuid) {
            (Stage::Absent, ..) => false,
            (Stage::Made, Some(identity), Some(uuid)) => identity.uuid == *uuid,
            _ => true,
        };
        (is_own && self.profile.instance() == Some(&instance.profile)).then_some(instance)
    }

    /// Its UUID and device numbers in a read of its GPU, if it is there and can be used.
    pub fn identity_on(&self, gpu: &Gpu) -> Option<Identity> {
        if self.profile == DeviceProfile::Whole {
            let is_whole = gpu.mig.as_ref().is_none_or(|mig| !mig.enabled);
            return is_whole.then(|| Identity { uuid: gpu.uuid.clone(), gpu_minor: gpu.minor, cap_minors: Vec::new() });
        }
        let instance = self.instance_on(gpu)?;
        let minors = instance.compute.iter().map(|compute| compute.cap_minor);
        Some(Identity {
            uuid: instance.compute.first()?.uuid.clone()?,
            gpu_minor: gpu.minor,
            cap_minors: [instance.cap_minor].into_iter().chain(minors).flatten().collect(),
        })
    }

    /// Its identity, while it exists.
    pub fn made(&self) -> Option<&Identity> {
        self.identity.as_ref().filter(|_| self.stage == Stage::Made)
    }

    /// The same device once the driver has been asked to make it.
    pub fn begun(&self) -> Self {
        Self { stage: Stage::Partial, ..self.clone() }
    }

    /// Its GPU and its start, which no other device has.
    pub fn place(&self) -> (PciAddress, u32) {
        (self.address, self.placement.start)
    }

    /// The device nodes that no other lease needs.
    pub fn nodes(&self) -> Vec<String> {
        let Some(Identity { gpu_minor, cap_minors, .. }) = &self.identity else { return Vec::new() };
        let whole = gpu_minor.filter(|_| self.profile == DeviceProfile::Whole).map(gpu_node);
        whole.into_iter().chain(cap_minors.iter().copied().map(cap_node)).collect()
    }
}
