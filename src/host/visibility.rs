//! What `/proc` would show to another user, so that the daemon tells no more than `hidepid` allows.

use std::collections::BTreeSet;
use std::path::Path;

use super::processes::entry;
use crate::model::Viewer;

/// Those of `pids` that `viewer` could not look at.
pub fn hidden_from(root: &Path, viewer: &Viewer, mut pids: BTreeSet<u32>) -> BTreeSet<u32> {
    // As PID 1 sees it, since the daemon's sandbox may have a /proc of its own.
    let mounts = entry(root, 1).and_then(|init| init.mountinfo().ok());
    let proc = mounts.and_then(|mounts| mounts.0.into_iter().rfind(|mount| mount.mount_point == Path::new("/proc")));
    let options = proc.map(|mount| mount.super_options).unwrap_or_default();
    let option = |name: &str| options.get(name).cloned().flatten();
    let exempt_group: Option<u32> = option("gid").and_then(|gid| gid.parse().ok());
    match viewer {
        _ if option("hidepid").is_none_or(|level| ["0", "off"].contains(&level.as_str())) => pids.clear(),
        Viewer::Root => pids.clear(),
        Viewer::User { groups, .. } if exempt_group.is_some_and(|gid| groups.contains(&gid)) => pids.clear(),
        Viewer::User { uid, .. } => {
            let owner = |pid: &u32| entry(root, pid)?.uid().ok();
            pids.retain(|pid| owner(pid) != Some(*uid));
        }
        Viewer::Anyone => {}
    }
    pids
}
