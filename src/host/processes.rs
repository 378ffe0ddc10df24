//! Who a process is, from `/proc`. Processes come and go, so one that cannot be read is passed over.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::Path;

use procfs::process::{FDTarget, all_processes_with_root};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::model::{Process, ProcessId};

/// A process with `/dev/nvidia<minor>` open.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct OpenNode {
    pub minor: u32,
    pub pid: u32,
}

/// The entry of a process under `root`, by its PID or as `self`.
pub(super) fn entry(root: &Path, name: impl ToString) -> Option<procfs::process::Process> {
    procfs::process::Process::new_with_root(root.join(name.to_string())).ok()
}

pub fn describe(root: &Path, pid: u32) -> Process {
    entry(root, pid).map_or(Process::new(pid), |process| read(&process))
}

pub fn start_time(pid: u32) -> Option<u64> {
    let stat = procfs::process::Process::new(pid.try_into().ok()?).ok()?.stat().ok()?;
    // A process whose first thread has exited looks like a zombie too.
    (!matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1).then_some(stat.starttime)
}

/// A descriptor that stands for this process and for no later one with its PID. `None` if the process has ended.
pub(super) fn pidfd(process: ProcessId) -> io::Result<Option<OwnedFd>> {
    let pid = i32::try_from(process.pid).ok().and_then(Pid::from_raw).ok_or(Errno::INVAL)?;
    match pidfd_open(pid, PidfdFlags::empty()) {
        Err(Errno::SRCH) => Ok(None),
        // The PID may have gone to another process first.
        pidfd => Ok(Some(pidfd?).filter(|_| start_time(process.pid) == Some(process.start_time))),
    }
}

pub fn is_stopped(pid: u32) -> bool {
    let stat = pid.try_into().ok().and_then(|pid| procfs::process::Process::new(pid).ok()?.stat().ok());
    stat.is_some_and(|stat| stat.state == 'T')
}

pub fn command_line(pid: u32) -> Option<String> {
    const MOST_BYTES: u64 = 256;
    let mut bytes = Vec::new();
    std::fs::File::open(format!("/proc/{pid}/cmdline")).ok()?.take(MOST_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).replace('\0', " ").trim_end().to_owned()).filter(|line| !line.is_empty())
}

pub(super) fn read(process: &procfs::process::Process) -> Process {
    Process {
        pid: process.pid.unsigned_abs(),
        command: process.stat().ok().map(|stat| stat.comm),
        uid: process.uid().ok(),
        ..from_cgroup(&cgroup_of(process))
    }
}

/// The path of a process's cgroup, or an empty one if it cannot be read.
pub(super) fn cgroup_of(process: &procfs::process::Process) -> String {
    let cgroups = process.cgroups().map(|cgroups| cgroups.0).unwrap_or_default();
    // systemd keeps units in the unified hierarchy, or in its named one on cgroup v1.
    let named = cgroups.iter().find(|cgroup| cgroup.controllers == ["name=systemd"] && cgroup.pathname != "/");
    let cgroup = named.or_else(|| cgroups.iter().find(|cgroup| cgroup.hierarchy == 0));
    cgroup.map(|cgroup| cgroup.pathname.clone()).unwrap_or_default()
}

pub(super) fn from_cgroup(path: &str) -> Process {
    let words = || path.split(['/', '-', '.', ':']);
    let container = words().rfind(|word| word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit()));
    // The systemd cgroup driver writes the UID with underscores; static pods have a bare hash.
    let pod = path.contains("kubepods").then(|| {
        let tail = path.rsplit("pod").next()?;
        let uid = tail.split(['/', '.']).next()?.replace('_', "-");
        (uid.len() >= 32).then_some(uid)
    });
    Process {
        unit: path.split('/').find(|part| part.ends_with(".service") || part.ends_with(".scope")).map(str::to_owned),
        container: container.map(|id| id.chars().take(12).collect()),
        pod: pod.flatten(),
        ..Process::default()
    }
}

pub fn open_nodes(root: &Path) -> Vec<OpenNode> {
    let own = entry(root, "self").map_or(-1, |own| own.pid);
    let mut holders = BTreeSet::new();
    for process in all_processes_with_root(root).into_iter().flatten().flatten() {
        let pid = process.pid.unsigned_abs();
        let minors = open_paths(&process).filter_map(|path| gpu_minor(&path));
        let is_ours = || process.pid == own || process.stat().is_ok_and(|stat| stat.ppid == own);
        let found: Vec<OpenNode> = minors.map(|minor| OpenNode { minor, pid }).collect();
        if !found.is_empty() && !is_ours() {
            holders.extend(found);
        }
    }
    holders.into_iter().collect()
}

/// The paths of the files that a process has open.
pub fn open_paths(process: &procfs::process::Process) -> impl Iterator<Item = String> {
    process.fd().into_iter().flatten().flatten().filter_map(|fd| match fd.target {
        FDTarget::Path(path) => path.into_os_string().into_string().ok(),
        _ => None,
    })
}

/// The N of `/dev/nvidiaN`. A driver container has its own `dev` folder, so only the end of the path counts.
fn gpu_minor(path: &str) -> Option<u32> {
    path.rsplit_once("/dev/nvidia")?.1.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "0b5e3a52-7c1d-4f6e-9a10-3d2c1b0a9f8e";

    #[test]
    fn a_cgroup_names_the_unit_the_container_and_the_pod() {
        let id = "ab".repeat(32);
        let slice = format!("kubepods-burstable-pod{}.slice", UID.replace('-', "_"));
        for (path, unit, container, pod) in [
            ("/system.slice/slurmd.service/job".to_owned(), Some("slurmd.service".to_owned()), false, None),
            (format!("/system.slice/docker-{id}.scope"), Some(format!("docker-{id}.scope")), true, None),
            (format!("/kubepods.slice/{slice}/crio-{id}.scope"), Some(format!("crio-{id}.scope")), true, Some(UID)),
            (format!("/kubepods/besteffort/pod{UID}/{id}"), None, true, Some(UID)),
            ("/kubepods.slice".to_owned(), None, false, None),
        ] {
            let process = from_cgroup(&path);
            assert_eq!(process.unit, unit, "{path}");
            assert_eq!(process.container.as_deref(), container.then_some("abababababab"), "{path}");
            assert_eq!(process.pod.as_deref(), pod, "{path}");
        }
    }

    #[test]
    fn only_a_gpu_node_is_a_hold() {
        assert_eq!(gpu_minor("/dev/nvidia3"), Some(3));
        assert_eq!(gpu_minor("/run/nvidia/driver/dev/nvidia12"), Some(12));
        assert_eq!(["/dev/nvidiactl", "/dev/nvidia-caps/nvidia-cap3", "/home/nvidia1"].map(gpu_minor), [None; 3]);
    }
}
