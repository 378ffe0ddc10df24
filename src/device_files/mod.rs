//! The environment file and the CDI spec through which services and containers reach devices by name.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::backoff::Backoff;
use crate::gpu::Driver;
use crate::model::Fault;
use crate::publish::{CdiSpec, DeviceNode, NamedDevices, environment_file};
use crate::store::{Lock, LockKind, Store, StoreError};

const CONTROL_NODES: [&str; 4] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset"];
/// How long a writer waits for another. One that takes longer is waiting for nvidia-ctk, and is not writing.
const LOCK_WAIT: Duration = Duration::from_secs(5);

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
    if all.is_empty() {
        return Ok(());
    }
    let _lock = lock(store);
    // NVIDIA's refresh writes no spec while the host has no device, and at a boot it runs only after the gate.
    let nvidias = spec_to_follow(store, || CdiSpec::of_json(&driver.generate_cdi_spec()?));
    let node = |name: String| DeviceNode { host_path: driver.device_node(&name), name };
    let is_there = |node: &DeviceNode| node.host_path.is_some();
    let control: Vec<DeviceNode> = CONTROL_NODES.map(String::from).into_iter().map(node).filter(is_there).collect();
    for devices in all {
        let caps = devices.cap_minors.iter().map(|minor| format!("nvidia-caps/nvidia-cap{minor}"));
        let own = devices.gpu_minors.iter().map(|minor| format!("nvidia{minor}")).chain(caps).map(node);
        let graphics = devices.graphics.iter().flat_map(|gpu| driver.graphics_nodes(*gpu)).map(node).filter(is_there);
        let mut spec = CdiSpec::new(devices, &own.chain(graphics).collect::<Vec<_>>(), &control);
        if let Some(lease) = devices.lease.filter(|_| driver.admits_containers()) {
            spec.admit_containers(lease);
        }
        nvidias.iter().for_each(|nvidias| spec.follow(nvidias));
        let [environment, cdi] = source.paths(store, &devices.name);
        store.publish(&cdi, &spec.text())?;
        store.publish(&environment, &environment_file(devices))?;
    }
    Ok(())
}

/// Brings every spec of migd's in line with NVIDIA's. It needs neither the driver nor a job's lock, so that it can run
/// as part of NVIDIA's refresh, before any container starts.
pub fn follow_nvidia(store: &Store) -> Result<(), StoreError> {
    if !has_cdi_devices(store) {
        return Ok(());
    }
    let _lock = lock(store);
    let Some(nvidias) = spec_to_follow(store, || None) else { return Ok(()) };
    own_specs(store).try_for_each(|(path, mut spec)| {
        spec.follow(&nvidias);
        store.publish(&path, &spec.text())
    })
}

/// Whether any lease or name has a CDI device.
pub fn has_cdi_devices(store: &Store) -> bool {
    store.files_in(&store.paths().cdi).iter().any(|path| is_own_spec(path))
}

/// A warning if a name's CDI device lacks the driver's libraries. Simulated GPUs have no control node, and need none.
pub fn missing_libraries(store: &Store, driver: &dyn Driver, source: Source, name: &str) -> Option<String> {
    driver.device_node("nvidiactl")?;
    let [_, cdi] = source.paths(store, name);
    CdiSpec::of_json(&store.text(&cdi)?)?.host_files().next().is_none().then(|| {
        format!(
            "a container with nvidia.com/migd={name} gets no driver libraries, because NVIDIA has no CDI spec here \
             and nvidia-ctk made none; install the NVIDIA Container Toolkit, or see `journalctl -u migd`"
        )
    })
}

/// Whether a name has its environment file.
pub fn exists(store: &Store, source: Source, name: &str) -> bool {
    let [environment, _] = source.paths(store, name);
    store.text(&environment).is_some()
}

/// Removes the files of a name.
pub fn remove(store: &Store, source: Source, name: &str) -> Result<(), StoreError> {
    let _lock = lock(store);
    let [environment, cdi] = source.paths(store, name).map(|path| store.unpublish(&path));
    environment.and(cdi)
}

/// Removes the files of every name but these, because a stale device could lead to another's instance.
pub fn sweep<'n>(store: &Store, source: Source, names: impl IntoIterator<Item = &'n str>) {
    let wanted: HashSet<PathBuf> = names.into_iter().flat_map(|name| source.paths(store, name)).collect();
    let mut files = store.files_in(&store.paths().cdi);
    files.retain(|path| path.file_name().is_some_and(|name| source.owns_cdi_file(&name.to_string_lossy())));
    files.extend(store.files_in(&store.paths().runtime.join(source.folder())));
    for path in files.iter().filter(|path| !wanted.contains(*path)) {
        let _lock = lock(store);
        store.unpublish(path).unwrap_or_else(|error| tracing::warn!("{error}"));
    }
}

/// Keeps [`follow_nvidia`] from writing back a spec that another process has just changed or removed.
fn lock(store: &Store) -> Option<Lock> {
    let mut pauses = Backoff::between(Duration::from_millis(1), Duration::from_millis(20)).within(LOCK_WAIT);
    loop {
        match (store.try_lock(LockKind::CdiSpecs), pauses.next_pause()) {
            (Ok(None), Some(pause)) => std::thread::sleep(pause),
            (lock, _) => return lock.ok().flatten(),
        }
    }
}

/// The spec to take libraries, hooks and control nodes from: NVIDIA's, else one of migd's that has them, else a new one.
/// One that names missing files, as after a driver upgrade, is the last resort.
fn spec_to_follow(store: &Store, generate: impl FnOnce() -> Option<CdiSpec>) -> Option<CdiSpec> {
    let paths = store.paths();
    // As CDI has it, the runtime folder outranks the one in `/etc`.
    let files = [&paths.cdi, &paths.static_cdi].into_iter().flat_map(|folder| store.files_in(folder));
    let files = files.filter(|path| is_spec(path) && !is_own_spec(path));
    let is_current = |spec: &CdiSpec| spec.host_files().all(Path::exists);
    let mut outdated = None;
    for spec in files.filter_map(|path| CdiSpec::of_nvidia(&store.text(&path)?)) {
        if is_current(&spec) {
            return Some(spec);
        }
        outdated.get_or_insert(spec);
    }
    let own = own_specs(store).map(|(_, spec)| spec).find(|it| it.host_files().next().is_some() && is_current(it));
    own.or_else(generate).or(outdated)
}

fn own_specs(store: &Store) -> impl Iterator<Item = (PathBuf, CdiSpec)> {
    let files = store.files_in(&store.paths().cdi).into_iter().filter(|path| is_own_spec(path));
    files.filter_map(|path| CdiSpec::of_json(&store.text(&path)?).map(|spec| (path, spec)))
}

fn is_spec(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "yaml" || extension == "json")
}

fn is_own_spec(path: &Path) -> bool {
    is_spec(path) && path.file_name().is_some_and(|name| is_own_cdi_file(&name.to_string_lossy()))
}
