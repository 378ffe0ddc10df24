//! The files through which services and containers reach a named lease.

use std::path::PathBuf;

use super::site::Site;
use super::view;
use crate::model::{Fault, LeaseName};
use crate::publish::{CommonEdits, DeviceNode, cdi_spec, environment_file};
use crate::store::{LeaseRecord, Stage};

/// Each lease has a spec of its own, so that a change to one never hides another from a starting container.
const CDI_PREFIX: &str = "migd-";
const CONTROL_NODES: [&str; 3] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"];

/// Whether migd itself writes this file of a CDI folder.
pub fn is_own_cdi_file(name: &str) -> bool {
    name.trim_start_matches('.').starts_with(CDI_PREFIX)
}

/// Writes the files of those leases that have a name and an instance.
pub fn write<'r>(site: &Site<'_>, records: impl IntoIterator<Item = &'r LeaseRecord>) -> Result<(), Fault> {
    let mut common = None;
    for record in records.into_iter().filter(|record| record.stage == Stage::Made) {
        let (Some(name), Some(device)) = (&record.terms.name, &record.device) else { continue };
        let caps = device.cap_minors.iter().map(|minor| format!("nvidia-caps/nvidia-cap{minor}"));
        let names = device.gpu_minor.iter().map(|minor| format!("nvidia{minor}")).chain(caps);
        let nodes: Vec<DeviceNode> = names.map(|name| node(site, name)).collect();
        let (lease, [environment, cdi]) = (view::lease(record), paths(site, name));
        site.store.publish(&environment, &environment_file(&lease))?;
        let common = common.get_or_insert_with(|| common_edits(site));
        site.store.publish(&cdi, &cdi_spec(&name.to_string(), &lease, &nodes, common))?;
    }
    Ok(())
}

/// Takes away whatever leads to a lease's instance: its files and its device nodes. What stays is logged.
pub fn remove(site: &Site<'_>, record: &LeaseRecord) {
    for path in record.terms.name.iter().flat_map(|name| paths(site, name)) {
        site.store.unpublish(&path).unwrap_or_else(|error| tracing::warn!("{error}"));
    }
    if let Some(device) = &record.device {
        site.driver.remove_device_nodes(&device.cap_minors).unwrap_or_else(|error| tracing::warn!("{error}"));
    }
}

/// Takes away the files that outlived their leases, because a stale device could name another lease's nodes.
pub fn sweep(site: &Site<'_>, records: &[LeaseRecord]) {
    let names = records.iter().filter(|record| record.stage == Stage::Made).flat_map(|record| &record.terms.name);
    let wanted: Vec<PathBuf> = names.flat_map(|name| paths(site, name)).collect();
    let folders = site.store.paths();
    let mut files = site.store.files_in(&folders.cdi);
    files.retain(|path| path.file_name().is_some_and(|name| is_own_cdi_file(&name.to_string_lossy())));
    files.extend(site.store.files_in(&folders.runtime.join("leases")));
    for path in files.iter().filter(|path| !wanted.contains(path)) {
        site.store.unpublish(path).unwrap_or_else(|error| tracing::warn!("{error}"));
    }
}

fn paths(site: &Site<'_>, name: &LeaseName) -> [PathBuf; 2] {
    let paths = site.store.paths();
    [paths.runtime.join(format!("leases/{name}.env")), paths.cdi.join(format!("{CDI_PREFIX}{name}.json"))]
}

/// As CDI has it, the runtime folder outranks the one in `/etc`.
fn common_edits(site: &Site<'_>) -> CommonEdits {
    let paths = site.store.paths();
    let files = [&paths.cdi, &paths.static_cdi].into_iter().flat_map(|folder| site.store.files_in(folder));
    let mut specs = files.filter(|path| {
        path.extension().is_some_and(|extension| extension == "yaml" || extension == "json")
            && path.file_name().is_some_and(|name| !is_own_cdi_file(&name.to_string_lossy()))
    });
    specs.find_map(|path| CommonEdits::from_nvidia(&site.store.text(&path)?)).unwrap_or_else(|| {
        let nodes = CONTROL_NODES.map(|name| node(site, name.to_owned()));
        CommonEdits::of_nodes(&nodes.into_iter().filter(|node| node.host_path.is_some()).collect::<Vec<_>>())
    })
}

fn node(site: &Site<'_>, name: String) -> DeviceNode {
    DeviceNode { host_path: site.driver.device_node(&name), name }
}
