//! Finds who was given a lease's or a name's devices: the processes that inherited its variables, and the containers
//! that have its CDI device. Neither need be on the GPU just now.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak, mpsc};
use std::time::Duration;

use procfs::process::{Process, Stat, StatFlags};

use super::processes::{entry, open_paths};
use crate::backoff::Backoff;
use crate::model::{Fault, FaultKind, Grant};

/// How long a search may take. It hangs at a process that waits for a dead file server.
const DEADLINE: Duration = Duration::from_secs(5);
/// How long a search goes on looking again, on a host where processes never stop coming and going.
const SETTLING: Duration = Duration::from_millis(300);

/// The PID at which each search that missed its deadline still hangs. Later searches pass over those.
static HANGING: Mutex<Vec<Weak<AtomicU32>>> = Mutex::new(Vec::new());

/// For each grant, the PIDs that hold it, without those whose parent does. The `ignored` PIDs do not count.
pub fn find(root: &Path, grants: &[Grant], ignored: &[u32]) -> Result<Vec<Vec<u32>>, Fault> {
    let hanging = || HANGING.lock().unwrap_or_else(PoisonError::into_inner);
    hanging().retain(|search| search.strong_count() > 0);
    let stuck: Vec<u32> = hanging().iter().filter_map(Weak::upgrade).map(|pid| pid.load(Ordering::Relaxed)).collect();
    let search = Search {
        root: root.to_owned(),
        grants: grants.to_vec(),
        seen: stuck.into_iter().chain(ignored.iter().copied()).collect(),
        ..Search::default()
    };
    let (current, (sender, answer)) = (Arc::downgrade(&search.current), mpsc::channel());
    let failure = |cause| Fault::new(FaultKind::Busy, format!("migd cannot tell who has its devices: {cause}"));
    let thread = std::thread::Builder::new().spawn(move || sender.send(search.run()));
    thread.map_err(|error| failure(format!("{error}; try again")))?;
    answer.recv_timeout(DEADLINE).map_err(|_| {
        let pid = current.upgrade().map_or(0, |pid| pid.load(Ordering::Relaxed));
        hanging().push(current);
        failure(format!("reading PID {pid} in /proc hangs; try again"))
    })
}

#[derive(Default)]
struct Search {
    root: PathBuf,
    grants: Vec<Grant>,
    /// The PIDs that need no further look.
    seen: BTreeSet<u32>,
    current: Arc<AtomicU32>,
    /// The grants of each mount namespace, as positions in `grants`.
    namespaces: BTreeMap<u64, Vec<usize>>,
    /// The parents of holders that are neither migctl nor this program. Every service has the same parent.
    other_parents: BTreeSet<i32>,
    /// This program's PID, as `root` counts.
    own_pid: Option<i32>,
    /// The parent of each holder, by the position of its grant and its PID.
    found: BTreeMap<(usize, u32), u32>,
}

impl Search {
    /// Looks at least twice, because a process may pass its variables to a child and exit during a look.
    fn run(mut self) -> Vec<Vec<u32>> {
        self.own_pid = entry(&self.root, "self").map(|own| own.pid);
        self.look();
        let mut pauses = Backoff::new(SETTLING);
        while !self.look()
            && let Some(pause) = pauses.next_pause()
        {
            std::thread::sleep(pause);
        }
        let topmost = |grant: usize| {
            let own = self.found.range((grant, 0)..=(grant, u32::MAX));
            own.filter(|(_, parent)| !self.found.contains_key(&(grant, **parent))).map(|((_, pid), _)| *pid).collect()
        };
        (0..self.grants.len()).map(topmost).collect()
    }

