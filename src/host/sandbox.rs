//! What the mounts of this process, such as those of migd.service's sandbox, do to a file that it writes.

use std::path::Path;

use procfs::process::Process;

/// Why no other program would find a file that this process wrote at `path`, if the mounts show a reason.
pub fn obstacle(path: &Path) -> Option<String> {
    let folder = path.ancestors().skip(1).find_map(|folder| folder.canonicalize().ok())?;
    let mounts = Process::myself().and_then(|process| process.mountinfo()).ok()?;
    // Of several mounts at one place the last is on top, and `max_by_key` returns that one.
    let above = mounts.into_iter().filter(|mount| folder.starts_with(&mount.mount_point));
    let mount = above.max_by_key(|mount| mount.mount_point.components().count())?;
    let place = mount.mount_point.display();
    if mount.root.contains("/systemd-private-") {
        return Some(format!("migd has a {place} of its own, which no other program sees"));
    }
    mount.mount_options.contains_key("ro").then(|| format!("{place} is hidden or read-only for migd"))
}
