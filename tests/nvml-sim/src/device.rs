//! Calls on a GPU or a MIG device.

use crate::abi::{Handle, Kind, PciInfo, Pointer, ProcessInfo, field};
use crate::machine::{Call, Change, Failure, User, UserKind, code};
use crate::session::{client, read_gpu};

const NO_ID: u32 = u32::MAX;

fn attach(slot: u32, handle: &Pointer<Handle>) -> Result<(), Failure> {
    client()?.pass(Call::GetHandle, Some(slot))?;
    Ok(read_gpu(slot, |_| handle.put(Handle::device(slot)))??)
}

fn attach_by_name(name: &Pointer<u8>, handle: &Pointer<Handle>) -> Result<(), Failure> {
    let name = name.text()?;
    attach(client()?.read(|machine| Ok(machine.find(&name).ok_or(code::NOT_FOUND)?.slot))?, handle)
}

fn processes(device: Handle, kind: UserKind, count: &Pointer<u32>, list: &Pointer<ProcessInfo>) -> Result<(), Failure> {
    let slot = device.slot()?;
    client()?.read(|machine| {
        machine.gpu(slot)?;
        let users: Vec<&User> = machine.users.iter().filter(|user| user.slot == slot && user.kind == kind).collect();
        let room = count.get()?;
        count.put(users.len() as u32)?;
        let describe = |user: &&User| {
            let (gi, ci) = user.on.unwrap_or((NO_ID, NO_ID));
            ProcessInfo { pid: user.pid, memory: 1 << 30, gi, ci }
        };
        match users.len() {
            0 => Ok(()),
            needed if needed > room as usize => Err(code::INSUFFICIENT_SIZE),
            _ => list.put_all(users.iter().map(describe)).map(drop),
        }
    })
}

export! {
    fn nvmlDeviceGetHandleByIndex_v2(index: u32, handle: Pointer<Handle>) {
        let slot = client()?.read(|machine| Ok(machine.gpus.get(index as usize).ok_or(code::INVALID_ARGUMENT)?.slot))?;
        attach(slot, &handle)
    }

    fn nvmlDeviceGetHandleByPciBusId_v2(address: Pointer<u8>, handle: Pointer<Handle>) {
        attach_by_name(&address, &handle)
    }

    fn nvmlDeviceGetHandleByUUID(uuid: Pointer<u8>, handle: Pointer<Handle>) {
        attach_by_name(&uuid, &handle)
    }

    fn nvmlDeviceGetIndex(device: Handle, index: Pointer<u32>) {
        client()?.read(|machine| index.put(machine.index_of(device.slot()?)? as u32))
    }

    fn nvmlDeviceGetName(device: Handle, text: Pointer<u8>, room: u32) {
        read_gpu(device.slot()?, |gpu| text.put_text(&gpu.name, room))?
    }

    fn nvmlDeviceGetUUID(device: Handle, text: Pointer<u8>, room: u32) {
        match device.open(Kind::MigDevice) {
            Ok((slot, gi, ci)) => read_gpu(slot, |gpu| text.put_text(&gpu.mig_uuid(gi, ci), room))?,
            Err(_) => read_gpu(device.slot()?, |gpu| text.put_text(&gpu.uuid, room))?,
        }
    }

    fn nvmlDeviceGetPciInfo_v3(device: Handle, info: Pointer<PciInfo>) {
        read_gpu(device.slot()?, |gpu| {
            let mut numbers = gpu.address.split([':', '.']).map(|part| u32::from_str_radix(part, 16).unwrap_or(0));
            info.put(PciInfo {
                legacy_bus_id: field(&gpu.address.to_uppercase()),
                location: std::array::from_fn(|_| numbers.next().unwrap_or(0)),
                device_id: gpu.device_id,
                subsystem_id: gpu.subsystem_id,
                bus_id: field(&format!("{:0>16}", gpu.address.to_uppercase())),
            })
        })?
    }

    fn nvmlDeviceGetMemoryInfo(device: Handle, total_free_used: Pointer<[u64; 3]>) {
        read_gpu(device.slot()?, |gpu| total_free_used.put([gpu.memory_mib << 20, gpu.memory_mib << 20, 0]))?
    }

    fn nvmlDeviceGetMinorNumber(device: Handle, minor: Pointer<u32>) {
        read_gpu(device.slot()?, |gpu| minor.put(gpu.minor))?
    }

    fn nvmlDeviceGetArchitecture(device: Handle, architecture: Pointer<u32>) {
        read_gpu(device.slot()?, |gpu| architecture.put(gpu.architecture))?
    }

    fn nvmlDeviceGetPersistenceMode(device: Handle, mode: Pointer<u32>) {
        read_gpu(device.slot()?, |gpu| mode.put(gpu.persistence.into()))?
    }

    fn nvmlDeviceGetVirtualizationMode(device: Handle, mode: Pointer<u32>) {
        read_gpu(device.slot()?, |gpu| mode.put(gpu.passthrough.is_some().into()))?
    }

    fn nvmlDeviceGetMigMode(device: Handle, current: Pointer<u32>, pending: Pointer<u32>) {
        client()?.pass(Call::GetMode, Some(device.slot()?))?;
        let modes = read_gpu(device.slot()?, |gpu| gpu.has_mig().then_some((gpu.enabled, gpu.pending)))?;
        let (now, next) = modes.ok_or(code::NOT_SUPPORTED)?;
        current.put(now.into()).and(pending.put(next.into()))
    }

    fn nvmlDeviceSetMigMode(device: Handle, mode: u32, activation: Pointer<u32>) {
        activation.put(client()?.change(device.slot()?, Change::SetMode(mode != 0))?)
    }

    fn nvmlDeviceGetMaxMigDeviceCount(device: Handle, count: Pointer<u32>) {
        read_gpu(device.slot()?, |gpu| {
            count.put(gpu.table().iter().map(|profile| profile.slices).max().filter(|_| gpu.enabled).unwrap_or(0))
        })?
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(device: Handle, index: u32, handle: Pointer<Handle>) {
        client()?.list(device.slot()?, |_, gpu| {
            // Last first and with gaps, since a caller may rely on neither the order nor a dense list.
            let ids = gpu.instances.iter().rev().flat_map(|gi| gi.compute.iter().map(move |ci| (gi.id, ci)));
            let mut slots = ids.flat_map(|(gi, ci)| (0..ci.slices).map(move |n| (n + 1 == ci.slices).then_some((gi, ci.id))));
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

    fn nvmlDeviceGetComputeRunningProcesses_v3(device: Handle, count: Pointer<u32>, list: Pointer<ProcessInfo>) {
        processes(device, UserKind::Compute, &count, &list)
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v3(device: Handle, count: Pointer<u32>, list: Pointer<ProcessInfo>) {
        processes(device, UserKind::Graphics, &count, &list)
    }

    fn nvmlDeviceGetMPSComputeRunningProcesses_v3(device: Handle, count: Pointer<u32>, list: Pointer<ProcessInfo>) {
        processes(device, UserKind::Mps, &count, &list)
    }
}
