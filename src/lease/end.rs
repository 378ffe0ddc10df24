//! Ends leases: those that are over, and those that someone releases.

use std::collections::BTreeSet;

use super::turn::Turn;
use super::{journal, view};
use crate::gpu::{DriverError, DriverErrorKind};
use crate::model::{Account, Fault, FaultKind, Gpu, GpuInstance, Grant, Lease, Remedy, Step};
use crate::store::{LeaseRecord, LeasedDevice, Stage};

/// Ends each lease whose process has exited or whose time is up, and finishes the endings that were cut short.
pub fn end_what_is_over(turn: &mut Turn<'_>) {
    for id in turn.ledger.leases.iter().map(|lease| lease.terms.id).collect::<Vec<_>>() {
        let Some(record) = turn.record(id) else { continue };
        let has_exited = record.process.is_some_and(|process| !turn.site.is_running(process));
        let has_expired = record.terms.expires_usec.is_some_and(|at| at <= turn.now());
        let why = if has_exited { "its process has exited" } else { "its time is up" };
        match record.stage {
            Stage::Creating => destroy(turn, id),
            Stage::Destroying if turn.is_due(&record) => destroy(turn, id),
            Stage::Made if (has_exited || has_expired) && turn.is_due(&record) => end_if_idle(turn, &record, why),
            Stage::Absent | Stage::Restoring if has_expired => end(turn, &record, why),
            _ => {}
        }
    }
}

/// Ends the lease of this name or id, and returns it as it was. One that is held becomes overdue instead.
pub fn release(turn: &mut Turn<'_>, lease: &str, by: &Account, of_anyone: bool) -> Result<Lease, Fault> {
    let is_meant = |record: &&LeaseRecord| view::lease(record).is_called(lease);
    let record = turn.ledger.leases.iter().find(is_meant).cloned().ok_or_else(|| {
        Fault::new(FaultKind::NoLease, format!("there is no lease {lease:?}")).advise(Remedy::ListLeases)
    })?;
    let (id, shown) = (record.terms.id, view::lease(&record));
    if record.terms.uid != by.uid && !of_anyone {
        return Err(Fault::new(FaultKind::AccessDenied, format!("{shown} is not yours; ask its owner, or use sudo")));
    }
    // A GPU that cannot be read must not keep its leases for ever, and the driver destroys no busy instance.
    let users = if record.stage == Stage::Made { users(turn, &record).unwrap_or_default() } else { Vec::new() };
    if !users.is_empty() {
        let message =
            format!("{shown} is in use by {}; let that end, and release it again", turn.site.describe(&users));
        return Err(Fault::new(FaultKind::InUse, message));
    }
    let holders = turn.record(id).map_or(Ok(Vec::new()), |record| grantees(turn, &record, by.pid))?;
    if !holders.is_empty() {
        // Its time ends now, so that it does not outlast a script that releases it as its last step.
        let now = turn.now();
        turn.commit(|turn| turn.edit(id, |lease| lease.terms.expires_usec = Some(now)))?;
        wait_for(turn, id, &format!("{} has released it", by.user), &holders);
        let message = format!("{shown} is held by {}; it ends once that has exited", turn.site.describe(&holders));
        return turn.save().and(Err(Fault::new(FaultKind::InUse, message)));
    }
    if let Some(record) = turn.record(id).filter(|record| record.stage != Stage::Destroying) {
        turn.commit(|turn| begin_ending(turn, &record))?;
        journal::ended(&shown, &format!("released by {}", by.user));
    }
    destroy(turn, id);
    turn.save().map(|()| shown)
}

/// Ends a lease now, whatever is on it.
pub fn end(turn: &mut Turn<'_>, record: &LeaseRecord, why: &str) {
    journal::ended(&view::lease(record), why);
    begin_ending(turn, record);
    destroy(turn, record.terms.id);
}