    /// Examines the processes that are new. Says whether each of them stayed long enough for that.
    fn look(&mut self) -> bool {
        let mut is_complete = true;
        let entries = std::fs::read_dir(&self.root).into_iter().flatten().flatten();
        for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok()) {
            if self.seen.insert(pid) {
                self.current.store(pid, Ordering::Relaxed);
                is_complete &= entry(&self.root, pid).and_then(|process| self.examine(&process)).is_some();
            }
        }
        is_complete
    }

    /// `None` if the process has exited, or has begun an `exec` meanwhile.
    fn examine(&mut self, process: &Process) -> Option<()> {
        let pid = process.pid.unsigned_abs();
        let stat = process.stat().ok().filter(|stat| !matches!(stat.state, 'Z' | 'X'))?;
        // A kernel thread has no memory of its own, and an exiting process has none left.
        if stat.vsize == 0 {
            return (stat.flags & StatFlags::PF_KTHREAD.bits() != 0).then_some(());
        }
        let mut held = self.mounted(process).unwrap_or_default();
        let Some(inherited) = self.inherited(process, &stat) else {
            self.seen.remove(&pid);
            return None;
        };
        held.extend(inherited);
        held.extend(self.opened(process));
        if !held.is_empty() && !self.is_migds(&stat) {
            self.found.extend(held.into_iter().map(|grant| ((grant, pid), stat.ppid.unsigned_abs())));
        }
        process.is_alive().then_some(())
    }

    /// The grants whose variables a process has. `None` during an `exec` or an exit, which cut the read short.
    fn inherited(&self, process: &Process, stat: &Stat) -> Option<Vec<usize>> {
        let has_owners = self.grants.iter().any(|grant| grant.owner.is_some());
        let uid = if has_owners { process.status().ok()?.ruid } else { 0 };
        let is_candidate = self.grants.iter().any(|grant| grant.is_held_by(uid));
        if !is_candidate {
            return Some(Vec::new());
        }
        let stat = if is_in_exec(stat) { &after_exec(process)? } else { stat };
        // The kernel gives no bounds where this user may not read the variables.
        let length = stat.env_end.filter(|end| *end != 0).zip(stat.env_start).map(|(end, start)| end.abs_diff(start));
        let Some(bytes) = read(process, "environ") else { return length.is_none().then(Vec::new) };
        if length != Some(bytes.len() as u64) {
            return None;
        }
        let text = String::from_utf8_lossy(&bytes);
        if !text.contains("MIGD_") {
            return Some(Vec::new());
        }
        let variables: BTreeMap<&str, &str> = text.split('\0').filter_map(|entry| entry.split_once('=')).collect();
        let held =
            self.positions(|grant| grant.is_held_by(uid) && grant.is_inherited(|name| variables.get(name).copied()));
        // Rootless podman leaves this process behind for good, with the variables of its first command.
        let is_pause = variables.contains_key("_PODMAN_PAUSE");
        Some(if held.is_empty() || is_pause || is_setuid(process) { Vec::new() } else { held })
    }

    /// The grants of which a process has a node open.
    fn opened(&self, process: &Process) -> Vec<usize> {
        let uid = process.uid().ok();
        let counts = |grant: &Grant| !grant.nodes.is_empty() && grant.owner.is_none_or(|owner| Some(owner) == uid);
        if !self.grants.iter().any(counts) {
            return Vec::new();
        }
        let paths: Vec<String> = open_paths(process).collect();
        self.positions(|grant| {
            counts(grant) && grant.nodes.iter().any(|node| paths.iter().any(|path| path.ends_with(node)))
        })
    }

    /// The grants whose CDI devices a process's container has.
    fn mounted(&mut self, process: &Process) -> Option<Vec<usize>> {
        let namespace = process.open_relative("ns/mnt").ok()?.metadata().ok()?.ino();
        if let Some(known) = self.namespaces.get(&namespace) {
            return Some(known.clone());
        }
        // Not procfs's parser, which gives up at a path that is not UTF-8.
        let table = String::from_utf8_lossy(&read(process, "mountinfo")?).into_owned();
        let mounts: BTreeSet<&str> = table.lines().filter_map(|line| line.split(' ').nth(4)).collect();
        let is_mounted = |grant: &Grant| mounts.contains(grant.mount_point().as_str());
        let mut held = self.positions(is_mounted);
        if !held.is_empty() {
            let starter = starter(&String::from_utf8_lossy(&read(process, "uid_map")?), process.status().ok()?.ruid);
            held = self.positions(|grant| is_mounted(grant) && grant.is_held_by(starter));
        }
        self.namespaces.insert(namespace, held.clone());
        Some(held)
    }

    /// Whether a process is migctl, this program, or a child of either. They may have the variables of the shell that
    /// started them, and use no device.
    fn is_migds(&mut self, stat: &Stat) -> bool {
        let is_one = |stat: &Stat| Some(stat.pid) == self.own_pid || stat.comm == "migctl";
        let parent_is_one =
            || entry(&self.root, stat.ppid).is_some_and(|it| it.stat().is_ok_and(|parent| is_one(&parent)));
        let found = is_one(stat) || (!self.other_parents.contains(&stat.ppid) && parent_is_one());
        self.other_parents.extend((!found).then_some(stat.ppid));
        found
    }

    fn positions(&self, is_held: impl Fn(&Grant) -> bool) -> Vec<usize> {
        self.grants.iter().enumerate().filter(|(_, grant)| is_held(grant)).map(|(position, _)| position).collect()
    }
}

