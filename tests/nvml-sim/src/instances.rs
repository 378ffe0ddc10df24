//! Calls on profiles, GPU instances and compute instances.

use crate::abi::{
    ComputeInstanceInfo, GPU_PROFILE_V2, GpuInstanceInfo, GpuProfileV1, GpuProfileV2, Handle, Kind, Pointer, field,
};
use crate::machine::code::{self, Code};
use crate::machine::{Change, Failure, Gpu, Machine, Profile, ProfileNames};
use crate::session::{at_init, client, show_files};

const GPU_PROFILE_INDEXES: u32 = 18;
const COMPUTE_PROFILE_INDEXES: u32 = 9;

fn by_index<'a>(machine: &Machine, gpu: &'a Gpu, index: u32) -> Result<&'a Profile, Code> {
    let absent = if index < GPU_PROFILE_INDEXES { code::NOT_SUPPORTED } else { code::INVALID_ARGUMENT };
    machine.listed(gpu).iter().find(|profile| profile.index == index).ok_or(absent)
}

fn counts(p: &Profile) -> [u32; 10] {
    [p.id, 0, p.slices, p.max_instances, p.sms, p.copy_engines, p.decoders, p.encoders, p.jpeg, p.ofa]
}

fn enabled(gpu: &Gpu) -> Result<&Gpu, Code> {
    if gpu.enabled { Ok(gpu) } else { Err(code::NOT_SUPPORTED) }
}

fn create(
    device: Handle,
    profile_id: u32,
    placement: Option<(u32, u32)>,
    handle: &Pointer<Handle>,
) -> Result<(), Failure> {
    let slot = device.slot()?;
    let gi = client()?.change(slot, Change::CreateGi { profile_id, placement })?;
    show_files(slot, gi, None, true);
    Ok(handle.put(Handle::new(Kind::GpuInstance, slot, gi, 0))?)
}

