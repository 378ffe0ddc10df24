//! What a job does to names: it binds their units, takes their files away, and gives them their new instances.

use super::state::Job;
use crate::device_files::{self, Source};
use crate::engine::events::id;
use crate::engine::names::{self, Writing};
use crate::engine::request::host_plan::HostPlan;
use crate::engine::request::name_sites::{Site, is_concerned, sites};
use crate::engine::request::target::Targets;
use crate::model::{Fault, GpuRef, NameFate, Observation, Want};
use crate::store::{Choice, NamePart, NameRecord};

/// Whether the job has anything to do with bound units. On most hosts no job has.
pub fn has_bindings(job: &Job<'_>) -> bool {
    let choices = [Some(job.saved()), job.record.choice.as_ref(), job.record.replaces.as_ref()];
    choices.into_iter().flatten().any(|choice| !choice.bindings().is_empty())
}

/// Has the service manager take the bindings of the stored state. Store the job first.
pub fn bind(job: &Job<'_>) -> Result<(), Fault> {
    if has_bindings(job) { job.host().bind(&job.context.store.bindings(&job.context.host.boot_id()?)) } else { Ok(()) }
}

/// Gives each name of `targets` the instance that the latest read shows for it, and takes away the names that have none.
pub fn assign(job: &mut Job<'_>, targets: &Targets) -> Result<(), Fault> {
    let mut records = job.context.store.names();
    if records.is_empty() && !targets.values().any(|target| target.want.has_names()) {
        return Ok(());
    }
    let (observation, lasting) = (job.observation(), job.lasting_choice());
    let sites = sites(observation, targets, &HostPlan::of_gpus(targets, observation).plans, lasting);
    let replaced: Vec<NameRecord> = records.extract_if(.., |record| is_concerned(record, &sites, targets)).collect();
    let new: Vec<NameRecord> =
        sites.iter().filter_map(|(name, site)| record(name, site, observation, lasting)).collect();
    for NameRecord { name, parts, .. } in &new {
        if !replaced.iter().any(|old| old.name == *name && old.parts == *parts) {
            names::remove_files(job.context, name)?;
            let uuids = parts.iter().flat_map(|part| part.uuids.clone()).collect::<Vec<_>>().join(", ");
            tracing::info!(
                message_id = id::NAME_ASSIGNED,
                migd_job = job.report.id,
                migd_name = name,
                "{name} is {uuids}"
            );
        }
    }
    records.extend(new);
    records.sort_by(|a, b| a.name.cmp(&b.name));
    job.context.store.set_names(records)?;
    job.gpus.mark_names();
    Ok(())
}

/// A name's record, if all its devices are there.
fn record(name: &str, site: &Site, observation: &Observation, lasting: &Choice) -> Option<NameRecord> {
    let gpus: Vec<_> = site.places.iter().filter_map(|(address, _)| observation.gpu(*address)).collect();
    let is_saved_whole =
        gpus.iter().filter_map(|gpu| lasting.want(gpu)).any(|want| matches!(want, Want::Whole(it) if it.name == name));
    let is_among = |device: &GpuRef| gpus.iter().any(|gpu| device.matches(gpu));
    let is_repeated = site.places.len() > 1 && !site.is_whole();
    if site.is_pending || is_repeated || (is_saved_whole && !lasting.gpus_named(name).all(is_among)) {
        return None;
    }
    let parts = site.places.iter().map(|(address, start)| NamePart::of(observation.gpu(*address)?, *start));
    let units = lasting.instance_names().find(|binding| binding.name == name).map(|binding| binding.units.clone());
    Some(NameRecord { name: name.to_owned(), units: units.unwrap_or_default(), parts: parts.collect::<Option<_>>()? })
}

/// Writes the files of the names whose devices the latest read shows, and removes those of the others.
pub fn publish(job: &Job<'_>, writing: Writing) -> Result<(), Fault> {
    if job.context.store.names().is_empty() && job.report.names.is_empty() {
        return Ok(());
    }
    let gpus = if job.gpus.has_no_driver() { &[] } else { &job.observation().gpus[..] };
    names::publish(job.context, &job.settings, &names::usable(job.context, gpus), writing)
}

/// Warns once if the CDI devices of new names lack the driver's libraries. At a boot NVIDIA's spec may be yet to come.
pub fn warn_of_missing_libraries(job: &mut Job<'_>) {
    let new = job.report.names.iter().find(|name| name.fate == NameFate::New && !job.rules().is_fresh_start);
    let missing = new.and_then(|new| {
        let driver = (job.context.driver)(&job.settings);
        device_files::missing_libraries(&job.context.store, &*driver, Source::Layout, &new.name)
    });
    missing.into_iter().for_each(|warning| job.warn(warning));
}

/// Takes the names off the GPUs that the saved choice no longer manages, and unbinds their units. It stops none.
pub fn release(job: &Job<'_>, is_released: impl Fn(&NameRecord) -> bool) -> Result<(), Fault> {
    let mut records = job.context.store.names();
    let released: Vec<NameRecord> = records.extract_if(.., |record| is_released(record)).collect();
    // Unbind first, so that a unit which restarts meanwhile does not miss its file.
    bind(job)?;
    released.iter().try_for_each(|record| names::remove_files(job.context, &record.name))?;
    Ok(job.context.store.set_names(records)?)
}
