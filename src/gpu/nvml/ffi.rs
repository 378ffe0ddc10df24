//! The NVML boundary: its `unsafe` code, as safe calls that give NVML's own codes.
//!
//! nvml-wrapper loads and initialises the library. The calls go through its raw table, because the safe layer lacks
//! most of MIG, drops placements and does not retry process lists.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings as sys;

use crate::gpu::Fabric;
use crate::gpu::answer::Code;
use crate::gpu::policy::ComputeOffer;
use crate::model::{ComputeProfile, PciAddress, Placement};

/// The length of the array for a list. The list calls take no capacity, and A30 misreports how many instances there can
/// be.
const LIST_ROOM: usize = 64;
const TEXT_ROOM: usize = 96;

/// Calls NVML. A missing symbol is an error here, where the sys crate's methods would panic.
macro_rules! call {
    ($nvml:expr, $name:ident($($argument:expr),*)) => {
        match &$nvml.lib().$name {
            // SAFETY: each use passes handles that this library gave, and pointers with the room that nvml.h asks for.
            Ok(function) => match unsafe { function($($argument),*) } {
                0 => Ok(()),
                code => Err(Code(code)),
            },
            Err(_) => Err(Code::FUNCTION_NOT_FOUND),
        }
    };
}

/// Calls NVML with one more argument, and gives what it wrote there.
macro_rules! get {
    ($nvml:expr, $name:ident($($argument:expr),*)) => {{
        let mut output = zeroed();
        call!($nvml, $name($($argument,)* &raw mut output)).map(|()| output)
    }};
}

/// Calls NVML with an array and a count as the last arguments, and gives the filled part.
macro_rules! list {
    ($nvml:expr, $name:ident($($argument:expr),*)) => {{
        let (mut array, mut count) = ([zeroed(); LIST_ROOM], LIST_ROOM as u32);
        call!($nvml, $name($($argument,)* array.as_mut_ptr(), &raw mut count))
            .map(|()| array.into_iter().take(count as usize))
    }};
}

/// Calls NVML with a buffer and its size as the last arguments, and gives the text.
macro_rules! text {
    ($nvml:expr, $name:ident($($argument:expr),*)) => {{
        let mut buffer = [0; TEXT_ROOM];
        call!($nvml, $name($($argument,)* buffer.as_mut_ptr(), TEXT_ROOM as u32)).map(|()| text(&buffer))
    }};
}

/// A value of all zeros. It is sound only for NVML's outputs.
fn zeroed<T: Copy>() -> T {
    // SAFETY: they are integers, raw pointers and structs of these, for which zero is valid.
    unsafe { std::mem::zeroed() }
}

fn text(buffer: &[c_char]) -> String {
    let bytes: Vec<u8> = buffer.iter().flat_map(|byte| byte.to_ne_bytes()).take_while(|byte| *byte != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Keeps the signals that are meant for migd from a child, so that migd can still roll back through it.
pub fn shield_from_signals(command: &mut Command) -> &mut Command {
    // SAFETY: `signal` is async-signal-safe. An ignored signal stays ignored across the exec.
    unsafe {
        command.process_group(0).pre_exec(|| {
            for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGTTOU] {
                libc::signal(signal, libc::SIG_IGN);
            }
            Ok(())
        })
    }
}

/// Why NVML could not be loaded or initialised.
pub enum OpenError {
    Load(String),
    Init(Code),
}

/// An initialised NVML. The drop shuts it down.
pub struct Library(Nvml);

impl Library {
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        Nvml::builder().lib_path(path.as_os_str()).init().map(Self).map_err(|error| match error {
            NvmlError::LibloadingError(error) => OpenError::Load(error.to_string()),
            NvmlError::FailedToLoadSymbol(error) => OpenError::Load(error),
            error => OpenError::Init(Code(error.into())),
        })
    }

    pub fn driver_version(&self) -> Result<String, Code> {
        text!(self.0, nvmlSystemGetDriverVersion())
    }

    pub fn count(&self) -> Result<u32, Code> {
        get!(self.0, nvmlDeviceGetCount_v2())
    }

    pub fn by_index(&self, index: u32) -> Result<Device<'_>, Code> {
        get!(self.0, nvmlDeviceGetHandleByIndex_v2(index)).map(|handle| Device(&self.0, handle))
    }

    pub fn by_address(&self, address: PciAddress) -> Result<Device<'_>, Code> {
        let address = CString::new(address.to_string()).map_err(|_| Code::INVALID_ARGUMENT)?;
        match get!(self.0, nvmlDeviceGetHandleByPciBusId_v2(address.as_ptr())) {
            Err(Code::NOT_FOUND) => Err(Code::GPU_IS_LOST),
            handle => Ok(Device(&self.0, handle?)),
        }
    }
}

