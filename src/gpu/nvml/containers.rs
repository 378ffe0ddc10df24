//! What a container needs of the driver, beside the nodes of its instance.

use std::process::Command;
use std::time::Duration;

use super::process::{Ran, run};
use super::root::DriverRoot;
use crate::model::PciAddress;

/// Asks the NVIDIA Container Toolkit for its CDI spec, as JSON. A failure is logged.
pub fn generate_spec(root: &DriverRoot, timeout: Duration) -> Option<String> {
    let program = root.tool("nvidia-ctk")?;
    let mut problem = String::new();
    // `none` reads no instance, so it is quick. The toolkit refuses it before 1.19, and on a Jetson.
    for devices in [Some("--device-id=none"), None] {
        let mut command = Command::new(&program);
        command.args(["cdi", "generate", "--format=json"]).args(devices);
        if !root.is_host() {
            command.arg("--driver-root").arg(&root.0);
        }
        problem = match run(command, timeout) {
            Ok(Ran { status: Some(status), output, .. }) if status.success() => return Some(output),
            Ok(Ran { status: Some(status), errors, .. }) => {
                format!("{status}: {}", errors.lines().last().unwrap_or_default())
            }
            Ok(Ran { status: None, .. }) => {
                problem = format!("it did not end within {}", humantime::format_duration(timeout));
                break;
            }
            Err(error) => error.to_string(),
        };
    }
    tracing::warn!("`nvidia-ctk cdi generate` gave no spec ({problem}); run it by hand to see why");
    None
}

/// The names under `/dev` of a GPU's DRM nodes. It has some only while `nvidia_drm` is loaded.
pub fn graphics_nodes(gpu: PciAddress) -> Vec<String> {
    let entries = std::fs::read_dir(format!("/sys/bus/pci/devices/{gpu}/drm")).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.map(|entry| format!("dri/{}", entry.file_name().to_string_lossy())).collect();
    names.sort();
    names
}
