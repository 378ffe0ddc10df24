//! What the driver reports.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    Allocations, Counts, Fault, FaultKind, Holder, Holding, Lease, PciAddress, PlacedInstance, Process, ProfileName,
};

/// How far a profile's memory may differ under another driver. Drivers round the same memory differently. Another
/// board's profile differs by more.
const RENAME_TOLERANCE_PERCENT: u32 = 10;

/// One read of every GPU.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Observation {
    pub driver_version: String,
    /// In PCI order.
    pub gpus: Vec<Gpu>,
    /// GPUs that the driver counts but cannot read. They keep their index.
    pub lost: Vec<LostGpu>,
    /// The leases that were active throughout the read, and whose instance it did not find.
    #[serde(skip)]
    pub lost_leases: Vec<u64>,
}

impl Observation {
    pub fn gpu(&self, address: PciAddress) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.address == address)
    }
}

/// A GPU that the driver counts and cannot read.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LostGpu {
    pub index: u32,
    /// `None` where neither NVML nor the kernel module can tell.
    pub address: Option<PciAddress>,
    /// The cause and the next step, without the GPU's name.
    pub error: String,
}

impl LostGpu {
    pub fn fault(&self) -> Fault {
        self.address.into_iter().fold(Fault::new(FaultKind::Driver, self.to_string()), Fault::on_gpu)
    }
}

impl std::fmt::Display for LostGpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "GPU {} cannot be read: {}", self.index, self.error)
    }
}

/// One GPU, as a read found it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub index: u32,
    pub address: PciAddress,
    pub uuid: String,
    pub name: String,
    pub device_id: u32,
    pub subsystem_id: u32,
    /// The N of `/dev/nvidiaN`, which is not the index.
    pub minor: Option<u32>,
    /// 0 on an integrated GPU, which shares the host's memory.
    pub memory_mib: u64,
    pub persistence: Option<bool>,
    /// Passed through to a virtual machine, where a reset is often impossible.
    pub virtualized: bool,
    /// `None` on a GPU without MIG.
    pub mig: Option<Mig>,
    /// Processes on the GPU itself, outside any instance.
    pub users: Vec<Process>,
    /// Who has been given the whole GPU. The driver knows nobody, and the engine fills it in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allocated_to: Vec<Holder>,
    /// The name that a layout has given the whole GPU. The engine fills it in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance_name: Option<String>,
    /// The lease that has the whole GPU. The engine fills it in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<Lease>,
    /// Whether its pool has had MIG turned off for a lease, and has yet to need it again. The engine fills it in.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_off_for_leases: bool,
}

impl Gpu {
    /// Its GPU instances, in order of placement.
    pub fn instances(&self) -> impl Iterator<Item = &GpuInstance> {
        self.mig.iter().flat_map(|mig| &mig.instances)
    }

    /// The processes on the GPU itself, and whoever has been given all of it.
    pub fn holders(&self) -> impl Iterator<Item = Holder> {
        holders(&self.users, &self.allocated_to)
    }

