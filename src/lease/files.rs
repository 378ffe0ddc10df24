//! The files through which services and containers reach a named lease.

use super::site::Site;
use super::view;
use crate::device_files::{self, Source};
use crate::model::Fault;
use crate::publish::NamedDevices;
use crate::store::{LeaseRecord, Stage};

/// Writes the files of those leases that have a name and an instance.
pub fn write<'r>(site: &Site<'_>, records: impl IntoIterator<Item = &'r LeaseRecord>) -> Result<(), Fault> {
    let all: Vec<NamedDevices> = records.into_iter().filter_map(named_devices).collect();
    device_files::write(site.store, &*site.driver, Source::Lease, &all)
}

/// Takes away whatever leads to a lease's instance: its files and its device nodes. What stays is logged.
pub fn remove(site: &Site<'_>, record: &LeaseRecord) {
    if let Some(name) = &record.terms.name {
        let removed = device_files::remove(site.store, Source::Lease, &name.to_string());
        removed.unwrap_or_else(|error| tracing::warn!("{error}"));
    }
    if let Some(device) = &record.device {
        site.driver.remove_device_nodes(&device.cap_minors).unwrap_or_else(|error| tracing::warn!("{error}"));
    }
}

/// Takes away the files that outlived their leases.
pub fn sweep(site: &Site<'_>, records: &[LeaseRecord]) {
    let all: Vec<NamedDevices> = records.iter().filter_map(named_devices).collect();
    device_files::sweep(site.store, Source::Lease, all.iter().map(|devices| devices.name.as_str()));
}

fn named_devices(record: &LeaseRecord) -> Option<NamedDevices> {
    let device = record.device.as_ref().filter(|_| record.stage == Stage::Made && record.terms.name.is_some())?;
    Some(NamedDevices {
        gpu_minors: device.gpu_minor.into_iter().collect(),
        cap_minors: device.cap_minors.clone(),
        ..NamedDevices::of_lease(&view::lease(record))
    })
}
