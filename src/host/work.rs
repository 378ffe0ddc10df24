//! Finds the work that a reboot would end, from the cgroup of each process.

use std::path::Path;

use procfs::process::all_processes_with_root;

use super::accounts::FIRST_PERSON;
use super::processes::{cgroup_of, entry, read};
use crate::model::Process;

/// A process that a reboot would end, and that no boot would start again as it was.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Work {
    pub process: Process,
    pub kind: WorkKind,
}

/// Why a process counts as work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WorkKind {
    SlurmStep,
    Pod,
    /// A container outside Kubernetes, or a virtual machine.
    Container,
    /// The user with this uid started it from a login, and may since have logged out.
    Login(u32),
}

/// Every process that is work.
pub fn all(root: &Path) -> Vec<Work> {
    let work = |found: procfs::process::Process| {
        let process = read(&found);
        // `slurmstepd infinity` only keeps its scope alive, and is there with no job at all.
        let is_step = process.command.as_deref() == Some("slurmstepd")
            && !found.cmdline().is_ok_and(|words| words.last().is_some_and(|last| last == "infinity"));
        let kind = if is_step { WorkKind::SlurmStep } else { kind_of(&process, &cgroup_of(&found))? };
        Some(Work { process, kind })
    };
    all_processes_with_root(root).into_iter().flatten().flatten().filter_map(work).collect()
}

/// The uid of the user from whose login a process comes. `sudo` does not change it.
pub fn login_of(root: &Path, pid: u32) -> Option<u32> {
    login_in(&cgroup_of(&entry(root, pid)?))
}

fn kind_of(process: &Process, cgroup: &str) -> Option<WorkKind> {
    if process.pod.is_some() {
        return Some(WorkKind::Pod);
    }
    if process.container.is_some() || cgroup.starts_with("/machine.slice/") || cgroup.starts_with("/lxc.payload") {
        return Some(WorkKind::Container);
    }
    // A login screen runs under a system account, and `init.scope` holds only the user's own service manager.
    let is_person = |uid: &u32| *uid == 0 || *uid >= FIRST_PERSON;
    login_in(cgroup).filter(|uid| is_person(uid) && !cgroup.ends_with("/init.scope")).map(WorkKind::Login)
}

/// logind puts every session of a user, and that user's own services, under `user-UID.slice`.
fn login_in(cgroup: &str) -> Option<u32> {
    cgroup.strip_prefix("/user.slice/user-")?.split_once(".slice/")?.0.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::WorkKind::*;
    use super::*;
    use crate::host::processes::from_cgroup;

    #[test]
    fn a_cgroup_tells_work_from_the_hosts_own_services() {
        let id = "ab".repeat(32);
        let manager = "/user.slice/user-1001.slice/user@1001.service";
        for (cgroup, kind) in [
            ("/system.slice/sshd.service".to_owned(), None),
            ("/init.scope".to_owned(), None),
            ("/user.slice/user-1001.slice/session-4.scope".to_owned(), Some(Login(1001))),
            ("/user.slice/user-0.slice/session-1.scope".to_owned(), Some(Login(0))),
            ("/user.slice/user-120.slice/session-c1.scope".to_owned(), None),
            (format!("{manager}/init.scope"), None),
            (format!("{manager}/app.slice/train.service"), Some(Login(1001))),
            (format!("{manager}/user.slice/libpod-{id}.scope/container"), Some(Container)),
            (format!("/system.slice/docker-{id}.scope"), Some(Container)),
            ("/machine.slice/machine-qemu\\x2d1\\x2ddb.scope/libvirt/emulator".to_owned(), Some(Container)),
            ("/lxc.payload.web/init.scope".to_owned(), Some(Container)),
            (format!("/kubepods/besteffort/pod0b5e3a52-7c1d-4f6e-9a10-3d2c1b0a9f8e/{id}"), Some(Pod)),
        ] {
            assert_eq!(kind_of(&from_cgroup(&cgroup), &cgroup), kind, "{cgroup}");
        }
    }
}
