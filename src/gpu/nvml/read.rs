//! Reads one GPU.

use std::collections::{BTreeMap, BTreeSet};

use super::caps::Minors;
use super::ffi::{Device, Library};
use super::profiles::{Catalogue, Offers, offered};
use super::wire::Which;
use crate::gpu::answer::Code;
use crate::model::{ComputeInstance, Gpu, GpuInstance, Mig, PciAddress, Process};

/// A GPU instance id and a compute instance id.
type Ids = (u32, u32);

/// Calls `announce` as soon as the GPU's address is known.
pub fn gpu(
    library: &Library,
    catalogue: &mut Catalogue,
    minors: &Minors,
    which: Which,
    announce: impl FnOnce(PciAddress),
) -> Result<Gpu, Code> {
    let (device, index) = match which {
        Which::Index(index) => (library.by_index(index)?, index),
        Which::Address(address) => library.by_address(address).and_then(|device| Ok((device, device.index()?)))?,
    };
    let pci = device.pci()?;
    let address = pci.bus_id.parse().map_err(|_| Code::UNKNOWN)?;
    announce(address);
    let minor = device.minor().ok();
    let mut users = users(device)?;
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
    Ok(Gpu {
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
    })
}

fn instances(
    device: Device,
    offers: &mut Offers,
    users: &mut BTreeMap<Ids, BTreeSet<u32>>,
    cap_minor: impl Fn(u32, Option<u32>) -> Option<u32>,
) -> Result<Vec<GpuInstance>, Code> {
    let mut uuids = uuids(device)?;
    let mut instances = Vec::new();
    // By profile and not by MIG device, which would miss a GPU instance that has no compute instance.
    for profile in &offers.profiles {
        for instance in device.instances(profile.id)? {
            let mut compute = Vec::new();
            for offer in offers.compute.of(profile.id, &instance)? {
                // A profile that is listed but cannot be created may not be searchable either.
                let ids = instance.compute_ids(offer.id);
                for id in if ids == Err(Code::NOT_SUPPORTED) { Vec::new() } else { ids? } {
                    compute.push(ComputeInstance {
                        id,
                        profile_index: offer.index,
                        slices: offer.slices,
                        sms: offer.sms,
                        uuid: uuids.remove(&(instance.id, id)),
                        cap_minor: cap_minor(instance.id, Some(id)),
                        users: processes(users.remove(&(instance.id, id)).unwrap_or_default()),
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
            });
        }
    }
    instances.sort_by_key(|instance| instance.placement);
    Ok(instances)
}

fn uuids(device: Device) -> Result<BTreeMap<Ids, String>, Code> {
    let mut uuids = BTreeMap::new();
    for slot in 0..device.mig_slots()? {
        match device.mig_device(slot) {
            Ok(mig) => drop(uuids.insert(mig.mig_ids()?, mig.uuid()?)),
            Err(Code::NOT_FOUND | Code::INVALID_ARGUMENT) => (),
            Err(code) => return Err(code),
        }
    }
    Ok(uuids)
}

fn users(device: Device) -> Result<BTreeMap<Ids, BTreeSet<u32>>, Code> {
    let mut users: BTreeMap<Ids, BTreeSet<u32>> = BTreeMap::new();
    for list in device.processes() {
        for process in offered(list)?.unwrap_or_default() {
            users.entry((process.gpuInstanceId, process.computeInstanceId)).or_default().insert(process.pid);
        }
    }
    Ok(users)
}

fn processes(pids: BTreeSet<u32>) -> Vec<Process> {
    pids.into_iter().map(Process::new).collect()
}
