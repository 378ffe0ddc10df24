//! The sockets through which NVML and nvidia-smi ask NVIDIA's daemons to let go of a GPU.
//!
//! Both look under `/var/run` and nowhere else, so those of a driver root are linked there. A mount namespace would
//! leave no trace, but would need the very system calls with which the service could undo its sandbox.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use super::root::DriverRoot;

const DAEMONS: [&str; 2] = ["nvidia-persistenced", "nvidia-fabricmanager"];

/// Links each socket that the driver root has, unless a daemon outside it has put its own there.
pub fn link(root: &DriverRoot) -> io::Result<()> {
    if root.is_host() {
        return Ok(());
    }
    for daemon in DAEMONS {
        let folder = Path::new("/var/run").join(daemon);
        let link = folder.join("socket");
        let sockets = ["run", "var/run"].map(|run| root.0.join(run).join(daemon).join("socket"));
        let Some(socket) = sockets.iter().find(|socket| socket.exists()) else { continue };
        if link.exists() {
            continue;
        }
        if link.is_symlink() {
            fs::remove_file(&link)?;
        }
        fs::create_dir_all(&folder)?;
        symlink(std::path::absolute(socket)?, &link)?;
    }
    Ok(())
}
