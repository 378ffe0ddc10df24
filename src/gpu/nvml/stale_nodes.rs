//! Removes the `/dev/nvidia-caps` nodes of instances that are gone.
//!
//! The driver leaves them, world-readable, and gives their minors to the next instances, which may be leased.

use std::collections::BTreeSet;
use std::fs;

use super::caps::Minors;
use super::private;
use super::root::DriverRoot;
use crate::gpu::DriverError;
use crate::model::Observation;

/// Removes the stale nodes of the observed GPUs, unless the administrator manages the nodes.
pub fn remove(root: &DriverRoot, observation: &Observation) -> Result<(), DriverError> {
    let mut unobserved = minors_with_nodes(root);
    for instance in observation.gpus.iter().flat_map(|gpu| &gpu.mig).flat_map(|mig| &mig.instances) {
        for minor in instance.cap_minor.iter().chain(instance.compute.iter().flat_map(|compute| &compute.cap_minor)) {
            unobserved.remove(minor);
        }
    }
    let module = root.proc().join("driver/nvidia");
    let parameters = fs::read_to_string(module.join("params")).unwrap_or_default();
    if unobserved.is_empty() || parameters.lines().any(|line| line == "ModifyDeviceFiles: 0") {
        return Ok(());
    }
    let table = Minors::new(root);
    for gpu in observation.gpus.iter().filter_map(|gpu| gpu.minor) {
        for (folder, minor) in table.all_of(gpu).into_iter().filter(|(_, minor)| unobserved.contains(minor)) {
            // A lease may have been granted since the read, so the kernel module has the last word.
            if module.join(format!("capabilities/gpu{gpu}/mig/{folder}/access")).try_exists().is_ok_and(|is| !is) {
                private::remove(root, &[minor])?;
            }
        }
    }
    Ok(())
}

fn minors_with_nodes(root: &DriverRoot) -> BTreeSet<u32> {
    let nodes = fs::read_dir(root.dev().join("nvidia-caps")).into_iter().flatten().flatten();
    nodes.filter_map(|node| node.file_name().to_str()?.strip_prefix("nvidia-cap")?.parse().ok()).collect()
}
