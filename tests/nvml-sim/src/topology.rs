//! Links, affinity and clocks, which schedulers ask about. The machine has one NUMA node, no NVLink and fixed clocks.

use crate::abi::{Handle, PciInfo, Pointer};
use crate::machine::{Failure, code};
use crate::session::read_gpu;

const TOPOLOGY_NODE: u32 = 40;
const CLOCK_MEMORY: u32 = 2;
const GRAPHICS_MHZ: u32 = 1410;
const MEMORY_MHZ: u32 = 1593;

fn reachable(device: Handle) -> Result<(), Failure> {
    read_gpu(device.parent_slot()?, |_| ())
}

fn unsupported(device: Handle) -> Result<(), Failure> {
    reachable(device).and(Err(code::NOT_SUPPORTED.into()))
}

fn one_clock(device: Handle, mhz: u32, count: &Pointer<u32>, list: &Pointer<u32>) -> Result<(), Failure> {
    reachable(device)?;
    let room = count.get()?;
    count.put(1)?;
    Ok(if room == 0 { Err(code::INSUFFICIENT_SIZE) } else { list.put(mhz) }?)
}

export! {
    fn nvmlDeviceGetTopologyCommonAncestor(first: Handle, second: Handle, level: Pointer<u32>) {
        reachable(first).and(reachable(second))?;
        level.put(TOPOLOGY_NODE)
    }

    fn nvmlDeviceGetNvLinkState(device: Handle, _link: u32, _active: Pointer<u32>) {
        unsupported(device)
    }

    fn nvmlDeviceGetNvLinkRemotePciInfo_v2(device: Handle, _link: u32, _info: Pointer<PciInfo>) {
        unsupported(device)
    }

    fn nvmlDeviceGetGpuFabricInfoV(device: Handle, _info: Pointer<u8>) {
        unsupported(device)
    }

    fn nvmlDeviceGetCpuAffinity(device: Handle, words: u32, set: Pointer<u64>) {
        reachable(device)?;
        // SAFETY: the call has no preconditions.
        let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as u32;
        let word = |at: u32| 1u64.checked_shl(cpus.saturating_sub(at * 64)).map_or(u64::MAX, |bit| bit - 1);
        set.put_all((0..words).map(word))
    }

    fn nvmlDeviceGetSupportedMemoryClocks(device: Handle, count: Pointer<u32>, list: Pointer<u32>) {
        one_clock(device, MEMORY_MHZ, &count, &list)
    }

    fn nvmlDeviceGetSupportedGraphicsClocks(device: Handle, memory: u32, count: Pointer<u32>, list: Pointer<u32>) {
        if memory == MEMORY_MHZ { one_clock(device, GRAPHICS_MHZ, &count, &list) } else { Err(code::NOT_FOUND.into()) }
    }

    fn nvmlDeviceGetApplicationsClock(device: Handle, kind: u32, mhz: Pointer<u32>) {
        reachable(device)?;
        mhz.put(if kind == CLOCK_MEMORY { MEMORY_MHZ } else { GRAPHICS_MHZ })
    }

    fn nvmlDeviceSetApplicationsClocks(device: Handle, memory: u32, graphics: u32) {
        reachable(device)?;
        if (memory, graphics) == (MEMORY_MHZ, GRAPHICS_MHZ) { Ok(()) } else { Err(code::INVALID_ARGUMENT) }
    }

    fn nvmlDeviceResetApplicationsClocks(device: Handle) {
        reachable(device)
    }
}
