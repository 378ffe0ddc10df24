//! Reads one GPU.

use std::collections::{BTreeMap, BTreeSet};

use super::caps::Minors;
use super::ffi::{Device, Library, Pci};
use super::profiles::{Catalogue, Offers, offered};
use super::wire::{Read, Which};
use crate::gpu::answer::Code;
use crate::gpu::policy;
use crate::model::{ComputeInstance, Gpu, GpuInstance, Mig, PciAddress, Process};

/// A GPU instance id and a compute instance id.
type Ids = (u32, u32);
/// The PIDs on each compute instance.
type Users = BTreeMap<Ids, BTreeSet<u32>>;

/// How often a read is tried. Another tool may destroy an instance in the middle of a read, which is then begun again.
const ATTEMPTS: usize = 3;

/// Reads one GPU, and calls `announce` as soon as the GPU's address is known.
pub fn gpu(
    library: &Library,
    catalogue: &mut Catalogue,
    minors: &Minors,
    which: Which,
    announce: impl FnOnce(PciAddress),
) -> Result<Read, Code> {
    let (device, index) = match which {
        Which::Index(index) => (library.by_index(index)?, index),
        Which::Address(address) => library.by_address(address).and_then(|device| Ok((device, device.index()?)))?,
    };
    let pci = device.pci()?;
    let address = pci.bus_id.parse().map_err(|_| Code::UNKNOWN)?;
    announce(address);
    let mut attempt = || describe(device, index, address, &pci, catalogue, minors);
    let is_final = |read: &Result<Read, Code>| !matches!(read, Err(Code::NOT_FOUND | Code::INVALID_ARGUMENT));
    (1..ATTEMPTS).map(|_| attempt()).find(is_final).unwrap_or_else(attempt)
}

fn describe(
    device: Device,
    index: u32,
    address: PciAddress,
    pci: &Pci,
    catalogue: &mut Catalogue,
    minors: &Minors,
) -> Result<Read, Code> {
    let minor = device.minor().ok();
    let (mut users, lists_users) = users(device)?;
    let mig = match offered(device.mig_mode())? {
        None => None,
        Some((enabled, pending)) => {
            let offers = catalogue.offers(address, device, enabled)?;
            let cap_minor = |gi, ci| minors.of(minor?, gi, ci);
            let instances = if enabled { instances(device, offers, &mut users, cap_minor)? } else { Vec::new() };
            let mode_needs_reset = device.is_ampere()?;
            Some(Mig { enabled, pending, mode_needs_reset, profiles: offers.profiles.clone(), instances })
        }
    };
    let gpu = Gpu {
        index,
        address,
        uuid: device.uuid()?,
        name: device.name()?,
        device_id: pci.device_id,
        subsystem_id: pci.subsystem_id,
        minor,
        memory_mib: offered(device.memory_mib())?.unwrap_or(0),
        persistence: device.is_persistent().ok(),
        virtualized: device.is_virtualized().unwrap_or(false),
        mig,
        // Whatever no instance has claimed.
        users: processes(users.into_values().flatten().collect()),
        allocated_to: Vec::new(),
        instance_name: None,
        lease: None,
        is_off_for_leases: false,
    };
    Ok(Read { gpu, lists_users })
}

fn instances(
    device: Device,
    offers: &mut Offers,
    users: &mut Users,
    cap_minor: impl Fn(u32, Option<u32>) -> Option<u32>,
) -> Result<Vec<GpuInstance>, Code> {
    let mut uuids = uuids(device)?;
    let mut instances = Vec::new();
    // By profile and not by MIG device, which would miss a GPU instance that has no compute instance.
    for profile in &offers.profiles {
        for instance in device.instances(profile.id)? {
            let mut compute = Vec::new();
            let offers = offers.compute.of(profile, &instance)?;
            let compute_profiles = policy::compute_profiles(&profile.name, offers);
            for offer in offers {
                // A profile that is listed but cannot be created may not be searchable either.
                let found = instance.compute_instances(offer.id);
                for (id, placement) in if found == Err(Code::NOT_SUPPORTED) { Vec::new() } else { found? } {
                    compute.push(ComputeInstance {
                        id,
                        profile_index: offer.profile.index,
                        slices: offer.profile.slices,
                        sms: offer.profile.sms,
                        placement: policy::compute_placement(&compute_profiles, Some(placement)),
                        uuid: uuids.remove(&(instance.id, id)),
                        cap_minor: cap_minor(instance.id, Some(id)),
                        users: processes(users.remove(&(instance.id, id)).unwrap_or_default()),
                        allocated_to: Vec::new(),
                    });
                }
            }
            compute.sort_by_key(|compute| compute.id);
            compute.dedup_by_key(|compute| compute.id);
            instances.push(GpuInstance {
                id: instance.id,
                profile: profile.name.clone(),
                profile_id: profile.id,
                placement: instance.placement,
                memory_mib: profile.memory_mib,
                cap_minor: cap_minor(instance.id, None),
                compute,
                compute_profiles,
                lease: None,
                name: None,
            });
        }
    }
    instances.sort_by_key(|instance| instance.placement);
    Ok(instances)
}

fn uuids(device: Device) -> Result<BTreeMap<Ids, String>, Code> {
    let mut uuids = BTreeMap::new();
    for slot in 0..device.mig_slots()? {
        // A slot may be empty, or still hold a device that was destroyed after NVML started.
        match device.mig_device(slot).and_then(|mig| Ok((mig.mig_ids()?, mig.uuid()?))) {
            Ok((ids, uuid)) => drop(uuids.insert(ids, uuid)),
            Err(Code::NOT_FOUND | Code::INVALID_ARGUMENT | Code::UNKNOWN) => (),
            Err(code) => return Err(code),
        }
    }
    Ok(uuids)
}

/// The processes in the driver's lists, and whether it offers every list.
fn users(device: Device) -> Result<(Users, bool), Code> {
    let mut users: Users = BTreeMap::new();
    let mut complete = true;
    for list in device.processes() {
        let list = offered(list)?;
        complete &= list.is_some();
        for process in list.into_iter().flatten() {
            users.entry((process.gpuInstanceId, process.computeInstanceId)).or_default().insert(process.pid);
        }
    }
    Ok((users, complete))
}

fn processes(pids: BTreeSet<u32>) -> Vec<Process> {
    pids.into_iter().map(Process::new).collect()
}
