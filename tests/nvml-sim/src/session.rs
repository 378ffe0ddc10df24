//! Init, shutdown and the calls that concern no one GPU.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::abi::Pointer;
use crate::caller::{driver_root, is_root, store};
use crate::caps::Capability;
use crate::machine::code::{self, Code};
use crate::machine::{Call, Client, Failure, Gpu, Machine};
use crate::module::Module;

struct Init {
    client: Arc<Client>,
    module: Option<Module>,
}

/// One entry for each init that has not been shut down.
static INITS: Mutex<Vec<Init>> = Mutex::new(Vec::new());

fn inits() -> MutexGuard<'static, Vec<Init>> {
    INITS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The slot and the ids of each device that existed at init. One that another process destroys keeps its handle.
static AT_INIT: Mutex<Vec<(u32, u32, u32)>> = Mutex::new(Vec::new());

pub fn at_init() -> MutexGuard<'static, Vec<(u32, u32, u32)>> {
    AT_INIT.lock().unwrap_or_else(PoisonError::into_inner)
}

fn note_devices(machine: &Machine) {
    let instances = machine.gpus.iter().flat_map(|gpu| gpu.instances.iter().map(|gi| (gpu.slot, gi)));
    *at_init() = instances.flat_map(|(slot, gi)| gi.compute.iter().map(move |ci| (slot, gi.id, ci.id))).collect();
}

pub fn client() -> Result<Arc<Client>, Code> {
    inits().first().map(|init| init.client.clone()).ok_or(code::UNINITIALIZED)
}

pub fn read_gpu<T>(slot: u32, look: impl FnOnce(&Gpu) -> T) -> Result<T, Failure> {
    client()?.read(|machine| machine.gpu(slot).map(look))
}

/// Adds or removes the files of an instance, if the module or the driver root has any.
pub fn show_files(slot: u32, gi: u32, ci: Option<u32>, exists: bool) {
    let Ok(minor) = read_gpu(slot, |gpu| gpu.minor) else { return };
    if let Some(module) = inits().first().and_then(|init| init.module.as_ref()) {
        module.show_files(minor, gi, ci, exists);
    } else if let Some(capability) = Capability::new(&driver_root(&library_path()), minor, gi, ci) {
        if exists { capability.create() } else { capability.destroy() }
    }
}

/// The result of another export.
fn answer(code: Code) -> Result<(), Code> {
    if code == code::SUCCESS { Ok(()) } else { Err(code) }
}

fn library_path() -> PathBuf {
    // SAFETY: `Dl_info` is plain data, and on success its file name is a C string that outlives this call.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr((&raw const INITS).cast(), &mut info) == 0 {
            return PathBuf::new();
        }
        OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into()
    }
}

export! {
    fn nvmlInit_v2() {
        let mut inits = inits();
        let module = Module::open(&library_path())?;
        let client = match inits.first() {
            Some(init) => init.client.clone(),
            None => Arc::new(Client::init(Arc::new(store(&library_path())), is_root())?),
        };
        inits.push(Init { client: client.clone(), module });
        client.read(|machine| {
            if inits.len() == 1 {
                note_devices(machine);
            }
            if machine.host.chatter {
                println!("{{\"NVRM\": this line is not JSON");
            }
            Ok(())
        })
    }

    fn nvmlInit() {
        answer(nvmlInit_v2())
    }

    fn nvmlInitWithFlags(_flags: u32) {
        answer(nvmlInit_v2())
    }

    fn nvmlSystemGetCudaDriverVersion(version: Pointer<u32>) {
        client()?.read(|machine| {
            // The CUDA release that each branch came with.
            let releases = [(580, 13000), (570, 12080), (550, 12040), (535, 12020)];
            version.put(releases.iter().find(|(branch, _)| machine.host.branch() >= *branch).map_or(11040, |it| it.1))
        })
    }

    fn nvmlSystemGetCudaDriverVersion_v2(version: Pointer<u32>) {
        answer(nvmlSystemGetCudaDriverVersion(version))
    }

    fn nvmlShutdown() {
        let init = inits().pop().ok_or(code::UNINITIALIZED)?;
        init.client.pass(Call::Shutdown, None)
    }

    fn nvmlSystemGetDriverVersion(text: Pointer<u8>, room: u32) {
        client()?.read(|machine| text.put_text(&machine.host.version, room))
    }

    fn nvmlSystemGetNVMLVersion(text: Pointer<u8>, room: u32) {
        client()?.read(|machine| text.put_text(&format!("13.{}", machine.host.version), room))
    }

    fn nvmlDeviceGetCount_v2(count: Pointer<u32>) {
        client()?.read(|machine| count.put(machine.gpus.len() as u32))
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(result: Code) -> *const c_char {
    match result {
        code::SUCCESS => c"Success",
        code::UNINITIALIZED => c"Uninitialized",
        code::INVALID_ARGUMENT => c"Invalid Argument",
        code::NOT_SUPPORTED => c"Not Supported",
        code::NO_PERMISSION => c"Insufficient Permissions",
        code::NOT_FOUND => c"Not Found",
        code::DRIVER_NOT_LOADED => c"Driver Not Loaded",
        code::TIMEOUT => c"Timeout",
        code::GPU_IS_LOST => c"GPU is lost",
        code::VERSION_MISMATCH => c"Driver/library version mismatch",
        code::IN_USE => c"In use by another client",
        code::INSUFFICIENT_RESOURCES => c"Insufficient Resources",
        _ => c"Unknown Error",
    }
    .as_ptr()
}
