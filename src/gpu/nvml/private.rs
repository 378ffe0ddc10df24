//! Makes an instance's `/dev/nvidia-caps` nodes one user's alone.

use std::fs;
use std::io::{self, ErrorKind};

use super::caps::{Node, create_all, major, nodes_of};
use super::root::DriverRoot;
use crate::gpu::{DriverError, DriverErrorKind};
use crate::model::{Gpu, GpuInstance};

/// What makes the kernel module leave a node alone. Unless it is told this, any NVML client or nvidia-modprobe makes
/// the node world-readable again.
const HANDS_OFF: &str = "DeviceFileModify: 0\n";

pub fn check(root: &DriverRoot) -> Result<(), DriverError> {
    let table = root.proc().join("driver/nvidia-caps/mig-minors");
    if table.exists() {
        return Ok(());
    }
    let message = format!("there is no {}; load the nvidia module without nv_cap_enable_devfs=0", table.display());
    Err(DriverError { kind: DriverErrorKind::Unsupported, message })
}

/// Gives an instance's nodes to a user. They change hands even if the kernel module cannot be told, but that is an
/// error.
pub fn give(root: &DriverRoot, gpu: &Gpu, instance: &GpuInstance, uid: u32) -> Result<(), DriverError> {
    check(root)?;
    let nodes = nodes_of(&root.proc(), gpu, instance);
    if nodes.len() != 1 + instance.compute.len() {
        let message = "the driver's table of minors lacks this instance; see `dmesg`".to_owned();
        return Err(DriverError { kind: DriverErrorKind::Other, message });
    }
    let tell = |node: &Node| {
        let message = |error| format!("cannot write {}: {error}; give migd a writable /proc", node.access.display());
        fs::write(&node.access, HANDS_OFF)
            .map_err(|error| DriverError { kind: DriverErrorKind::Other, message: message(error) })
    };
    let told = nodes.iter().try_for_each(tell);
    let private: Vec<Node> =
        nodes.into_iter().map(|node| Node { mode: 0o400, owner: uid, modify: true, ..node }).collect();
    create_all(root, &private).and(told)
}

pub fn remove(root: &DriverRoot, minors: &[u32]) -> Result<(), DriverError> {
    let (dev, major) = (root.dev(), major(root).ok());
    let files = minors.iter().flat_map(|minor| {
        let link = major.map(|major| format!("char/{major}:{minor}"));
        link.into_iter().chain([format!("nvidia-caps/nvidia-cap{minor}")])
    });
    for file in files.map(|name| dev.join(name)) {
        if let Some(error) =
            fs::remove_file(&file).err().filter(|error: &io::Error| error.kind() != ErrorKind::NotFound)
        {
            let message = format!("cannot remove {}: {error}; remove it by hand", file.display());
            return Err(DriverError { kind: DriverErrorKind::Other, message });
        }
    }
    Ok(())
}
