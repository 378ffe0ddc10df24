//! The files through which services and containers reach a named lease.

use super::site::Site;
use crate::device_files::{self, Source};
use crate::model::{Fault, Lease, ProfileName};
use crate::publish::NamedDevices;
use crate::store::{Device, LeaseRecord, Ledger};

/// The named leases whose files have been written. `None` while it is not known what the folders hold.
#[derive(Default)]
pub struct NamedFiles(Option<Vec<NamedDevices>>);

impl NamedFiles {
    /// Gives each named lease that has its devices its files, and removes all others.
    pub fn follow(&mut self, site: &Site, ledger: &Ledger) -> Result<(), Fault> {
        let wanted: Vec<NamedDevices> = ledger.leases.iter().filter_map(named_devices).collect();
        let written = self.0.take();
        if written
            .as_ref()
            .is_none_or(|written| written.iter().any(|old| wanted.iter().all(|new| new.name != old.name)))
        {
            device_files::sweep(&site.store, Source::Lease, wanted.iter().map(|devices| devices.name.as_str()));
        }
        let new: Vec<NamedDevices> =
            wanted.iter().filter(|it| !written.iter().flatten().any(|old| old == *it)).cloned().collect();
        device_files::write(&site.store, &*site.driver, Source::Lease, &new)?;
        self.0 = Some(wanted);
        Ok(())
    }
}

/// A lease as its owner is told of it, with what its CDI device lacks.
pub fn with_warning(site: &Site, mut lease: Lease) -> Lease {
    let missing = |name| device_files::missing_libraries(&site.store, &*site.driver, Source::Lease, name);
    lease.warnings.extend(lease.name.as_deref().and_then(missing));
    lease
}

fn named_devices(lease: &LeaseRecord) -> Option<NamedDevices> {
    let name = lease.name.as_ref().filter(|_| lease.is_granted && lease.has_all_devices())?.to_string();
    let identities = || lease.devices.iter().filter_map(Device::made);
    let graphics =
        lease.devices.iter().filter(|device| device.profile.instance().is_none_or(ProfileName::has_graphics));
    Some(NamedDevices {
        name,
        lease: Some(lease.id),
        uuids: identities().map(|identity| identity.uuid.clone()).collect(),
        gpu_minors: identities().filter_map(|identity| identity.gpu_minor).collect(),
        cap_minors: identities().flat_map(|identity| identity.cap_minors.clone()).collect(),
        graphics: graphics.map(|device| device.address).collect(),
    })
}