fn read(process: &Process, file: &str) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    process.open_relative(file).ok()?.read_to_end(&mut bytes).ok().map(|_| bytes)
}

/// Whether a process is loading a program. The kernel shows its variables only afterwards, and sets `startcode` last.
fn is_in_exec(stat: &Stat) -> bool {
    stat.vsize != 0 && stat.startcode == 0
}

/// Waits for a process's `exec`, which is slow from a file server. The search's `DEADLINE` ends its caller's wait.
fn after_exec(process: &Process) -> Option<Stat> {
    let mut pauses = Backoff::between(Duration::from_micros(100), Duration::from_millis(100));
    loop {
        std::thread::sleep(pauses.next_pause()?);
        let stat = process.stat().ok()?;
        if !is_in_exec(&stat) {
            return Some(stat);
        }
    }
}

/// Whether a process is one such as `sudo`, which runs as root with the variables of whoever started it.
fn is_setuid(process: &Process) -> bool {
    process.auxv().is_ok_and(|values| values.get(&libc::AT_UID) != values.get(&libc::AT_EUID))
}

/// The uid of whoever started a container, from its `uid_map` and the uid of one of its processes. That uid alone says
/// little, since a container can run as any user. A rootless one maps its user's own uid in a range of one, or maps
/// nothing. Every other container is taken for root's, so that in doubt it keeps its lease.
fn starter(uid_map: &str, uid: u32) -> u32 {
    let single = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, outside, "1"] => outside.parse().ok(),
        _ => None,
    };
    if uid_map.is_empty() { uid } else { uid_map.lines().find_map(single).unwrap_or(0) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This process's `stat` as PID 7, with fields replaced by their numbers in proc(5).
    fn stat_with(changes: &[(usize, usize)]) -> String {
        let own = std::fs::read_to_string("/proc/self/stat").unwrap();
        let mut fields: Vec<String> = own.rsplit_once(") ").unwrap().1.split(' ').map(str::to_owned).collect();
        changes.iter().for_each(|(number, value)| fields[number - 3] = value.to_string());
        format!("7 (worker) {}", fields.join(" "))
    }

    #[test]
    fn a_worker_whose_exec_outlasts_the_settling_is_found() {
        const START_CODE: usize = 26;
        const ENV_START: usize = 50;
        const ENV_END: usize = 51;
        let variables = "MIGD_LEASE=1\0CUDA_VISIBLE_DEVICES=MIG-1\0";
        // The kernel first shows no bounds, and then for a moment equal ones.
        for bound in [0, 4096] {
            let root = tempfile::tempdir().unwrap();
            let write = |name: &str, text: &str| {
                std::fs::write(root.path().join("new"), text).unwrap();
                std::fs::rename(root.path().join("new"), root.path().join("7").join(name)).unwrap();
            };
            std::fs::create_dir(root.path().join("7")).unwrap();
            write("environ", "");
            write("stat", &stat_with(&[(START_CODE, 0), (ENV_START, bound), (ENV_END, bound)]));
            let found = std::thread::scope(|scope| {
                scope.spawn(|| {
                    std::thread::sleep(SETTLING * 2);
                    write("environ", variables);
                    write("stat", &stat_with(&[(ENV_START, 4096), (ENV_END, 4096 + variables.len())]));
                });
                find(root.path(), &[Grant::new(Some(1), "", vec!["MIG-1".to_owned()])], &[])
            });
            assert_eq!(found, Ok(vec![vec![7]]), "{bound}");
        }
    }

    #[test]
    fn a_container_belongs_to_the_user_whose_uid_it_maps_and_otherwise_to_root() {
        for (uid_map, expected) in [
            ("         0          0 4294967295\n", 0),
            ("         0     165536      65536\n", 0),
            ("         0       1000          1\n         1     100000      65536\n", 1000),
            ("0 100000 1000\n1000 1000 1\n1001 101000 64536\n", 1000),
            ("", 1234),
        ] {
            assert_eq!(starter(uid_map, 1234), expected, "{uid_map}");
        }
    }
}
