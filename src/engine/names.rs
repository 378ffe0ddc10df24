//! The names that the layout's instances have now: their marks in a read of the GPUs, and their files.
//!
//! A bound unit requires its name's environment file. So the file exists only while the name's own devices do.

use super::context::Context;
use crate::device_files::{self, Source};
use crate::model::{
    Fault, Gpu, GpuInstance, Grant, Holder, Maintenance, Observation, Process, ProfileName, Settings, Want,
};
use crate::publish::NamedDevices;
use crate::store::{Choice, NameRecord};

/// The names whose own devices are still on these GPUs.
pub fn intact(context: &Context, gpus: &[Gpu]) -> Vec<NameRecord> {
    let mut records = context.store.names();
    records.retain(|record| record.is_intact(gpus));
    records
}

/// Marks each [`intact`] name, and its units as holders, on its devices. It replaces any earlier marks.
pub fn mark(observation: &mut Observation, records: &[NameRecord]) {
    for gpu in &mut observation.gpus {
        let address = gpu.address;
        let at = |start: Option<u32>| {
            records.iter().find(|record| record.parts.iter().any(|part| (part.address, part.start) == (address, start)))
        };
        gpu.instance_name = at(None).map(|record| record.name.clone());
        for instance in gpu.mig.iter_mut().flat_map(|mig| &mut mig.instances) {
            instance.name = at(Some(instance.placement.start)).map(|record| record.name.clone());
        }
        for device in gpu.device_holders() {
            device.allocated_to.retain(|holder| holder.service().is_none());
            let units = at(device.start).into_iter().flat_map(|record| &record.units);
            device.allocated_to.extend(units.cloned().map(Holder::Service));
        }
    }
}

/// Adds to the users of each name's devices the processes that have its variables or its CDI device, because they lose
/// their work with the instance although they are not on it.
///
/// The same goes for an instance in a pool that is neither saved nor leased, as after damage to the ledger. If the search
/// fails, each of these devices counts as held.
pub fn add_grantees(context: &Context, observation: &mut Observation, records: &[NameRecord], saved: &Choice) {
    let mut grants: Vec<Grant> = records.iter().map(|record| Grant::new(None, &record.name, record.uuids())).collect();
    for gpu in observation.gpus.iter().filter(|gpu| saved.has_pool(gpu)) {
        let is_saved = |it: &GpuInstance| {
            saved.placements.get(&gpu.address).into_iter().flatten().any(|own| own.unnamed() == it.placed())
        };
        let strays = gpu.instances().filter(|it| it.lease.is_none() && !is_saved(it));
        grants.extend(strays.flat_map(|it| &it.compute).filter_map(|it| it.uuid.clone()).map(Grant::of_lost_lease));
    }
    if grants.is_empty() {
        return;
    }
    // A second search passes over the process that made the first hang.
    let search = || context.host.grantees(&grants, &[]);
    let found = search().or_else(|_| search());
    for device in observation.gpus.iter_mut().flat_map(Gpu::device_holders) {
        let Some(own) = grants.iter().position(|grant| device.uuid.is_some_and(|it| grant.uuids.contains(it))) else {
            continue;
        };
        let Ok(found) = &found else {
            device
                .users
                .push(Process { command: Some("unknown: a read of /proc hangs".to_owned()), ..Process::new(0) });
            continue;
        };
        for pid in found.get(own).into_iter().flatten() {
            if device.users.iter().all(|user| user.pid != *pid) {
                device.users.push(context.host.describe(*pid));
            }
        }
    }
}

/// How the names on a GPU differ from those of `want`.
pub fn differences(gpu: &Gpu, want: &Want) -> Vec<String> {
    let missing = want.bindings().into_iter().filter(|binding| gpu.names().all(|(name, _)| *name != binding.name));
    missing.map(|binding| format!("{} has no instance", binding.name)).collect()
}

/// Whether maintenance keeps a name's units down.
pub fn is_withheld(record: &NameRecord, maintenance: Option<&Maintenance>) -> bool {
    !record.units.is_empty() && maintenance.is_some_and(|it| record.parts.iter().any(|part| it.covers(part.address)))
}

/// The names that should have their files on these GPUs.
pub fn usable(context: &Context, gpus: &[Gpu]) -> Vec<NameRecord> {
    let mut records = intact(context, gpus);
    let maintenance = if records.is_empty() { None } else { context.store.maintenance().map(|record| record.terms) };
    records.retain(|record| !is_withheld(record, maintenance.as_ref()));
    records
}

pub fn has_files(context: &Context, name: &str) -> bool {
    device_files::exists(&context.store, Source::Layout, name)
}

pub fn remove_files(context: &Context, name: &str) -> Result<(), Fault> {
    Ok(device_files::remove(&context.store, Source::Layout, name)?)
}

/// Which names get their files written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Writing {
    All,
    /// Only those that have none, because their services are down meanwhile.
    Missing,
}

/// Gives these names their files, and removes those of any other.
pub fn publish(context: &Context, settings: &Settings, records: &[NameRecord], writing: Writing) -> Result<(), Fault> {
    device_files::sweep(&context.store, Source::Layout, records.iter().map(|record| record.name.as_str()));
    let devices = |record @ NameRecord { name, parts, .. }: &NameRecord| NamedDevices {
        name: name.clone(),
        uuids: record.uuids(),
        gpu_minors: parts.iter().filter_map(|part| part.gpu_minor).collect(),
        cap_minors: parts.iter().flat_map(|part| part.cap_minors.clone()).collect(),
        graphics: parts
            .iter()
            .filter(|it| it.profile.as_ref().is_none_or(ProfileName::has_graphics))
            .map(|it| it.address)
            .collect(),
        lease: None,
    };
    let due = records.iter().filter(|record| writing == Writing::All || !has_files(context, &record.name));
    let all: Vec<NamedDevices> = due.map(devices).collect();
    device_files::write(&context.store, &*(context.driver)(settings), Source::Layout, &all)
}