/// A GPU's PCI address and ids.
pub struct Pci {
    pub bus_id: String,
    pub device_id: u32,
    pub subsystem_id: u32,
}

pub type ProfileInfo = sys::nvmlGpuInstanceProfileInfo_t;
pub type ProcessInfo = sys::nvmlProcessInfo_v2_t;

/// A GPU or a MIG device.
#[derive(Clone, Copy)]
pub struct Device<'a>(&'a Nvml, sys::nvmlDevice_t);

impl<'a> Device<'a> {
    pub fn pci(self) -> Result<Pci, Code> {
        let info: sys::nvmlPciInfo_t = get!(self.0, nvmlDeviceGetPciInfo_v3(self.1))?;
        Ok(Pci { bus_id: text(&info.busId), device_id: info.pciDeviceId, subsystem_id: info.pciSubSystemId })
    }

    pub fn index(self) -> Result<u32, Code> {
        get!(self.0, nvmlDeviceGetIndex(self.1))
    }

    pub fn name(self) -> Result<String, Code> {
        text!(self.0, nvmlDeviceGetName(self.1))
    }

    pub fn uuid(self) -> Result<String, Code> {
        text!(self.0, nvmlDeviceGetUUID(self.1))
    }

    pub fn minor(self) -> Result<u32, Code> {
        get!(self.0, nvmlDeviceGetMinorNumber(self.1))
    }

    pub fn memory_mib(self) -> Result<u64, Code> {
        get!(self.0, nvmlDeviceGetMemoryInfo(self.1)).map(|memory: sys::nvmlMemory_t| memory.total >> 20)
    }

    /// The memory in use. Of a MIG device, it is that of its whole GPU instance.
    ///
    /// The first version of the call counts what the driver reserves as used, so it serves only drivers before R510.
    pub fn used_memory_mib(self) -> Result<u64, Code> {
        let mut v2: sys::nvmlMemory_v2_t = zeroed();
        v2.version = 2 << 24 | size_of_val(&v2) as u32;
        let used = match call!(self.0, nvmlDeviceGetMemoryInfo_v2(self.1, &raw mut v2)) {
            Err(code) if code.is_unoffered() => {
                get!(self.0, nvmlDeviceGetMemoryInfo(self.1)).map(|memory: sys::nvmlMemory_t| memory.used)
            }
            answer => answer.map(|()| v2.used),
        };
        Ok(used? >> 20)
    }

    /// Whether it has GPM, the performance counters that came with Hopper.
    pub fn has_counters(self) -> Result<bool, Code> {
        let mut support = sys::nvmlGpmSupport_t { version: sys::NVML_GPM_SUPPORT_VERSION, isSupportedDevice: 0 };
        call!(self.0, nvmlGpmQueryDeviceSupport(self.1, &raw mut support)).map(|()| support.isSupportedDevice != 0)
    }