    /// The leases of the GPU and of its instances that have not ended.
    pub fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.lease.iter().chain(self.mig.iter().flat_map(Mig::leases))
    }

    /// Every holder of the GPU or of one of its devices: processes, leases and allocations.
    pub fn holdings(&self) -> Vec<Holding> {
        let mut all: Vec<Holding> = self.holders().map(|holder| self.holding(None, holder)).collect();
        all.extend(self.lease.as_ref().map(Lease::holding));
        for instance in self.instances() {
            all.extend(instance.live_lease().map(Lease::holding));
            all.extend(instance.compute.iter().flat_map(|compute| self.holdings_of(instance, compute)));
        }
        all
    }

    /// The holders of one MIG device.
    pub fn holdings_of(&self, instance: &GpuInstance, compute: &ComputeInstance) -> impl Iterator<Item = Holding> {
        let place = || format!("{} at {}", instance.profile.with_compute(compute.slices), instance.placement.start);
        holders(&compute.users, &compute.allocated_to).map(move |holder| self.holding(Some(place()), holder))
    }

    pub fn holding(&self, instance: Option<String>, holder: Holder) -> Holding {
        Holding { gpu: self.index, address: self.address, instance, holder, reason: None }
    }

    /// Replaces who has been given the GPU and each of its devices, apart from the services.
    pub fn set_allocations(&mut self, allocations: &Allocations) {
        for DeviceHolders { uuid, allocated_to, .. } in self.device_holders() {
            allocated_to.retain(|holder| holder.service().is_some());
            allocated_to.extend(uuid.and_then(|uuid| allocations.get(uuid)).into_iter().flatten().cloned());
        }
    }

    /// The lists of holders of the GPU itself and of each of its MIG devices.
    pub fn device_holders(&mut self) -> impl Iterator<Item = DeviceHolders<'_>> {
        let Self { uuid, users, allocated_to, mig, .. } = self;
        let of_instances =
            mig.iter_mut().flat_map(|mig| &mut mig.instances).flat_map(|instance| {
                let start = Some(instance.placement.start);
                instance.compute.iter_mut().map(move |ComputeInstance { uuid, users, allocated_to, .. }| {
                    DeviceHolders { start, uuid: uuid.as_ref(), users, allocated_to }
                })
            });
        std::iter::once(DeviceHolders { start: None, uuid: Some(&*uuid), users, allocated_to }).chain(of_instances)
    }

    /// The instance that starts at a slice.
    pub fn instance_at(&self, start: u32) -> Option<&GpuInstance> {
        self.instances().find(|instance| instance.placement.start == start)
    }

    /// The names on the GPU, each with the start of its instance, or with `None` if it is the whole GPU's.
    pub fn names(&self) -> impl Iterator<Item = (&String, Option<u32>)> {
        let of_instances = self.instances().filter_map(|it| Some((it.name.as_ref()?, Some(it.placement.start))));
        self.instance_name.iter().map(|name| (name, None)).chain(of_instances)
    }

    /// A copy as if nothing had been leased: with none of its leased instances, and with MIG on if a lease turned it off.
    pub fn without_leases(&self) -> Self {
        let mut mig = self.mig.as_ref().map(|mig| mig.without_leases().into_owned());
        if let Some(mig) = mig.as_mut().filter(|_| self.is_off_for_leases) {
            (mig.enabled, mig.pending) = (true, true);
        }
        Self { mig, lease: None, is_off_for_leases: false, ..self.clone() }
    }

    pub fn mode_needs_reset(&self) -> bool {
        self.mig.as_ref().is_some_and(|mig| mig.mode_needs_reset)
    }

    /// Whether a change of its mode may take a reboot: it needs a reset, which a virtual machine is often denied.
    pub fn mode_may_need_reboot(&self) -> bool {
        self.virtualized && self.mode_needs_reset()
    }
}

/// Who holds one MIG device, or a GPU itself.
pub struct DeviceHolders<'a> {
    /// The start of the device's GPU instance; `None` for the GPU itself.
    pub start: Option<u32>,
    pub uuid: Option<&'a String>,
    pub users: &'a mut Vec<Process>,
    pub allocated_to: &'a mut Vec<Holder>,
}

fn holders(users: &[Process], allocated_to: &[Holder]) -> impl Iterator<Item = Holder> {
    users.iter().cloned().map(Holder::Process).chain(allocated_to.iter().cloned())
}

/// Whether there are GPUs, and none can have MIG.
pub(crate) fn lack_mig<'a>(gpus: impl IntoIterator<Item = &'a Gpu>) -> bool {
    let mut gpus = gpus.into_iter().peekable();
    gpus.peek().is_some() && gpus.all(|gpu| gpu.mig.is_none())
}

