//! The files through which services and containers reach a named lease.

use super::site::Site;
use crate::device_files::{self, Source};
use crate::model::{Access, Fault, GuardedGpu, Lease, Opening};
use crate::publish::NamedDevices;
use crate::store::{Choice, LeaseRecord, Ledger, Stage};

/// Writes the files of those leases that have a name and an instance.
pub fn write<'r>(site: &Site<'_>, records: impl IntoIterator<Item = &'r LeaseRecord>) -> Result<(), Fault> {
    let all: Vec<NamedDevices> = records.into_iter().filter_map(named_devices).collect();
    device_files::write(site.store, &*site.driver, Source::Lease, &all)
}

/// A lease as its owner is told of it, with what its CDI device lacks.
pub fn with_warning(site: &Site<'_>, mut lease: Lease) -> Lease {
    let missing = |name| device_files::missing_libraries(site.store, &*site.driver, Source::Lease, name);
    lease.warnings.extend(lease.name.as_deref().and_then(missing));
    lease
}

/// Takes away whatever leads to a lease's instance: its files. What stays is logged.
pub fn remove(site: &Site<'_>, record: &LeaseRecord) {
    if let Some(name) = &record.terms.name {
        let removed = device_files::remove(site.store, Source::Lease, &name.to_string());
        removed.unwrap_or_else(|error| tracing::warn!("{error}"));
    }
}

/// Takes away the files that outlived their leases.
pub fn sweep(site: &Site<'_>, records: &[LeaseRecord]) {
    let all: Vec<NamedDevices> = records.iter().filter_map(named_devices).collect();
    device_files::sweep(site.store, Source::Lease, all.iter().map(|devices| devices.name.as_str()));
}

fn named_devices(record: &LeaseRecord) -> Option<NamedDevices> {
    let (terms, device) = (&record.terms, record.device.as_ref().filter(|_| record.stage == Stage::Made)?);
    Some(NamedDevices {
        name: terms.name.as_ref()?.to_string(),
        lease: Some(terms.id),
        uuids: device.uuid.iter().cloned().collect(),
        gpu_minors: device.gpu_minor.into_iter().collect(),
        cap_minors: device.cap_minors.clone(),
        graphics: Vec::from_iter(terms.profile.has_graphics().then_some(terms.address)),
    })
}

/// Opens each lease's devices to its owner, and closes the rest of the pools.
pub fn enforce_access(site: &Site<'_>, choice: &Choice, ledger: &Ledger) -> Result<(), Fault> {
    let gpus = site.inventory.gpus();
    if gpus.is_empty() && choice.has_any_pool() && site.settings.private {
        return Ok(());
    }
    let pools = gpus.iter().filter(|gpu| site.settings.private && choice.has_pool(gpu));
    let opening = |record: &LeaseRecord| Opening {
        lease: record.terms.id,
        name: record.terms.name.as_ref().map(ToString::to_string),
        uid: record.terms.uid,
        user: record.terms.user.clone(),
        cap_minors: record
            .device
            .iter()
            .filter(|_| record.stage == Stage::Made)
            .flat_map(|it| it.cap_minors.clone())
            .collect(),
        gpu_minors: Vec::new(),
    };
    site.driver.enforce_access(&Access {
        pools: pools.filter_map(|gpu| GuardedGpu::of(gpu, |instance| instance.lease.is_none())).collect(),
        openings: ledger.leases.iter().map(opening).collect(),
    })
}
