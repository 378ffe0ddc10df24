//! Admits a container to a lease, whatever user it runs as. The lease's CDI device has the runtime call this.
//!
//! An admission is an entry in the filter's map, so it needs no daemon and outlasts one. It goes with its lease.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::entries::{Entry, value};
use super::root::Root;
use super::sys::{Map, cgroup_id};

/// The OCI runtime's description of a container, which a hook gets on its standard input.
#[derive(Deserialize)]
struct State {
    pid: u32,
}

/// Admits the cgroup of the container that `state` describes. A rootless container needs no admission, and gets none:
/// all its uids are its user's.
pub fn admit(lease: u64, state: impl Read) -> io::Result<()> {
    if !is_hosts_root() {
        return Ok(());
    }
    let State { pid } = State::deserialize(&mut serde_json::Deserializer::from_reader(state))?;
    let root = Root::open().map_err(io::Error::other)?;
    let Some(map) = root.map()? else { return Ok(()) };
    let cgroup = cgroup_id(&own_cgroup(root.path, pid)?)?;
    forget_ended(&map, root.path)?;
    map.set(&Entry::Admitted { cgroup, lease }.key(), &value(lease, None, &[]))
}

fn is_hosts_root() -> bool {
    let is_unmapped = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    rustix::process::geteuid().is_root() && fs::read_to_string("/proc/self/uid_map").map_or(true, is_unmapped)
}

/// The cgroup of a container's first process, if no other process is in it.
fn own_cgroup(root: &Path, pid: u32) -> io::Result<PathBuf> {
    let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
    let folder = root.join(cgroups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default());
    if fs::read_to_string(folder.join("cgroup.procs"))?.lines().eq([pid.to_string()]) {
        return Ok(folder);
    }
    let shared = folder.display();
    Err(io::Error::other(format!(
        "it shares the cgroup {shared}; give it one of its own, or run it as the lease's owner"
    )))
}

/// Drops the entries of cgroups that are gone, which would otherwise fill the map.
pub(super) fn forget_ended(map: &Map, root: &Path) -> io::Result<()> {
    // Before the walk, so that a container admitted meanwhile is not taken for one that has ended.
    let keys = map.keys()?;
    let (mut live, mut folders) = (BTreeSet::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        live.extend(cgroup_id(&folder));
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        folders.extend(entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path()));
    }
    let has_ended = |key| matches!(Entry::of(key), Entry::Admitted { cgroup, .. } | Entry::Confined { cgroup } if !live.contains(&cgroup));
    keys.iter().filter(|key| has_ended(**key)).try_for_each(|key| map.remove(key))
}
