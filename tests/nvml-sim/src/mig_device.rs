//! Calls that take a MIG device.

use crate::abi::{Attributes, Handle, Kind, Pointer};
use crate::machine::code::{self, Code};
use crate::machine::{Compute, Failure, Gpu, Machine, Profile};
use crate::session::{at_init, client, read_gpu};

/// Looks at the GPU instance's profile and the compute instance behind a handle.
pub fn read_device<T>(device: Handle, look: impl FnOnce(&Gpu, &Profile, &Compute) -> T) -> Result<T, Failure> {
    let (slot, gi, ci) = device.open(Kind::MigDevice)?;
    client()?.read(|machine| {
        let gpu = machine.gpu(slot)?;
        let instance = gpu.instance(gi).map_err(|_| code::NOT_FOUND)?;
        let compute = instance.compute.iter().find(|it| it.id == ci).ok_or(code::NOT_FOUND)?;
        Ok(look(gpu, gpu.profile(instance.profile_id)?, compute))
    })
}

pub fn by_uuid(machine: &Machine, uuid: &str) -> Result<Handle, Code> {
    let on = |gpu: &Gpu| {
        let mut ids = gpu.instances.iter().flat_map(|gi| gi.compute.iter().map(|ci| (gi.id, ci.id)));
        ids.find(|(gi, ci)| gpu.mig_uuid(*gi, *ci) == uuid)
            .map(|(gi, ci)| Handle::new(Kind::MigDevice, gpu.slot, gi, ci))
    };
    machine.gpus.iter().find_map(on).ok_or(code::NOT_FOUND)
}

pub fn name(gpu: &Gpu, profile: &Profile, compute: &Compute) -> String {
    let width = if compute.slices == profile.slices { String::new() } else { format!("{}c.", compute.slices) };
    format!("{} MIG {width}{}", gpu.name, profile.name)
}

export! {
    fn nvmlDeviceGetMaxMigDeviceCount(device: Handle, count: Pointer<u32>) {
        read_gpu(device.slot()?, |gpu| {
            count.put(gpu.table().iter().map(|profile| profile.slices).max().filter(|_| gpu.enabled).unwrap_or(0))
        })?
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(device: Handle, index: u32, handle: Pointer<Handle>) {
        client()?.list(device.slot()?, |machine, gpu| {
            // Last first, since a caller may not rely on the order. Slurm stops at the first empty slot.
            let live = || gpu.instances.iter().rev().flat_map(|gi| gi.compute.iter().map(move |ci| (gi.id, ci)));
            let width = |ci: &Compute| if machine.host.slot_gaps { ci.slices } else { 1 };
            let slots = live().flat_map(|(gi, ci)| (1..=width(ci)).map(move |n| (n == width(ci)).then_some((gi, ci.id))));
            let at_init = at_init();
            let stale = at_init.iter().filter(|it| it.0 == gpu.slot && live().all(|(gi, ci)| (gi, ci.id) != (it.1, it.2)));
            let mut slots = slots.chain(stale.map(|it| Some((it.1, it.2))));
            let (gi, ci) = slots.nth(index as usize).flatten().ok_or(code::NOT_FOUND)?;
            handle.put(Handle::new(Kind::MigDevice, gpu.slot, gi, ci))
        })
    }

    fn nvmlDeviceGetGpuInstanceId(device: Handle, id: Pointer<u32>) {
        id.put(device.open(Kind::MigDevice)?.1)
    }

    fn nvmlDeviceGetComputeInstanceId(device: Handle, id: Pointer<u32>) {
        id.put(device.open(Kind::MigDevice)?.2)
    }

    fn nvmlDeviceIsMigDeviceHandle(device: Handle, is_mig: Pointer<u32>) {
        is_mig.put(device.open(Kind::MigDevice).map(|_| 1).or_else(|_| device.slot().map(|_| 0))?)
    }

    fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device: Handle, parent: Pointer<Handle>) {
        parent.put(Handle::device(device.open(Kind::MigDevice)?.0))
    }

    fn nvmlDeviceGetAttributes_v2(device: Handle, attributes: Pointer<Attributes>) {
        if device.slot().is_ok() {
            return Err(code::NOT_SUPPORTED.into());
        }
        read_device(device, |_, p, compute| {
            let counts = [compute.sms, p.copy_engines, p.decoders, p.encoders, p.jpeg, p.ofa, p.slices, compute.slices];
            attributes.put(Attributes { counts, memory_mib: p.memory_mib })
        })?
    }
}
