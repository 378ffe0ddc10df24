//! The devices of a name or of a lease, as environment variables and as a CDI device.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::model::Lease;

/// The first version with `hostPath`, and with device names that start with a digit.
const CDI_VERSION: &str = "0.5.0";
const CDI_KIND: &str = "nvidia.com/migd";
const NVIDIA_KIND: &str = "nvidia.com/gpu";

/// The devices that a lease has, or that a layout has given a name.
#[derive(Debug, Clone, Default)]
pub struct NamedDevices {
    /// Empty for a lease that has none.
    pub name: String,
    pub lease: Option<u64>,
    pub uuids: Vec<String>,
    pub gpu_minors: Vec<u32>,
    pub cap_minors: Vec<u32>,
}

impl NamedDevices {
    /// A lease's device as a client knows it, which is without the minors.
    pub fn of_lease(lease: &Lease) -> Self {
        let (name, uuids) = (lease.name.clone().unwrap_or_default(), lease.uuid.iter().cloned().collect());
        Self { name, lease: Some(lease.id), uuids, ..Self::default() }
    }

    /// The variables that point a program at these devices.
    pub fn variables(&self) -> [(&'static str, String); 3] {
        let uuids = self.uuids.join(",");
        let owner = self.lease.map_or(("MIGD_INSTANCE", self.name.clone()), |id| ("MIGD_LEASE", id.to_string()));
        [("CUDA_VISIBLE_DEVICES", uuids.clone()), ("NVIDIA_VISIBLE_DEVICES", uuids), owner]
    }
}

/// The variables for systemd's `EnvironmentFile=`.
pub fn environment_file(devices: &NamedDevices) -> String {
    devices.variables().iter().map(|(name, value)| format!("{name}={value}\n")).collect()
}

/// What every container with a GPU needs: libraries, hooks and control nodes.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CommonEdits {
    cdi_version: String,
    kind: String,
    container_edits: Value,
}

/// A device node, by its name under `/dev` and where the host has it.
pub struct DeviceNode {
    pub name: String,
    pub host_path: Option<PathBuf>,
}

impl CommonEdits {
    /// Takes them from NVIDIA's own spec, in YAML or JSON. `None` for any other file.
    pub fn from_nvidia(spec: &str) -> Option<Self> {
        serde_saphyr::from_str::<Self>(spec).ok().filter(|spec| spec.kind == NVIDIA_KIND)
    }

    /// The little that can be given without that spec.
    pub fn of_nodes(nodes: &[DeviceNode]) -> Self {
        let container_edits = json!({ "deviceNodes": device_nodes(nodes) });
        Self { cdi_version: CDI_VERSION.to_owned(), kind: CDI_KIND.to_owned(), container_edits }
    }
}

/// The spec of the one device `nvidia.com/migd=NAME`.
pub fn cdi_spec(devices: &NamedDevices, nodes: &[DeviceNode], common: &CommonEdits) -> String {
    let number = |version: &&str| version.split('.').map(|part| part.parse().unwrap_or(0)).collect::<Vec<u32>>();
    let version = std::cmp::max_by_key(CDI_VERSION, &common.cdi_version, number);
    // NVIDIA's runtime would take NVIDIA_VISIBLE_DEVICES for a second request.
    let variables = devices.variables().into_iter().filter(|(name, _)| *name != "NVIDIA_VISIBLE_DEVICES");
    let env: Vec<String> = variables.map(|(name, value)| format!("{name}={value}")).collect();
    let device = json!({ "name": devices.name, "containerEdits": { "env": env, "deviceNodes": device_nodes(nodes) } });
    let spec = json!({ "cdiVersion": version, "kind": CDI_KIND, "devices": [device], "containerEdits": common.container_edits });
    format!("{spec:#}\n")
}

fn device_nodes(nodes: &[DeviceNode]) -> Vec<Value> {
    let entry = |node: &DeviceNode| {
        let path = Path::new("/dev").join(&node.name);
        match node.host_path.as_ref().filter(|host_path| **host_path != path) {
            Some(host_path) => json!({ "path": path.to_string_lossy(), "hostPath": host_path.to_string_lossy() }),
            None => json!({ "path": path.to_string_lossy() }),
        }
    };
    nodes.iter().map(entry).collect()
}