    /// The counters of the GPU instance with this id, or of the whole GPU.
    pub fn sample(self, instance: Option<u32>) -> Result<Sample<'a>, Code> {
        let sample = Sample(self.0, get!(self.0, nvmlGpmSampleAlloc())?);
        match instance {
            Some(id) => call!(self.0, nvmlGpmMigSampleGet(self.1, id, sample.1)),
            None => call!(self.0, nvmlGpmSampleGet(self.1, sample.1)),
        }
        .map(|()| sample)
    }

    pub fn is_persistent(self) -> Result<bool, Code> {
        get!(self.0, nvmlDeviceGetPersistenceMode(self.1)).map(|mode: u32| mode != 0)
    }

    /// Passed through to a virtual machine, or a vGPU in one.
    pub fn is_virtualized(self) -> Result<bool, Code> {
        get!(self.0, nvmlDeviceGetVirtualizationMode(self.1)).map(|mode: u32| matches!(mode, 1 | 2))
    }

    pub fn is_ampere(self) -> Result<bool, Code> {
        get!(self.0, nvmlDeviceGetArchitecture(self.1)).map(|it: u32| it == sys::NVML_DEVICE_ARCH_AMPERE)
    }

    /// The first version of the call has all that is needed, and every driver from R525 on has it.
    pub fn fabric(self) -> Result<Fabric, Code> {
        let info: sys::nvmlGpuFabricInfo_t = match get!(self.0, nvmlDeviceGetGpuFabricInfo(self.1)) {
            Err(code) if code.is_unoffered() => return Ok(Fabric::Absent),
            answer => answer?,
        };
        Ok(match u32::from(info.state) {
            sys::NVML_GPU_FABRIC_STATE_NOT_STARTED | sys::NVML_GPU_FABRIC_STATE_IN_PROGRESS => Fabric::Registering,
            sys::NVML_GPU_FABRIC_STATE_COMPLETED if info.status == 0 => Fabric::Registered,
            sys::NVML_GPU_FABRIC_STATE_COMPLETED => Fabric::Failed(info.status),
            _ => Fabric::Absent,
        })
    }

    /// The current and the pending mode.
    pub fn mig_mode(self) -> Result<(bool, bool), Code> {
        let mut current = 0;
        let pending: u32 = get!(self.0, nvmlDeviceGetMigMode(self.1, &raw mut current))?;
        Ok((current != 0, pending != 0))
    }

    /// Sets the mode, and gives the activation status.
    pub fn set_mig_mode(self, enabled: bool) -> Result<u32, Code> {
        get!(self.0, nvmlDeviceSetMigMode(self.1, enabled.into()))
    }

    pub fn profile(self, index: u32) -> Result<ProfileInfo, Code> {
        get!(self.0, nvmlDeviceGetGpuInstanceProfileInfo(self.1, index))
    }

    pub fn named_profile(self, index: u32) -> Result<(ProfileInfo, String), Code> {
        let mut v2: sys::nvmlGpuInstanceProfileInfo_v2_t = zeroed();
        v2.version = 2 << 24 | size_of_val(&v2) as u32;
        call!(self.0, nvmlDeviceGetGpuInstanceProfileInfoV(self.1, index, &raw mut v2))?;
        let info = ProfileInfo {
            id: v2.id,
            isP2pSupported: v2.isP2pSupported,
            sliceCount: v2.sliceCount,
            instanceCount: v2.instanceCount,
            multiprocessorCount: v2.multiprocessorCount,
            copyEngineCount: v2.copyEngineCount,
            decoderCount: v2.decoderCount,
            encoderCount: v2.encoderCount,
            jpegCount: v2.jpegCount,
            ofaCount: v2.ofaCount,
            memorySizeMB: v2.memorySizeMB,
        };
        Ok((info, text(&v2.name)))
    }

    pub fn placements(self, profile_id: u32) -> Result<Vec<Placement>, Code> {
        Ok(list!(self.0, nvmlDeviceGetGpuInstancePossiblePlacements_v2(self.1, profile_id))?.map(placement).collect())
    }

    pub fn instances(self, profile_id: u32) -> Result<Vec<Instance<'a>>, Code> {
        let describe = |handle| {
            let info: sys::nvmlGpuInstanceInfo_t = get!(self.0, nvmlGpuInstanceGetInfo(handle))?;
            Ok(Instance { nvml: self.0, handle, id: info.id, placement: placement(info.placement) })
        };
        list!(self.0, nvmlDeviceGetGpuInstances(self.1, profile_id))?.map(describe).collect()
    }

    pub fn create_instance(self, profile_id: u32, at: Placement) -> Result<(), Code> {
        let at = sys::nvmlGpuInstancePlacement_t { start: at.start, size: at.size };
        get!(self.0, nvmlDeviceCreateGpuInstanceWithPlacement(self.1, profile_id, &raw const at)).map(drop)
    }

    /// The most MIG devices that it can have, not the number that exist.
    pub fn mig_slots(self) -> Result<u32, Code> {
        get!(self.0, nvmlDeviceGetMaxMigDeviceCount(self.1))
    }

    pub fn mig_device(self, slot: u32) -> Result<Self, Code> {
        get!(self.0, nvmlDeviceGetMigDeviceHandleByIndex(self.1, slot)).map(|handle| Self(self.0, handle))
    }

    /// The GPU instance and the compute instance of a MIG device.
    pub fn mig_ids(self) -> Result<(u32, u32), Code> {
        Ok((get!(self.0, nvmlDeviceGetGpuInstanceId(self.1))?, get!(self.0, nvmlDeviceGetComputeInstanceId(self.1))?))
    }

    /// The compute, graphics and MPS lists.
    ///
    /// Not `_v3`: R470 lacks it, and from 535.43 to 535.86 it writes larger records than later headers declare.
    pub fn processes(self) -> [Result<Vec<ProcessInfo>, Code>; 3] {
        [
            growing(|count, list| call!(self.0, nvmlDeviceGetComputeRunningProcesses_v2(self.1, count, list))),
            growing(|count, list| call!(self.0, nvmlDeviceGetGraphicsRunningProcesses_v2(self.1, count, list))),
            growing(|count, list| call!(self.0, nvmlDeviceGetMPSComputeRunningProcesses_v2(self.1, count, list))),
        ]
    }
}

fn placement(raw: sys::nvmlGpuInstancePlacement_t) -> Placement {
    Placement { start: raw.start, size: raw.size }
}

