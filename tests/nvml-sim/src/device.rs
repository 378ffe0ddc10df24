//! Calls on a GPU or a MIG device.

use crate::abi::{FabricInfo, Handle, Kind, MEMORY_V2, MemoryV2, PciInfo, Pointer, field};
use crate::machine::{Call, Change, Failure, code};
use crate::mig_device::{self, read_device};
use crate::session::{client, read_gpu};

const BRAND_NVIDIA: u32 = 14;
/// What the driver keeps of a whole GPU's memory from R510 on, as on an idle A100.
const RESERVED_MIB: u64 = 870;

fn memory(device: Handle) -> Result<MemoryV2, Failure> {
    let total = match device.slot() {
        Ok(slot) => read_gpu(slot, |gpu| gpu.memory_mib)?,
        Err(_) => read_device(device, |_, profile, _| profile.memory_mib)?,
    };
    if total == 0 {
        return Err(code::NOT_SUPPORTED.into());
    }
    let instance = device.open(Kind::MigDevice).ok().map(|(_, gi, _)| gi);
    let (used, branch) = client()?.read_users(device.parent_slot()?, |machine| {
        Ok((machine.load(machine.gpu(device.parent_slot()?)?, instance).memory_mib, machine.host.branch()))
    })?;
    let reserved = if instance.is_none() && branch >= 510 { RESERVED_MIB } else { 0 };
    let [total, reserved, free, used] =
        [total, reserved, total.saturating_sub(reserved + used), used].map(|mib| mib << 20);
    Ok(MemoryV2 { version: MEMORY_V2, total, reserved, free, used })
}

fn attach(slot: u32, handle: &Pointer<Handle>) -> Result<(), Failure> {
    client()?.pass(Call::GetHandle, Some(slot))?;
    Ok(read_gpu(slot, |_| handle.put(Handle::device(slot)))??)
}

fn attach_by_name(name: &Pointer<u8>, handle: &Pointer<Handle>) -> Result<(), Failure> {
    let name = name.text()?;
    attach(client()?.read(|machine| Ok(machine.find(&name).ok_or(code::NOT_FOUND)?.slot))?, handle)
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
        match uuid.text()? {
            name if name.starts_with("MIG-") => client()?.read(|machine| handle.put(mig_device::by_uuid(machine, &name)?)),
            _ => attach_by_name(&uuid, &handle),
        }
    }

    fn nvmlDeviceGetIndex(device: Handle, index: Pointer<u32>) {
        client()?.read(|machine| index.put(machine.index_of(device.slot()?)? as u32))
    }

    fn nvmlDeviceGetName(device: Handle, text: Pointer<u8>, room: u32) {
        let name = match device.slot() {
            Ok(slot) => read_gpu(slot, |gpu| gpu.name.clone())?,
            Err(_) => read_device(device, mig_device::name)?,
        };
        text.put_text(&name, room)
    }

    fn nvmlDeviceGetUUID(device: Handle, text: Pointer<u8>, room: u32) {
        match device.open(Kind::MigDevice) {
            Ok((_, gi, ci)) => read_device(device, |gpu, _, _| text.put_text(&gpu.mig_uuid(gi, ci), room))?,
            Err(_) => read_gpu(device.slot()?, |gpu| text.put_text(&gpu.uuid, room))?,
        }
    }

    fn nvmlDeviceGetPciInfo_v3(device: Handle, info: Pointer<PciInfo>) {
        read_gpu(device.parent_slot()?, |gpu| {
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
        let MemoryV2 { total, reserved, free, used, .. } = memory(device)?;
        total_free_used.put([total, free, reserved + used])
    }

    fn nvmlDeviceGetMemoryInfo_v2(device: Handle, info: Pointer<MemoryV2>) {
        if client()?.read(|machine| Ok(machine.host.branch()))? < 510 {
            return Err(code::FUNCTION_NOT_FOUND.into());
        }
        if info.get()?.version != MEMORY_V2 {
            return Err(code::INVALID_ARGUMENT.into());
        }
        info.put(memory(device)?)
    }

    fn nvmlDeviceGetCudaComputeCapability(device: Handle, major: Pointer<u32>, minor: Pointer<u32>) {
        let (first, second) = read_gpu(device.parent_slot()?, |gpu| match gpu.architecture {
            ..=6 => (7, 5),
            7 | 8 => (8, 0),
            9 => (9, 0),
            _ if gpu.name.contains("Thor") => (11, 0),
            _ if gpu.name.contains("RTX") => (12, 0),
            _ if gpu.name.contains("B300") => (10, 3),
            _ => (10, 0),
        })?;
        major.put(first).and(minor.put(second))
    }

    fn nvmlDeviceGetBrand(device: Handle, brand: Pointer<u32>) {
        read_gpu(device.parent_slot()?, |_| brand.put(BRAND_NVIDIA))?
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

    fn nvmlDeviceGetGpuFabricInfo(device: Handle, info: Pointer<FabricInfo>) {
        let is_registered = client()?.read(|machine| Ok(machine.is_registered(machine.gpu(device.slot()?)?)))?;
        let state = if is_registered.ok_or(code::NOT_SUPPORTED)? { 3 } else { 2 };
        info.put(FabricInfo { cluster_uuid: [0; 16], status: code::SUCCESS, clique: 0, state })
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
}
