//! The devices of a name or of a lease, as an environment file and as a CDI spec.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::model::{Grant, PciAddress};

/// The first version with `hostPath`, and with device names that start with a digit.
const CDI_VERSION: &str = "0.5.0";
const CDI_KIND: &str = "nvidia.com/migd";
const NVIDIA_KIND: &str = "nvidia.com/gpu";
/// Keeps NVIDIA's runtime from adding the devices that an image asks for, which is usually all of them.
const NO_OTHER_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES=void";

/// The devices that a lease has, or that a layout has given a name.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NamedDevices {
    pub name: String,
    pub lease: Option<u64>,
    pub uuids: Vec<String>,
    pub gpu_minors: Vec<u32>,
    pub cap_minors: Vec<u32>,
    /// The GPUs whose `/dev/dri` nodes it has: whole ones, and those of a `+gfx` instance.
    pub graphics: Vec<PciAddress>,
}

impl NamedDevices {
    pub fn grant(&self) -> Grant {
        Grant::new(self.lease, &self.name, self.uuids.clone())
    }
}

/// The variables for systemd's `EnvironmentFile=`.
pub fn environment_file(devices: &NamedDevices) -> String {
    devices.grant().variables().iter().map(|(name, value)| format!("{name}={value}\n")).collect()
}

/// A device node, by its name under `/dev` and where the host has it.
pub struct DeviceNode {
    pub name: String,
    pub host_path: Option<PathBuf>,
}

/// A CDI spec, of NVIDIA's or of migd's own.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CdiSpec {
    cdi_version: String,
    kind: String,
    #[serde(default)]
    devices: Vec<Device>,
    /// What every device needs: libraries, hooks and control nodes.
    #[serde(default)]
    container_edits: Edits,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    container_edits: Edits,
}

/// Changes to a container. Each key of interest has a list, and unknown keys are passed on.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Edits(Map<String, Value>);

impl CdiSpec {
    /// Reads NVIDIA's spec of the GPUs, in YAML or JSON. `None` for any other file.
    pub fn of_nvidia(text: &str) -> Option<Self> {
        serde_saphyr::from_str::<Self>(text).ok().filter(|spec| spec.kind == NVIDIA_KIND)
    }

    /// Reads the first spec of a JSON text. nvidia-ctk may print further ones.
    pub fn of_json(text: &str) -> Option<Self> {
        serde_json::Deserializer::from_str(text).into_iter().next()?.ok()
    }

    /// The spec of the one device `nvidia.com/migd=NAME`. `control` is what it has until it follows NVIDIA's spec.
    ///
    /// It sets no `CUDA_VISIBLE_DEVICES`, because that would replace the container's own, and hide a second device.
    pub fn new(devices: &NamedDevices, nodes: &[DeviceNode], control: &[DeviceNode]) -> Self {
        let grant = devices.grant();
        let options = ["ro", "nosuid", "nodev", "noexec", "size=4k"];
        let mark =
            json!({ "hostPath": "tmpfs", "containerPath": grant.mount_point(), "type": "tmpfs", "options": options });
        let mut own = Edits::of_nodes(nodes);
        own.add("env", [format!("{}={}", grant.label.0, grant.label.1).into()]);
        own.add("mounts", [mark]);
        let mut common = Edits::of_nodes(control);
        common.add("env", [NO_OTHER_DEVICES.into()]);
        let devices = vec![Device { name: devices.name.clone(), container_edits: own }];
        Self { cdi_version: CDI_VERSION.to_owned(), kind: CDI_KIND.to_owned(), devices, container_edits: common }
    }

    /// Has the container's runtime admit it to a lease, once it has its cgroup and before its command starts.
    pub fn admit_containers(&mut self, lease: u64) {
        let arguments = ["migd", "--admit-container", &lease.to_string()].map(str::to_owned);
        let hook = json!({ "hookName": "createRuntime", "path": "/usr/bin/migd", "args": arguments, "timeout": 60 });
        self.devices.iter_mut().for_each(|device| device.container_edits.add("hooks", [hook.clone()]));
    }

    /// Takes from another spec all that is not particular to one instance.
    pub fn follow(&mut self, other: &Self) {
        let number = |version: &&str| version.split('.').map(|part| part.parse().unwrap_or(0)).collect::<Vec<u32>>();
        self.cdi_version = std::cmp::max_by_key(CDI_VERSION, &other.cdi_version, number).to_owned();
        let mut edits = other.container_edits.clone();
        for (key, items) in other.integrated_gpu(self).iter().flat_map(|device| &device.container_edits.0) {
            let is_shared = |item: &&Value| !item["path"].as_str().is_some_and(|it| it.starts_with("/dev/nvidia-caps"));
            edits.add(key, items.as_array().into_iter().flatten().filter(is_shared).cloned());
        }
        edits.add("env", [NO_OTHER_DEVICES.into()]);
        self.container_edits = edits;
    }

    /// The host's files that every container gets. The driver's libraries are among them.
    pub fn host_files(&self) -> impl Iterator<Item = &Path> {
        self.container_edits.paths("mounts", "hostPath").map(Path::new).filter(|path| path.is_absolute())
    }

    pub fn text(&self) -> String {
        format!("{:#}\n", json!(self))
    }

    /// The entry for the GPU of `own`, if it has the control nodes. NVIDIA's spec has them there on a Jetson.
    fn integrated_gpu(&self, own: &Self) -> Option<&Device> {
        let own_gpus: Vec<u32> = own.devices.iter().flat_map(Device::gpu_minors).collect();
        self.devices.iter().filter(|device| device.name != "all").find(|device| {
            let gpus: Vec<u32> = device.gpu_minors().collect();
            device.nodes().any(|node| node == "/dev/nvidiactl")
                && (gpus.is_empty() || gpus.iter().any(|minor| own_gpus.contains(minor)))
        })
    }
}

impl Device {
    fn nodes(&self) -> impl Iterator<Item = &str> {
        self.container_edits.paths("deviceNodes", "path")
    }

    fn gpu_minors(&self) -> impl Iterator<Item = u32> {
        self.nodes().filter_map(|node| node.strip_prefix("/dev/nvidia")?.parse().ok())
    }
}

impl Edits {
    fn of_nodes(nodes: &[DeviceNode]) -> Self {
        let entry = |node: &DeviceNode| {
            let path = Path::new("/dev").join(&node.name);
            match node.host_path.as_ref().filter(|host_path| **host_path != path) {
                Some(host_path) => json!({ "path": path.to_string_lossy(), "hostPath": host_path.to_string_lossy() }),
                None => json!({ "path": path.to_string_lossy() }),
            }
        };
        let mut edits = Self::default();
        edits.add("deviceNodes", nodes.iter().map(entry));
        edits
    }

    /// Adds to a list the items that it lacks.
    fn add(&mut self, key: &str, items: impl IntoIterator<Item = Value>) {
        for item in items {
            match self.0.entry(key).or_insert(Value::Null) {
                Value::Array(list) if list.contains(&item) => {}
                Value::Array(list) => list.push(item),
                other => *other = json!([item]),
            }
        }
    }

    fn paths(&self, key: &str, field: &'static str) -> impl Iterator<Item = &str> {
        self.0.get(key).and_then(Value::as_array).into_iter().flatten().filter_map(move |item| item[field].as_str())
    }
}
