//! The environment file and the CDI spec through which services and containers reach devices by name.

use std::path::PathBuf;

use crate::gpu::Driver;
use crate::model::Fault;
use crate::publish::{CommonEdits, DeviceNode, NamedDevices, cdi_spec, environment_file};
use crate::store::{Store, StoreError};

const CONTROL_NODES: [&str; 3] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"];

/// What gives devices a name. Each has files of its own, so that neither sweeps away the other's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Lease,
    Layout,
}

impl Source {
    /// The folder of its environment files, under the runtime folder.
    fn folder(self) -> &'static str {
        match self {
            Self::Lease => "leases",
            Self::Layout => "instances",
        }
    }

    /// Each name has a spec of its own, so that a change to one never hides another from a starting container.
    fn cdi_prefix(self) -> &'static str {
        match self {
            Self::Lease => "migd-",
            Self::Layout => "migd.instance.",
        }
    }

    fn owns_cdi_file(self, name: &str) -> bool {
        name.trim_start_matches('.').starts_with(self.cdi_prefix())
    }

    /// The environment file and the CDI spec of a name.
    fn paths(self, store: &Store, name: &str) -> [PathBuf; 2] {
        let paths = store.paths();
        [
            paths.runtime.join(self.folder()).join(format!("{name}.env")),
            paths.cdi.join(format!("{}{name}.json", self.cdi_prefix())),
        ]
    }
}

/// Whether migd itself writes this file of a CDI folder.
pub fn is_own_cdi_file(name: &str) -> bool {
    [Source::Lease, Source::Layout].iter().any(|source| source.owns_cdi_file(name))
}

/// Writes the files of each name. The environment file comes last, because a bound unit may start once it exists.
pub fn write(store: &Store, driver: &dyn Driver, source: Source, all: &[NamedDevices]) -> Result<(), Fault> {
    let mut common = None;
    for devices in all {
        let caps = devices.cap_minors.iter().map(|minor| format!("nvidia-caps/nvidia-cap{minor}"));
        let names = devices.gpu_minors.iter().map(|minor| format!("nvidia{minor}")).chain(caps);
        let nodes: Vec<DeviceNode> = names.map(|name| node(driver, name)).collect();
        let [environment, cdi] = source.paths(store, &devices.name);
        let common = common.get_or_insert_with(|| common_edits(store, driver));
        store.publish(&cdi, &cdi_spec(devices, &nodes, common))?;
        store.publish(&environment, &environment_file(devices))?;
    }
    Ok(())
}

/// Whether a name has its environment file.
pub fn exists(store: &Store, source: Source, name: &str) -> bool {
    let [environment, _] = source.paths(store, name);
    store.text(&environment).is_some()
}

/// Removes the files of a name.
pub fn remove(store: &Store, source: Source, name: &str) -> Result<(), StoreError> {
    let [environment, cdi] = source.paths(store, name).map(|path| store.unpublish(&path));
    environment.and(cdi)
}

/// Removes the files of every name but these, because a stale device could lead to another's instance.
pub fn sweep<'n>(store: &Store, source: Source, names: impl IntoIterator<Item = &'n str>) {
    let wanted: Vec<PathBuf> = names.into_iter().flat_map(|name| source.paths(store, name)).collect();
    let mut files = store.files_in(&store.paths().cdi);
    files.retain(|path| path.file_name().is_some_and(|name| source.owns_cdi_file(&name.to_string_lossy())));
    files.extend(store.files_in(&store.paths().runtime.join(source.folder())));
    for path in files.iter().filter(|path| !wanted.contains(path)) {
        store.unpublish(path).unwrap_or_else(|error| tracing::warn!("{error}"));
    }
}

/// As CDI has it, the runtime folder outranks the one in `/etc`.
fn common_edits(store: &Store, driver: &dyn Driver) -> CommonEdits {
    let paths = store.paths();
    let files = [&paths.cdi, &paths.static_cdi].into_iter().flat_map(|folder| store.files_in(folder));
    let mut specs = files.filter(|path| {
        path.extension().is_some_and(|extension| extension == "yaml" || extension == "json")
            && path.file_name().is_some_and(|name| !is_own_cdi_file(&name.to_string_lossy()))
    });
    specs.find_map(|path| CommonEdits::from_nvidia(&store.text(&path)?)).unwrap_or_else(|| {
        let nodes = CONTROL_NODES.map(|name| node(driver, name.to_owned()));
        CommonEdits::of_nodes(&nodes.into_iter().filter(|node| node.host_path.is_some()).collect::<Vec<_>>())
    })
}

fn node(driver: &dyn Driver, name: String) -> DeviceNode {
    DeviceNode { host_path: driver.device_node(&name), name }
}
