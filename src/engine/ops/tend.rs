//! Keeps the files of names true between jobs, when the driver goes or another program destroys an instance.

use crate::engine::context::Context;
use crate::engine::job::clients::unit_wait;
use crate::engine::job::naming;
use crate::engine::job::state::{Job, OWN_NAME};
use crate::engine::live::Reading;
use crate::engine::names::{self, Writing};
use crate::host::{Starter, Verb};
use crate::model::{Fault, FaultKind, JobKind};

/// Removes the files of each name that has lost its devices, since its UUID could become another's. If a driver that had
/// only failed to answer is back, the files come back, and the enabled units that missed them start.
pub fn tend_names(context: &Context, reading: &Reading) -> Result<(), Fault> {
    let usable = match reading {
        Ok(observation) => names::usable(context, &observation.gpus),
        Err(fault) if fault.kind == FaultKind::NoDriver => Vec::new(),
        Err(_) => return Ok(()),
    };
    let records = context.store.names();
    if records.iter().all(|record| names::has_files(context, &record.name) == usable.contains(record)) {
        return Ok(());
    }
    // A job may have run since that read, so look again under the lock.
    let mut job = Job::new(context, context.usable_settings(), JobKind::Repair, OWN_NAME)?;
    job.require_no_other()?;
    job.observe().or_else(|fault| if job.gpus.has_no_driver() { Ok(()) } else { Err(fault) })?;
    job.gpus.release();
    let mut returning = names::usable(context, &job.observation().gpus);
    returning.retain(|record| !names::has_files(context, &record.name));
    naming::publish(&job, Writing::Missing)?;
    let units: Vec<String> = returning.into_iter().flat_map(|record| record.units).collect();
    if units.is_empty() {
        return Ok(());
    }
    let enabled = context.host.starters(&units)?.into_iter().filter(|(_, starter)| *starter == Starter::Boot);
    let enabled: Vec<String> = enabled.map(|(unit, _)| unit).collect();
    let faults = context.host.change_units(Verb::QueueStart, &enabled, &unit_wait(&job.settings));
    Fault::combine(&faults).map_or(Ok(()), Err)
}