export! {
    fn nvmlDeviceGetGpuInstanceProfileInfo(device: Handle, index: u32, info: Pointer<GpuProfileV1>) {
        client()?.read(|machine| {
            let profile = by_index(machine, machine.gpu(device.slot()?)?, index)?;
            info.put(GpuProfileV1 { counts: counts(profile), memory_mib: profile.memory_mib })
        })
    }

    fn nvmlDeviceGetGpuInstanceProfileInfoV(device: Handle, index: u32, info: Pointer<GpuProfileV2>) {
        client()?.read(|machine| {
            let gpu = machine.gpu(device.slot()?)?;
            let version = info.get()?.version;
            match machine.host.profile_names {
                ProfileNames::Never => return Err(code::FUNCTION_NOT_FOUND),
                ProfileNames::WhileOn if !gpu.enabled => return Err(code::NOT_SUPPORTED),
                _ if version != GPU_PROFILE_V2 => return Err(code::INVALID_ARGUMENT),
                _ => (),
            }
            let profile = by_index(machine, gpu, index)?;
            let name = field(&format!("MIG {}", profile.name));
            info.put(GpuProfileV2 { version, counts: counts(profile), memory_mib: profile.memory_mib, name })
        })
    }

    fn nvmlDeviceGetGpuInstancePossiblePlacements_v2(device: Handle, id: u32, list: Pointer<[u32; 2]>, count: Pointer<u32>) {
        client()?.list(device.slot()?, |machine, gpu| {
            machine.listed(gpu).first().ok_or(code::NOT_SUPPORTED)?;
            let profile = gpu.profile(id)?;
            if !list.is_null() {
                list.put_all(profile.placements().map(Into::into))?;
            }
            count.put(profile.starts.len() as u32)
        })
    }

    fn nvmlDeviceCreateGpuInstance(device: Handle, id: u32, handle: Pointer<Handle>) {
        create(device, id, None, &handle)
    }

    fn nvmlDeviceCreateGpuInstanceWithPlacement(device: Handle, id: u32, at: Pointer<[u32; 2]>, handle: Pointer<Handle>) {
        create(device, id, Some(at.get()?.into()), &handle)
    }

    fn nvmlDeviceGetGpuInstances(device: Handle, id: u32, list: Pointer<Handle>, count: Pointer<u32>) {
        client()?.list(device.slot()?, |_, gpu| {
            enabled(gpu)?.profile(id)?;
            let instances = gpu.instances.iter().filter(|it| it.profile_id == id);
            count.put(list.put_all(instances.map(|it| Handle::new(Kind::GpuInstance, gpu.slot, it.id, 0)))?)
        })
    }

    fn nvmlDeviceGetGpuInstanceById(device: Handle, id: u32, handle: Pointer<Handle>) {
        client()?.list(device.slot()?, |_, gpu| {
            enabled(gpu)?.instance(id).map_err(|_| code::NOT_FOUND)?;
            handle.put(Handle::new(Kind::GpuInstance, gpu.slot, id, 0))
        })
    }

    fn nvmlGpuInstanceGetInfo(instance: Handle, info: Pointer<GpuInstanceInfo>) {
        let (slot, id, _) = instance.open(Kind::GpuInstance)?;
        client()?.list(slot, |_, gpu| {
            let it = gpu.instance(id)?;
            let device = Handle::device(slot);
            info.put(GpuInstanceInfo { device, id, profile_id: it.profile_id, placement: [it.start, it.size] })
        })
    }

    fn nvmlGpuInstanceDestroy(instance: Handle) {
        let (slot, gi, _) = instance.open(Kind::GpuInstance)?;
        client()?.change(slot, Change::DestroyGi { gi }).map(|_| show_files(slot, gi, None, false))
    }

    fn nvmlGpuInstanceGetComputeInstanceProfileInfo(instance: Handle, index: u32, engine: u32, info: Pointer<[u32; 9]>) {
        let (slot, gi, _) = instance.open(Kind::GpuInstance)?;
        client()?.list(slot, |_, gpu| {
            let absent = if index < COMPUTE_PROFILE_INDEXES && engine == 0 { code::NOT_SUPPORTED } else { code::INVALID_ARGUMENT };
            let it = gpu.compute_profiles(gi)?.into_iter().find(|it| (it.id, 0) == (index, engine)).ok_or(absent)?;
            let Profile { copy_engines, decoders, encoders, jpeg, ofa, .. } = *gpu.profile(gpu.instance(gi)?.profile_id)?;
            info.put([it.id, it.slices, it.max_instances, it.sms, copy_engines, decoders, encoders, jpeg, ofa])
        })
    }

    fn nvmlGpuInstanceGetComputeInstancePossiblePlacements(instance: Handle, id: u32, list: Pointer<[u32; 2]>, count: Pointer<u32>) {
        let (slot, gi, _) = instance.open(Kind::GpuInstance)?;
        client()?.list(slot, |machine, gpu| {
            let it = gpu.compute_profiles(gi)?.into_iter().find(|it| it.id == id).ok_or(code::NOT_SUPPORTED)?;
            if !machine.host.lists_compute_placements() {
                return Err(code::FUNCTION_NOT_FOUND);
            }
            if !list.is_null() {
                list.put_all(it.placements.iter().map(|at| (*at).into()))?;
            }
            count.put(it.placements.len() as u32)
        })
    }

    fn nvmlGpuInstanceCreateComputeInstance(instance: Handle, profile_id: u32, handle: Pointer<Handle>) {
        let (slot, gi, _) = instance.open(Kind::GpuInstance)?;
        let ci = client()?.change(slot, Change::CreateCi { gi, profile_id })?;
        show_files(slot, gi, Some(ci), true);
        handle.put(Handle::new(Kind::ComputeInstance, slot, gi, ci))
    }

    fn nvmlGpuInstanceGetComputeInstances(instance: Handle, id: u32, list: Pointer<Handle>, count: Pointer<u32>) {
        let (slot, gi, _) = instance.open(Kind::GpuInstance)?;
        client()?.list(slot, |_, gpu| {
            let compute = gpu.instance(gi)?.compute.iter().filter(|it| it.profile_id == id);
            count.put(list.put_all(compute.map(|it| Handle::new(Kind::ComputeInstance, slot, gi, it.id)))?)
        })
    }

    fn nvmlGpuInstanceGetComputeInstanceById(instance: Handle, ci: u32, handle: Pointer<Handle>) {
        let (slot, gi, _) = instance.open(Kind::GpuInstance)?;
        client()?.list(slot, |_, gpu| {
            gpu.instance(gi)?.compute.iter().find(|it| it.id == ci).ok_or(code::NOT_FOUND)?;
            handle.put(Handle::new(Kind::ComputeInstance, slot, gi, ci))
        })
    }

    fn nvmlComputeInstanceGetInfo_v2(compute: Handle, info: Pointer<ComputeInstanceInfo>) {
        let (slot, gi, id) = compute.open(Kind::ComputeInstance)?;
        client()?.list(slot, |_, gpu| {
            let siblings = &gpu.instance(gi)?.compute;
            let it = siblings.iter().find(|it| it.id == id).ok_or(code::INVALID_ARGUMENT)?;
            let start = siblings.iter().filter(|it| it.id < id).map(|it| it.slices).sum();
            info.put(ComputeInstanceInfo {
                device: Handle::device(slot),
                gpu_instance: Handle::new(Kind::GpuInstance, slot, gi, 0),
                id,
                profile_id: it.profile_id,
                placement: it.placement.map_or([start, it.slices], Into::into),
            })
        })
    }

    fn nvmlComputeInstanceDestroy(compute: Handle) {
        let (slot, gi, ci) = compute.open(Kind::ComputeInstance)?;
        client()?.change(slot, Change::DestroyCi { gi, ci }).map(|_| {
            at_init().retain(|it| *it != (slot, gi, ci));
            show_files(slot, gi, Some(ci), false);
        })
    }
}
