//! The addresses of GPUs that NVML counts but gives no handle for.

use std::fs;

use super::root::DriverRoot;
use crate::model::{Observation, PciAddress};

/// Fills in the addresses that the kernel module's list of GPUs leaves no doubt about.
///
/// Only the names of its folders are read: the files in them take the driver's lock.
pub fn locate(root: &DriverRoot, observation: &mut Observation) {
    if observation.lost.iter().any(|lost| lost.address.is_none()) {
        let folders = fs::read_dir(root.proc().join("driver/nvidia/gpus")).into_iter().flatten().flatten();
        assign(folders.filter_map(|folder| folder.file_name().to_str()?.parse().ok()).collect(), observation);
    }
}

/// Gives lost GPUs their addresses from `listed`. NVML numbers GPUs in PCI order, but may count fewer than the kernel
/// lists, as in a container. So a run of unknown GPUs takes the addresses between its neighbours only if there are just
/// as many.
fn assign(mut listed: Vec<PciAddress>, observation: &mut Observation) {
    listed.sort_unstable();
    let read = observation.gpus.iter().map(|gpu| (gpu.index, gpu.address));
    let mut known: Vec<_> =
        read.chain(observation.lost.iter().filter_map(|it| Some((it.index, it.address?)))).collect();
    known.sort_unstable();
    if !known.is_sorted_by_key(|(_, address)| address) {
        return;
    }
    let count = (observation.gpus.len() + observation.lost.len()) as u32;
    for lost in observation.lost.iter_mut().filter(|lost| lost.address.is_none()) {
        let before = known.iter().rfind(|(index, _)| *index < lost.index);
        let after = known.iter().find(|(index, _)| *index > lost.index);
        let is_between = |it: &&PciAddress| before.is_none_or(|b| b.1 < **it) && after.is_none_or(|a| **it < a.1);
        let run = before.map_or(0, |(index, _)| index + 1)..after.map_or(count, |(index, _)| *index);
        if listed.iter().filter(is_between).count() == run.len() {
            lost.address = listed.iter().filter(is_between).nth((lost.index - run.start) as usize).copied();
        }
    }
}