fn compute_placement(raw: sys::nvmlComputeInstancePlacement_t) -> Placement {
    Placement { start: raw.start, size: raw.size }
}

/// Reads a list that may grow between two calls.
fn growing(read: impl Fn(*mut u32, *mut ProcessInfo) -> Result<(), Code>) -> Result<Vec<ProcessInfo>, Code> {
    for room in [LIST_ROOM, 1 << 10, 1 << 16] {
        let (mut list, mut count) = (vec![zeroed(); room], room as u32);
        match read(&raw mut count, list.as_mut_ptr()) {
            Err(Code::INSUFFICIENT_SIZE) => (),
            result => return result.map(|()| list.into_iter().take(count as usize).collect()),
        }
    }
    Err(Code::INSUFFICIENT_SIZE)
}

/// The performance counters at one moment.
pub struct Sample<'a>(&'a Nvml, sys::nvmlGpmSample_t);

impl Sample<'_> {
    /// The use of the SMs, the tensor cores and the memory's bandwidth since `earlier`, in percent.
    pub fn since(&self, earlier: &Self) -> Result<[Result<f64, Code>; 3], Code> {
        let ids = [
            sys::nvmlGpmMetricId_t_NVML_GPM_METRIC_SM_UTIL,
            sys::nvmlGpmMetricId_t_NVML_GPM_METRIC_ANY_TENSOR_UTIL,
            sys::nvmlGpmMetricId_t_NVML_GPM_METRIC_DRAM_BW_UTIL,
        ];
        // The list of metrics grows with each header while the version stays, so there is room to spare behind it.
        let mut room: [sys::nvmlGpmMetricsGet_t; 4] = zeroed();
        let [query, ..] = &mut room;
        query.version = sys::NVML_GPM_METRICS_GET_VERSION;
        query.numMetrics = ids.len() as u32;
        query.sample1 = earlier.1;
        query.sample2 = self.1;
        query.metrics.iter_mut().zip(ids).for_each(|(metric, id)| metric.metricId = id);
        call!(self.0, nvmlGpmMetricsGet(room.as_mut_ptr()))?;
        Ok(std::array::from_fn(|at| match room[0].metrics[at] {
            sys::nvmlGpmMetric_t { nvmlReturn: 0, value, .. } => Ok(value),
            failed => Err(Code(failed.nvmlReturn)),
        }))
    }
}

impl Drop for Sample<'_> {
    fn drop(&mut self) {
        let _ = call!(self.0, nvmlGpmSampleFree(self.1));
    }
}

/// A GPU instance.
pub struct Instance<'a> {
    nvml: &'a Nvml,
    handle: sys::nvmlGpuInstance_t,
    pub id: u32,
    pub placement: Placement,
}

impl Instance<'_> {
    /// Destroys the instance. After a success, it must not be used again.
    pub fn destroy(&self) -> Result<(), Code> {
        call!(self.nvml, nvmlGpuInstanceDestroy(self.handle))
    }

    pub fn compute_offer(&self, index: u32) -> Result<ComputeOffer, Code> {
        let info: sys::nvmlComputeInstanceProfileInfo_t =
            get!(self.nvml, nvmlGpuInstanceGetComputeInstanceProfileInfo(self.handle, index, 0))?;
        let (slices, max_instances, sms) = (info.sliceCount, info.instanceCount, info.multiprocessorCount);
        // The planner can do without them, so no failure here may cost the GPU.
        let listed = list!(self.nvml, nvmlGpuInstanceGetComputeInstancePossiblePlacements(self.handle, info.id));
        let placements = listed.into_iter().flatten().map(compute_placement).collect();
        Ok(ComputeOffer { id: info.id, profile: ComputeProfile { index, slices, max_instances, sms, placements } })
    }

    /// The id and the place of each compute instance of one profile.
    pub fn compute_instances(&self, profile_id: u32) -> Result<Vec<(u32, Placement)>, Code> {
        list!(self.nvml, nvmlGpuInstanceGetComputeInstances(self.handle, profile_id))?
            .map(|handle| get!(self.nvml, nvmlComputeInstanceGetInfo_v2(handle)))
            .map(|info| info.map(|info: sys::nvmlComputeInstanceInfo_t| (info.id, compute_placement(info.placement))))
            .collect()
    }

    pub fn create_compute(&self, profile_id: u32) -> Result<(), Code> {
        get!(self.nvml, nvmlGpuInstanceCreateComputeInstance(self.handle, profile_id)).map(drop)
    }

    pub fn destroy_compute(&self, id: u32) -> Result<(), Code> {
        let compute = get!(self.nvml, nvmlGpuInstanceGetComputeInstanceById(self.handle, id))?;
        call!(self.nvml, nvmlComputeInstanceDestroy(compute))
    }
}
