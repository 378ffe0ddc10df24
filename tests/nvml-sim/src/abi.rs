//! NVML's handles and structs, declared apart from the bindings that migd uses so that each checks the other.

use crate::machine::code::{self, Code};

/// Exports functions whose bodies may use `?` on codes and failures.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> $crate::machine::code::Code {
            let run = || -> Result<(), $crate::machine::Failure> {
                $body?;
                Ok(())
            };
            run().map_or_else($crate::caller::act_out, |()| $crate::machine::code::SUCCESS)
        }
    )+};
}

/// A pointer from the caller. Only C makes one, so it is null or valid.
#[repr(transparent)]
pub struct Pointer<T>(*mut T);

impl<T> Pointer<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// For a call whose real namesake writes another type than the header declares.
    pub fn cast<U>(self) -> Pointer<U> {
        Pointer(self.0.cast())
    }

    pub fn put(&self, value: T) -> Result<(), Code> {
        self.put_all([value]).map(drop)
    }

    /// Fills an array, and gives the count.
    pub fn put_all(&self, values: impl IntoIterator<Item = T>) -> Result<u32, Code> {
        if self.is_null() {
            return Err(code::INVALID_ARGUMENT);
        }
        // SAFETY: the caller has made room for all that the call may write.
        Ok(values.into_iter().enumerate().map(|(at, value)| unsafe { self.0.add(at).write(value) }).count() as u32)
    }

    pub fn get(&self) -> Result<T, Code>
    where
        T: Copy,
    {
        // SAFETY: the caller has set the value.
        unsafe { self.0.as_ref() }.copied().ok_or(code::INVALID_ARGUMENT)
    }
}

impl Pointer<u8> {
    pub fn put_text(&self, text: &str, room: u32) -> Result<(), Code> {
        if text.len() >= room as usize {
            return Err(code::INSUFFICIENT_SIZE);
        }
        self.put_all(text.bytes().chain([0])).map(drop)
    }

    pub fn text(&self) -> Result<String, Code> {
        self.get()?;
        // SAFETY: the caller passes a C string.
        Ok(unsafe { std::ffi::CStr::from_ptr(self.0.cast()) }.to_string_lossy().into_owned())
    }
}

/// A C string in a field of fixed size.
pub fn field<const N: usize>(text: &str) -> [u8; N] {
    let mut field = [0; N];
    field.iter_mut().zip(text.bytes().take(N - 1)).for_each(|(to, from)| *to = from);
    field
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device = 1,
    GpuInstance,
    ComputeInstance,
    MigDevice,
    EventSet,
}

/// A kind, a slot and two ids, packed into what the caller takes for a pointer.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Handle(u64);

impl Handle {
    pub fn new(kind: Kind, slot: u32, gi: u32, ci: u32) -> Self {
        Self((kind as u64) << 40 | u64::from(slot) << 24 | u64::from(gi) << 16 | u64::from(ci) << 8)
    }

    pub fn device(slot: u32) -> Self {
        Self::new(Kind::Device, slot, 0, 0)
    }

    /// The slot and the two ids, if the handle is of this kind.
    pub fn open(self, kind: Kind) -> Result<(u32, u32, u32), Code> {
        let part = |shift: u32, mask: u64| (self.0 >> shift & mask) as u32;
        let parts = (part(24, 0xffff), part(16, 0xff), part(8, 0xff));
        if self.0 >> 40 == kind as u64 { Ok(parts) } else { Err(code::INVALID_ARGUMENT) }
    }

    pub fn slot(self) -> Result<u32, Code> {
        Ok(self.open(Kind::Device)?.0)
    }

    /// The slot of a GPU, or of a MIG device's GPU.
    pub fn parent_slot(self) -> Result<u32, Code> {
        self.open(Kind::MigDevice).map(|(slot, ..)| slot).or_else(|_| self.slot())
    }
}

#[repr(C)]
pub struct PciInfo {
    pub legacy_bus_id: [u8; 16],
    /// Domain, bus and device.
    pub location: [u32; 3],
    pub device_id: u32,
    pub subsystem_id: u32,
    pub bus_id: [u8; 32],
}

/// In bytes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct MemoryV2 {
    pub version: u32,
    pub total: u64,
    pub reserved: u64,
    pub free: u64,
    pub used: u64,
}

pub const MEMORY_V2: u32 = 0x0200_0028;

#[repr(C)]
pub struct ProcessInfo {
    pub pid: u32,
    pub memory: u64,
    pub gi: u32,
    pub ci: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct GpuProfileV1 {
    /// Id, P2P, slices, instances, SMs, copy engines, decoders, encoders, JPEG and OFA.
    pub counts: [u32; 10],
    pub memory_mib: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct GpuProfileV2 {
    pub version: u32,
    pub counts: [u32; 10],
    pub memory_mib: u64,
    pub name: [u8; 96],
}

pub const GPU_PROFILE_V2: u32 = 0x0200_0098;

#[repr(C)]
pub struct GpuInstanceInfo {
    pub device: Handle,
    pub id: u32,
    pub profile_id: u32,
    pub placement: [u32; 2],
}

#[repr(C)]
pub struct ComputeInstanceInfo {
    pub device: Handle,
    pub gpu_instance: Handle,
    pub id: u32,
    pub profile_id: u32,
    pub placement: [u32; 2],
}

#[repr(C)]
pub struct Attributes {
    /// SMs, copy engines, decoders, encoders, JPEG, OFA, and the slices of the GPU and the compute instance.
    pub counts: [u32; 8],
    pub memory_mib: u64,
}

#[repr(C)]
pub struct FabricInfo {
    pub cluster_uuid: [u8; 16],
    pub status: Code,
    pub clique: u32,
    /// 0 is not supported, 1 not started, 2 in progress and 3 completed.
    pub state: u8,
}