/// Destroys a lease's instance, and removes the lease once a read shows that it is gone. Otherwise it is retried later.
pub fn destroy(turn: &mut Turn<'_>, id: u64) {
    turn.edit(id, |lease| lease.stage = Stage::Destroying);
    let Some(record) = turn.record(id) else { return };
    let address = record.terms.address;
    let mut in_the_way = Vec::new();
    let outcome = turn.read(address).map_err(Fault::from).and_then(|gpu| {
        let Some(instance) = view::instance_of(&record, &gpu) else { return Ok(()) };
        // The nodes outlive the instance, so their minors have to outlive a kill.
        let mut device = LeasedDevice::of(&gpu, instance);
        let known = record.device.iter().flat_map(|known| &known.cap_minors);
        device.cap_minors = known.chain(&device.cap_minors).copied().collect::<BTreeSet<_>>().into_iter().collect();
        turn.edit(id, |lease| lease.device = Some(device));
        turn.save()?;
        let destroyed = turn.change(address, &destroying(instance));
        if destroyed.as_ref().is_err_and(|error| error.kind == DriverErrorKind::InUse) {
            in_the_way = holders(turn, &gpu, instance);
        }
        let read = turn.read(address);
        Ok(destroyed.and(read.map(drop))?)
    });
    let problem = match outcome {
        Ok(()) => "the driver reported success, and the instance is still there; see `dmesg`".to_owned(),
        Err(_) if !in_the_way.is_empty() => {
            format!("the driver keeps the instance for {}; it goes once that lets go", turn.site.describe(&in_the_way))
        }
        Err(fault) => fault.message,
    };
    // A read that does not find the instance has removed the lease.
    turn.retry_later(id, problem, &in_the_way);
}

/// A lease with no instance has nothing to destroy, and whatever lies in its place is another's.
fn begin_ending(turn: &mut Turn<'_>, record: &LeaseRecord) {
    if record.stage == Stage::Absent {
        return turn.remove(record);
    }
    turn.edit(record.terms.id, |lease| {
        *lease = LeaseRecord { stage: Stage::Destroying, problem: None, retry: None, ..record.clone() };
    });
}

fn end_if_idle(turn: &mut Turn<'_>, record: &LeaseRecord, why: &str) {
    let id = record.terms.id;
    let users = users(turn, record).unwrap_or_default();
    // That read may have found the instance gone.
    let Some(record) = turn.record(id).filter(|record| record.stage != Stage::Destroying) else {
        return destroy(turn, id);
    };
    match if users.is_empty() { grantees(turn, &record, None) } else { Ok(users) } {
        Ok(holders) if holders.is_empty() => end(turn, &record, why),
        Ok(holders) => wait_for(turn, id, why, &holders),
        Err(fault) => turn.retry_later(id, format!("{why}, but {fault}"), &[]),
    }
}

/// Leaves a lease overdue. It cannot end before every holder has, so watching one of them is enough.
fn wait_for(turn: &mut Turn<'_>, id: u64, why: &str, holders: &[u32]) {
    let problem = format!("{why}, and it ends once {} has left it", turn.site.describe(holders));
    let watched = holders.iter().copied().find(|pid| turn.site.identify(*pid).is_some());
    turn.retry_later(id, problem, watched.as_slice());
}

/// Who holds a lease without being on its instance: its own process, else whoever has its variables or its CDI device.
fn grantees(turn: &Turn<'_>, record: &LeaseRecord, caller: Option<u32>) -> Result<Vec<u32>, Fault> {
    if record.stage != Stage::Made {
        return Ok(Vec::new());
    }
    match record.process.filter(|own| turn.site.is_running(*own) && Some(own.pid) != caller) {
        Some(own) => Ok(vec![own.pid]),
        None => Ok(turn.site.host.grantees(&[Grant::of_lease(&view::lease(record))], caller)?.concat()),
    }
}

fn users(turn: &mut Turn<'_>, record: &LeaseRecord) -> Result<Vec<u32>, DriverError> {
    let gpu = turn.read(record.terms.address)?;
    Ok(view::instance_of(record, &gpu).into_iter().flat_map(GpuInstance::users).map(|user| user.pid).collect())
}

/// The processes that may keep an instance from being destroyed: its own, or else those that only watch the GPU.
fn holders(turn: &Turn<'_>, gpu: &Gpu, instance: &GpuInstance) -> Vec<u32> {
    let at_work = || gpu.mig.iter().flat_map(|mig| &mig.instances).flat_map(GpuInstance::users);
    let mut pids: Vec<u32> = instance.users().map(|user| user.pid).collect();
    if pids.is_empty() {
        pids = (turn.site.holders)(turn.site.host, gpu);
        pids.retain(|pid| at_work().all(|user| user.pid != *pid));
    }
    pids
}

fn destroying(instance: &GpuInstance) -> Vec<Step> {
    let (profile, start) = (&instance.profile, instance.placement.start);
    let computes = instance.compute.iter();
    let computes =
        computes.map(|it| Step::DestroyCompute { profile: profile.with_compute(it.slices), start, id: it.id });
    computes.chain([Step::DestroyInstance { profile: profile.clone(), start }]).collect()
}