/// A GPU's MIG mode, the profiles that it offers and its instances.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mig {
    pub enabled: bool,
    /// The mode after the next reset.
    pub pending: bool,
    /// True on Ampere, where any open handle blocks a mode change.
    pub mode_needs_reset: bool,
    /// Empty while MIG is off on drivers before R550.
    pub profiles: Vec<GpuProfile>,
    /// In order of placement.
    pub instances: Vec<GpuInstance>,
}

impl Mig {
    /// The length of the placement axis.
    pub fn memory_slices(&self) -> u32 {
        self.profiles.iter().flat_map(|profile| &profile.placements).map(Placement::end).max().unwrap_or(0)
    }

    pub fn placed(&self) -> Vec<PlacedInstance> {
        self.instances.iter().map(GpuInstance::placed).collect()
    }

    /// The instances that are no lease's, with their names.
    pub fn named(&self) -> Vec<PlacedInstance> {
        self.instances.iter().filter(|instance| instance.lease.is_none()).map(GpuInstance::named).collect()
    }

    /// The GPU as a layout sees it.
    pub fn without_leases(&self) -> Cow<'_, Self> {
        let mut mig = Cow::Borrowed(self);
        if self.instances.iter().any(|instance| instance.lease.is_some()) {
            mig.to_mut().instances.retain(|instance| instance.lease.is_none());
        }
        mig
    }

    /// The leases that have not ended.
    pub fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.instances.iter().filter_map(GpuInstance::live_lease)
    }

    /// This GPU's full name for a device, if it offers the profile. A name without memory takes the one with the least.
    pub fn resolve(&self, device: &ProfileName) -> Option<ProfileName> {
        let meant = self.profiles.iter().filter(|profile| device.may_mean(&profile.name, profile.id));
        meant.min_by_key(|profile| (profile.name.memory_gb, profile.memory_mib)).map(|it| device.inside(&it.name))
    }

    /// What this driver calls a saved profile that it does not offer by that name: the nearest of the same shape.
    pub fn renamed(&self, saved: &ProfileName) -> Option<ProfileName> {
        let size = saved.memory_gb?;
        let offered = self.profiles.iter().map(|profile| &profile.name);
        let alike = offered.filter(|name| name.slices == saved.slices && name.suffix == saved.suffix);
        let (gap, nearest) = alike.filter_map(|name| Some((name.memory_gb?.abs_diff(size), name))).min()?;
        (gap > 0 && gap * 100 <= size * RENAME_TOLERANCE_PERCENT).then(|| nearest.clone())
    }

    /// How many MIG devices of each profile exist.
    pub fn devices(&self) -> Counts {
        let mut counts = BTreeMap::new();
        for instance in &self.instances {
            for compute in &instance.compute {
                *counts.entry(instance.profile.with_compute(compute.slices)).or_default() += 1;
            }
        }
        counts
    }
}

/// A kind of GPU instance that one GPU offers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuProfile {
    pub name: ProfileName,
    /// The ID column of `nvidia-smi mig -lgip`.
    pub id: u32,
    /// The `NVML_GPU_INSTANCE_PROFILE_*` constant.
    pub index: u32,
    pub max_instances: u32,
    pub memory_mib: u64,
    pub sms: u32,
    pub decoders: u32,
    pub encoders: u32,
    pub jpeg: u32,
    pub ofa: u32,
    pub placements: Vec<Placement>,
}

/// A run of slices: of a GPU's memory, or of a GPU instance's compute.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Placement {
    pub start: u32,
    pub size: u32,
}

impl Placement {
    pub fn end(&self) -> u32 {
        self.start.saturating_add(self.size)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.start < other.end() && other.start < self.end()
    }
}

