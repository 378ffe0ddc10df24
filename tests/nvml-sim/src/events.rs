//! Event sets, with which a device plugin watches for Xid errors. No event ever comes.

use std::time::Duration;

use crate::abi::{Handle, Kind, Pointer};
use crate::machine::code;
use crate::session::{client, read_gpu};

/// Single-bit and double-bit ECC errors, and critical Xid errors.
const SUPPORTED: u64 = 0b1011;

export! {
    fn nvmlEventSetCreate(set: Pointer<Handle>) {
        client()?;
        set.put(Handle::new(Kind::EventSet, 0, 0, 0))
    }

    fn nvmlEventSetFree(set: Handle) {
        set.open(Kind::EventSet)
    }

    fn nvmlDeviceGetSupportedEventTypes(device: Handle, types: Pointer<u64>) {
        read_gpu(device.slot()?, |_| types.put(SUPPORTED))?
    }

    fn nvmlDeviceRegisterEvents(device: Handle, types: u64, set: Handle) {
        set.open(Kind::EventSet)?;
        read_gpu(device.slot()?, |_| if types & !SUPPORTED == 0 { Ok(()) } else { Err(code::NOT_SUPPORTED) })?
    }

    fn nvmlEventSetWait_v2(set: Handle, _event: Pointer<u8>, milliseconds: u32) {
        set.open(Kind::EventSet)?;
        std::thread::sleep(Duration::from_millis(milliseconds.into()));
        client()?.read(|_| Err::<(), _>(code::TIMEOUT))
    }
}
