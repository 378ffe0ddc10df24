//! The files that the kernel driver would provide.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use nvml_sim::machine::{Gpu, Host};

use crate::usage::Result;

/// Gives a driver root its own `proc` and `dev`, with the table of capability minors.
pub fn write_caps(root: &Path) -> Result<()> {
    if root == Path::new("/") {
        return Err(
            "the host's /proc cannot be written; install the simulator in a folder such as /opt/nvml-sim".into()
        );
    }
    let mut table = String::from("config 1\nmonitor 2\n");
    for (gpu, gi) in (0..32).flat_map(|gpu| (0..15).map(move |gi| (gpu, gi))) {
        for ci in [None].into_iter().chain((0..8).map(Some)) {
            let compute = ci.map(|id| format!("ci{id}/")).unwrap_or_default();
            writeln!(table, "gpu{gpu}/gi{gi}/{compute}access {}", Gpu::cap_minor(gpu, gi, ci).unwrap_or(0))?;
        }
    }
    fs::create_dir_all(root.join("dev"))?;
    fs::create_dir_all(root.join("proc/driver/nvidia-caps"))?;
    fs::write(root.join("proc/driver/nvidia-caps/mig-minors"), table)?;
    let devices = format!("Character devices:\n195 nvidia\n{} nvidia-caps\n\nBlock devices:\n", nvml_sim::caps::MAJOR);
    Ok(fs::write(root.join("proc/devices"), devices)?)
}

/// Keeps the kernel module's list of GPUs up to date, if the driver root has its own `proc`.
pub fn list_gpus(root: &Path, gpus: &[Gpu]) -> Result<()> {
    if root == Path::new("/") || !root.join("proc/devices").exists() {
        return Ok(());
    }
    let folder = root.join("proc/driver/nvidia/gpus");
    for listed in fs::read_dir(&folder).into_iter().flatten().flatten() {
        if gpus.iter().all(|gpu| listed.file_name() != *gpu.address) {
            fs::remove_dir(listed.path())?;
        }
    }
    Ok(gpus.iter().try_for_each(|gpu| fs::create_dir_all(folder.join(&gpu.address)))?)
}

/// Writes a folder for each GPU, as under `/sys/bus/pci/devices`.
pub fn write_pci(folder: &Path, gpus: &[Gpu]) -> Result<()> {
    for gpu in gpus {
        let device = folder.join(&gpu.address);
        fs::create_dir_all(&device)?;
        let id = |value: u32| format!("0x{:04x}\n", value & 0xffff);
        let files = [
            ("vendor", id(gpu.device_id)),
            ("device", id(gpu.device_id >> 16)),
            ("subsystem_vendor", id(gpu.subsystem_id)),
            ("subsystem_device", id(gpu.subsystem_id >> 16)),
            ("class", if gpu.has_mig() { "0x030200\n" } else { "0x030000\n" }.to_owned()),
            ("numa_node", "0\n".to_owned()),
            ("resource", "0x0 0x0 0x0\n".to_owned()),
        ];
        files.iter().try_for_each(|(name, text)| fs::write(device.join(name), text))?;
    }
    Ok(())
}

/// Writes the loaded modules, as under `/sys/module`.
pub fn write_modules(folder: &Path, host: &Host) -> Result<()> {
    fs::create_dir_all(folder.join("nvidia"))?;
    let drm = folder.join("nvidia_drm");
    if host.nvidia_drm {
        fs::create_dir_all(drm.join("parameters"))?;
        fs::write(drm.join("parameters/modeset"), if host.modeset { "Y\n" } else { "N\n" })?;
    } else if drm.exists() {
        fs::remove_dir_all(drm)?;
    }
    Ok(())
}