/// A part of a GPU with memory of its own, which holds compute instances.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuInstance {
    pub id: u32,
    pub profile: ProfileName,
    pub profile_id: u32,
    pub placement: Placement,
    pub memory_mib: u64,
    /// The N of its `/dev/nvidia-caps/nvidia-capN`.
    pub cap_minor: Option<u32>,
    /// Empty after a half-finished create or destroy.
    pub compute: Vec<ComputeInstance>,
    /// What it can be split into. Empty in an instance of one slice.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub compute_profiles: Vec<ComputeProfile>,
    /// The lease that it belongs to. The driver knows none, and the engine fills it in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<Lease>,
    /// The name that a layout has given it. The engine fills that in too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// A kind of compute instance that one GPU instance offers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ComputeProfile {
    /// The `NVML_COMPUTE_INSTANCE_PROFILE_*` constant.
    pub index: u32,
    pub slices: u32,
    pub max_instances: u32,
    pub sms: u32,
    /// In compute slices of the GPU instance. Empty before R525.
    pub placements: Vec<Placement>,
}

impl ComputeProfile {
    /// Orders the profiles of one width, the best first. That with more SMs is the better, unless fewer of it fit: a
    /// 26-SM `1c` in a 32-SM `2g` would leave no room for the second `1c`.
    pub fn rank(&self) -> impl Ord + use<> {
        (std::cmp::Reverse((self.max_instances, self.sms)), self.index)
    }
}

impl GpuInstance {
    pub fn users(&self) -> impl Iterator<Item = &Process> {
        let mut seen = BTreeSet::new();
        self.compute.iter().flat_map(|compute| &compute.users).filter(move |user| seen.insert(user.pid))
    }

    /// Its lease, unless that has ended and the instance is only left over.
    pub fn live_lease(&self) -> Option<&Lease> {
        self.lease.as_ref().filter(|lease| !lease.has_ended())
    }

    /// Whether it is leased, or anyone holds one of its devices.
    pub fn is_held(&self) -> bool {
        self.live_lease().is_some() || self.compute.iter().any(ComputeInstance::is_held)
    }

    pub fn placed(&self) -> PlacedInstance {
        let mut compute: Vec<u32> = self.compute.iter().map(|compute| compute.slices).collect();
        compute.sort_unstable_by(|a, b| b.cmp(a));
        let compute_profile = self.unusual_compute_profile();
        PlacedInstance { compute_profile, ..PlacedInstance::new(self.profile.clone(), self.placement.start, compute) }
    }

    /// The same with its name.
    pub fn named(&self) -> PlacedInstance {
        PlacedInstance { name: self.name.clone(), ..self.placed() }
    }

    /// Whether its compute instances have the profile that a [`PlacedInstance`] asks for.
    pub fn has_compute_profile(&self, wanted: Option<u32>) -> bool {
        match wanted {
            Some(index) => self.compute.iter().all(|compute| compute.profile_index == index),
            None => self.unusual_compute_profile().is_none(),
        }
    }

    /// The profile of its only compute instance, if migd would have chosen an older one of that width.
    fn unusual_compute_profile(&self) -> Option<u32> {
        let [only] = &self.compute[..] else { return None };
        let alike = self.compute_profiles.iter().filter(|profile| profile.slices == only.slices);
        let usual = alike.min_by_key(|profile| profile.rank())?;
        (usual.index < only.profile_index).then_some(only.profile_index)
    }
}

/// A compute instance, which users see as one MIG device.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ComputeInstance {
    pub id: u32,
    /// The `NVML_COMPUTE_INSTANCE_PROFILE_*` constant.
    pub profile_index: u32,
    pub slices: u32,
    pub sms: u32,
    /// Its place in the GPU instance, where the driver lists such places.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placement: Option<Placement>,
    pub uuid: Option<String>,
    pub cap_minor: Option<u32>,
    pub users: Vec<Process>,
    /// Who has been given it. The driver knows nobody, and the engine fills it in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allocated_to: Vec<Holder>,
}

impl ComputeInstance {
    /// Whether a process runs on it, or someone has been given it.
    pub fn is_held(&self) -> bool {
        !self.users.is_empty() || !self.allocated_to.is_empty()
    }

    /// Whether it has a holder that no job may stop, which is any but a service.
    pub fn blocks_changes(&self) -> bool {
        !self.users.is_empty() || self.allocated_to.iter().any(|holder| holder.service().is_none())
    }
}
