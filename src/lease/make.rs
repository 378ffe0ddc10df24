//! Makes the instances of leases: for new ones, and for those that a reboot or a driver reload took.

use super::turn::Turn;
use super::{end, files, journal, view};
use crate::model::{Fault, FaultKind, Gpu, Lease, Remedy, Step};
use crate::store::{LeaseRecord, LeasedDevice, Stage};

/// Stores a new lease and makes its instance on `gpu`, which has just been read. On an error it is undone.
pub fn create(turn: &mut Turn<'_>, record: LeaseRecord, gpu: &Gpu) -> Result<Lease, Fault> {
    let id = record.terms.id;
    turn.commit(|turn| {
        turn.ledger.last_id = id;
        turn.ledger.leases.push(record.clone());
    })?;
    let lease = complete(turn, &record, gpu).inspect_err(|_| {
        end::destroy(turn, id);
        let _ = turn.save();
    })?;
    journal::began(&lease, "granted");
    Ok(lease)
}

/// Brings back the absent leases whose retry is due, or `all` of them.
pub fn restore_absent(turn: &mut Turn<'_>, all: bool) {
    for id in turn.ledger.leases.iter().map(|lease| lease.terms.id).collect::<Vec<_>>() {
        let Some(record) = turn.record(id) else { continue };
        // One that has a problem and no retry waits for someone to mend that.
        let is_due = all || (turn.is_due(&record) && (record.retry.is_some() || record.problem.is_none()));
        if matches!(record.stage, Stage::Absent | Stage::Restoring) && is_due {
            restore(turn, record);
        }
    }
}

fn restore(turn: &mut Turn<'_>, record: LeaseRecord) {
    let id = record.terms.id;
    if turn.site.claimed.contains(record.terms.address) {
        return turn.note_problem(id, "it comes back when the job on its GPU has ended".to_owned(), None);
    }
    let gpu = match turn.read(record.terms.address) {
        Ok(gpu) => gpu,
        Err(error) => return turn.retry_later(id, format!("it cannot come back: {error}"), &[]),
    };
    let Some(mut record) = turn.record(id) else { return };
    if view::instance_of(&record, &gpu).is_none() {
        record.stage = Stage::Absent;
    }
    if let Some(renamed) = gpu.mig.as_ref().and_then(|mig| mig.renamed(&record.terms.profile)) {
        record.terms.profile = renamed;
    }
    let obstacle = obstacle(turn, &record, &gpu);
    if obstacle.is_none() {
        record.stage = Stage::Restoring;
    }
    turn.edit(id, |lease| lease.clone_from(&record));
    if let Some(obstacle) = obstacle {
        return turn.note_problem(
            id,
            format!("it cannot come back, because {obstacle}, or {}", Remedy::GiveUp { lease: id }),
            None,
        );
    }
    match turn.save().and_then(|()| complete(turn, &record, &gpu)) {
        Ok(lease) => journal::began(&lease, "restored"),
        Err(fault) => {
            turn.edit(id, |lease| lease.stage = Stage::Restoring);
            turn.retry_later(id, format!("it cannot come back: {fault}"), &[]);
        }
    }
}

/// What keeps an absent lease from its place, with the next step.
fn obstacle(turn: &Turn<'_>, record: &LeaseRecord, gpu: &Gpu) -> Option<String> {
    let (profile, placement) = (&record.terms.profile, record.terms.placement);
    if record.stage != Stage::Absent {
        return None;
    }
    let Some(mig) = gpu.mig.as_ref().filter(|_| turn.choice.as_ref().is_ok_and(|choice| choice.has_pool(gpu))) else {
        return Some("its GPU has no pool; apply a layout that has one".to_owned());
    };
    if !mig.enabled {
        return Some(format!("MIG is off on its GPU; {}", Remedy::Reapply));
    }
    if !mig.profiles.iter().any(|offer| offer.name == *profile && offer.placements.contains(&placement)) {
        return Some(format!("its GPU no longer offers {profile}; put the old card back"));
    }
    let other = mig.instances.iter().find(|instance| instance.placement.overlaps(&placement))?;
    Some(format!("{} at {} has taken its place; {}", other.profile, other.placement.start, Remedy::Reapply))
}

/// Makes what is missing of a lease's instance, verifies it, and hands it to its owner.
fn complete(turn: &mut Turn<'_>, record: &LeaseRecord, gpu: &Gpu) -> Result<Lease, Fault> {
    let (id, address) = (record.terms.id, gpu.address);
    let on_gpu = |fault: Fault| fault.within(format_args!("GPU {}", gpu.index)).on_gpu(address);
    turn.enforce_access()?;
    let made = turn.change(address, &missing_steps(record, gpu)).and_then(|()| turn.read(address));
    let gpu = made.map_err(|error| on_gpu(error.into()))?;
    let instance = view::instance_of(record, &gpu).filter(|instance| !instance.compute.is_empty());
    let device = instance.map(|instance| LeasedDevice::of(&gpu, instance)).filter(|device| device.uuid.is_some());
    let (Some(instance), Some(device)) = (instance, &device) else {
        let message = "the driver reported success, and has no such device; look for NVRM lines in `dmesg`";
        return Err(on_gpu(Fault::new(FaultKind::Driver, message)));
    };
    turn.site.driver.create_instance_nodes(&gpu, instance)?;
    let made =
        LeaseRecord { stage: Stage::Made, device: Some(device.clone()), problem: None, retry: None, ..record.clone() };
    turn.edit(id, |lease| lease.clone_from(&made));
    turn.enforce_access()?;
    files::write(turn.site, [&made])?;
    turn.save()?;
    Ok(view::lease(&made))
}

fn missing_steps(record: &LeaseRecord, gpu: &Gpu) -> Vec<Step> {
    let (profile, placement) = (&record.terms.profile, record.terms.placement);
    let compute = Step::CreateCompute { profile: profile.clone(), start: placement.start, compute_profile: None };
    match view::instance_of(record, gpu) {
        Some(instance) if instance.compute.is_empty() => vec![compute],
        Some(_) => Vec::new(),
        None => {
            let offer = gpu.mig.iter().flat_map(|mig| &mig.profiles).find(|offer| offer.name == *profile);
            let instance =
                offer.map(|it| Step::CreateInstance { profile: profile.clone(), profile_id: it.id, placement });
            instance.into_iter().chain([compute]).collect()
        }
    }
}
