//! The lists of processes, in each form that drivers have had.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::abi::{Handle, Pointer, ProcessInfo};
use crate::machine::{Call, Failure, Host, User, UserKind, code};
use crate::session::client;

const NO_ID: u32 = u32::MAX;

/// The PID namespace of this process.
pub fn own_namespace() -> Option<u64> {
    namespace(Path::new("/proc/self"))
}

fn namespace(process: &Path) -> Option<u64> {
    fs::metadata(process.join("ns/pid")).ok().map(|it| it.ino())
}

/// The user's PID as this process sees it. The kernel module leaves out one that is outside the caller's namespace.
fn visible_pid(user: &User) -> Option<u32> {
    if user.namespace.is_none() || own_namespace().is_none_or(|own| user.namespace == Some(own)) {
        return Some(user.pid);
    }
    let processes = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path());
    let mut inside = processes.filter(|process| namespace(process) == user.namespace).peekable();
    inside.peek()?;
    let translate = |process: std::path::PathBuf| {
        let status = fs::read_to_string(process.join("status")).ok()?;
        let pids: Vec<&str> = status.lines().find_map(|line| line.strip_prefix("NSpid:"))?.split_whitespace().collect();
        (pids.last()?.parse() == Ok(user.pid)).then(|| pids.first()?.parse().ok())?
    };
    // A made-up PID has no process to translate.
    Some(inside.find_map(translate).unwrap_or(user.pid))
}

fn list<T>(
    device: Handle,
    kind: UserKind,
    count: &Pointer<u32>,
    list: &Pointer<T>,
    record: fn(ProcessInfo) -> T,
) -> Result<(), Failure> {
    let slot = device.slot()?;
    client()?.pass(Call::ListProcesses, Some(slot))?;
    client()?.read_users(slot, |machine| {
        machine.gpu(slot)?;
        let describe = |user: &User| {
            let (gi, ci) = user.on.unwrap_or((NO_ID, NO_ID));
            Some(record(ProcessInfo { pid: visible_pid(user)?, memory: user.load.memory_mib << 20, gi, ci }))
        };
        let users = machine.users.iter().filter(|user| user.slot == slot && user.kind == kind);
        let records: Vec<T> = users.filter_map(describe).collect();
        let room = count.get()?;
        count.put(records.len() as u32)?;
        match records.len() {
            0 => Ok(()),
            needed if needed > room as usize => Err(code::INSUFFICIENT_SIZE),
            _ => list.put_all(records).map(drop),
        }
    })
}

/// The record of `_v3` from 535.43 to 535.86, with the protected memory of confidential computing.
#[repr(C)]
struct LongRecord(ProcessInfo, u64);

fn has_long_records(host: &Host) -> bool {
    let minor = host.version.split('.').nth(1).and_then(|minor| minor.parse().ok());
    host.branch() == 535 && minor.is_some_and(|minor: u32| (43..=86).contains(&minor))
}

fn list_v3(device: Handle, kind: UserKind, count: &Pointer<u32>, records: Pointer<ProcessInfo>) -> Result<(), Failure> {
    match client()?.read(|machine| Ok((machine.host.branch(), has_long_records(&machine.host))))? {
        (..510, _) => Err(code::FUNCTION_NOT_FOUND.into()),
        (_, true) => list(device, kind, count, &records.cast(), |info| LongRecord(info, 0)),
        (_, false) => list(device, kind, count, &records, |info| info),
    }
}

export! {
    fn nvmlDeviceGetComputeRunningProcesses_v2(device: Handle, count: Pointer<u32>, records: Pointer<ProcessInfo>) {
        list(device, UserKind::Compute, &count, &records, |info| info)
    }

    fn nvmlDeviceGetComputeRunningProcesses_v3(device: Handle, count: Pointer<u32>, records: Pointer<ProcessInfo>) {
        list_v3(device, UserKind::Compute, &count, records)
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v2(device: Handle, count: Pointer<u32>, records: Pointer<ProcessInfo>) {
        list(device, UserKind::Graphics, &count, &records, |info| info)
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v3(device: Handle, count: Pointer<u32>, records: Pointer<ProcessInfo>) {
        list_v3(device, UserKind::Graphics, &count, records)
    }

    fn nvmlDeviceGetMPSComputeRunningProcesses_v2(device: Handle, count: Pointer<u32>, records: Pointer<ProcessInfo>) {
        list(device, UserKind::Mps, &count, &records, |info| info)
    }

    fn nvmlDeviceGetMPSComputeRunningProcesses_v3(device: Handle, count: Pointer<u32>, records: Pointer<ProcessInfo>) {
        list_v3(device, UserKind::Mps, &count, records)
    }
}
