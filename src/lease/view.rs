//! The ledger as clients see it, and laid over a read of the GPUs.

use std::collections::BTreeMap;

use crate::model::{
    DeviceProfile, Gpu, GpuInstance, Grant, Lease, LeaseDevice, LeaseList, LeaseSettings, LeaseState, Opening,
    WaitingRequest,
};
use crate::store::{Charge, Choice, Device, LeaseRecord, Ledger, Owner, Spare, Stage, Waiter};

/// A user's oldest request goes first, and keeps a place, once this many others have been served ahead of it.
pub const MOST_OVERTAKES: u32 = 8;

pub fn lease(record: &LeaseRecord) -> Lease {
    let state = match &record.problem {
        _ if !record.is_granted => LeaseState::Starting,
        _ if !record.has_all_devices() => LeaseState::Missing,
        Some(_) => LeaseState::Overdue,
        None => LeaseState::Active,
    };
    Lease {
        name: record.name.as_ref().map(ToString::to_string),
        pid: record.process().map(|process| process.pid),
        job: record.job,
        expires_usec: record.expires_usec,
        problem: record.problem.clone(),
        ..bare(record.id, &record.owner, &record.devices, record.since_usec, state)
    }
}

/// A spare, as the ended lease that it belonged to.
pub fn spare(Spare { device, lease, owner, since_usec, problem, .. }: &Spare) -> Lease {
    let devices = std::slice::from_ref(device);
    Lease { problem: problem.clone(), ..bare(*lease, owner, devices, *since_usec, LeaseState::Releasing) }
}

fn bare(id: u64, owner: &Owner, devices: &[Device], since_usec: u64, state: LeaseState) -> Lease {
    let devices: Vec<LeaseDevice> = devices.iter().map(device).collect();
    Lease {
        id,
        name: None,
        user: owner.user.clone(),
        uid: owner.uid,
        pid: None,
        job: None,
        command: None,
        device: devices.first().cloned().unwrap_or_default(),
        devices,
        since_usec,
        expires_usec: None,
        state,
        problem: None,
        warnings: Vec::new(),
    }
}

fn device(device: &Device) -> LeaseDevice {
    let (profile, uuid) = (device.profile.clone(), device.made().map(|identity| identity.uuid.clone()));
    LeaseDevice { profile, gpu: device.gpu, address: device.address, start: device.placement.start, uuid }
}

/// The leases, and the ended ones whose instances are still there.
pub fn leases(ledger: &Ledger) -> Vec<Lease> {
    let spares = ledger.spares.iter().filter(|spare| !spare.is_out_of_reach).map(spare);
    let mut all: Vec<Lease> = ledger.leases.iter().map(lease).chain(spares).collect();
    all.sort_by_key(|lease| lease.id);
    all
}

pub fn list(ledger: &Ledger, waiters: &[Waiter], settings: &LeaseSettings) -> LeaseList {
    let is_over_quota = |waiter: &Waiter, uid| {
        !(ledger.share_of(uid) + waiter.share).is_within(settings.limits(uid, &waiter.owner.user).max_slices)
    };
    let unplaced = waiters.iter().filter(|waiter| ledger.lease(waiter.id).is_none());
    let request = |(waiter, position): (&Waiter, u32)| WaitingRequest {
        id: waiter.id,
        position,
        profile: waiter.demand.to_string(),
        name: waiter.name.as_ref().map(ToString::to_string),
        user: waiter.owner.user.clone(),
        uid: waiter.owner.uid,
        pid: waiter.asker.map(|asker| asker.pid),
        since_usec: waiter.since_usec,
        until_usec: waiter.until_usec,
        is_over_quota: waiter.account().is_some_and(|uid| is_over_quota(waiter, uid)),
    };
    let waiting = in_order(ledger, unplaced.map(|waiter| (waiter, waiter))).into_iter().zip(1..).map(request).collect();
    LeaseList { leases: leases(ledger), waiting, ..LeaseList::default() }
}

/// The order in which these requests would be served if there were room for each in turn, and no lease ended.
pub fn in_order<'w, T>(ledger: &Ledger, waiters: impl Iterator<Item = (T, &'w Waiter)>) -> Vec<T> {
    let mut held = BTreeMap::new();
    let rank = |(item, waiter): (T, &Waiter)| {
        let is_overdue = !held.contains_key(&waiter.owner.uid) && waiter.overtaken >= MOST_OVERTAKES;
        let share = held.entry(waiter.owner.uid).or_insert_with(|| ledger.share_of(waiter.owner.uid));
        let before = std::mem::replace(share, *share + waiter.share);
        ((!is_overdue).then_some(before.parts()), item)
    };
    let mut ranked: Vec<_> = waiters.map(rank).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, item)| item).collect()
}

/// What a lease's work is found by. It has the UUIDs that the devices last had, even if they are gone.
pub fn grant(lease: &LeaseRecord) -> Grant {
    let uuids = lease.devices.iter().flat_map(|device| &device.identity).map(|identity| identity.uuid.clone());
    let nodes = lease.devices.iter().filter(|device| device.stage == Stage::Made).flat_map(Device::nodes).collect();
    Grant { owner: Some(lease.owner.uid), nodes, ..Grant::new(Some(lease.id), "", uuids.collect()) }
}

pub fn opening(lease: &LeaseRecord) -> Opening {
    let whole = lease.devices.iter().filter(|device| device.profile == DeviceProfile::Whole);
    Opening {
        lease: lease.id,
        name: lease.name.as_ref().map(ToString::to_string),
        job: lease.job,
        uid: lease.owner.uid,
        user: lease.owner.user.clone(),
        cap_minors: lease.devices.iter().filter_map(Device::made).flat_map(|it| it.cap_minors.clone()).collect(),
        gpu_minors: whole.filter_map(|device| device.made()?.gpu_minor).collect(),
    }
}

/// What a lease has used since it was last charged.
pub fn uncharged(lease: &LeaseRecord, now_usec: u64) -> Option<Charge> {
    let from_usec = lease.charged_usec.filter(|charged| *charged < now_usec)?;
    let parts: u64 = lease.devices.iter().map(|device| u64::from(device.share.parts())).sum();
    let amount = parts.saturating_mul(now_usec - from_usec);
    Some(Charge {
        lease: lease.id,
        user: lease.owner.user.clone(),
        from_usec,
        to_usec: now_usec,
        amount,
        ..Charge::default()
    })
}

/// Gives a GPU and each of its instances the lease that has it.
pub fn mark(gpu: &mut Gpu, ledger: &Ledger, saved: &Choice) {
    // The ledger's note outlives a pool that a job has replaced without changing the mode.
    gpu.is_off_for_leases |= ledger.mig_off.contains(&gpu.address)
        && gpu.mig.as_ref().is_some_and(|mig| !mig.enabled)
        && saved.decides(gpu).is_some_and(|(_, want)| want.is_pool() && want.enabled());
    let mut marks: Vec<(u32, Lease)> = Vec::new();
    marks.extend(ledger.spares.iter().filter_map(|it| Some((spare_on(it, gpu, saved)?.id, spare(it)))));
    for record in &ledger.leases {
        for own in record.devices.iter().filter(|it| it.address == gpu.address && it.stage != Stage::Absent) {
            let shown = || Lease { device: device(own), ..lease(record) };
            marks.extend(own.instance_on(gpu).map(|instance| (instance.id, shown())));
            if own.profile == DeviceProfile::Whole {
                gpu.lease = Some(shown());
            }
        }
    }
    for (id, lease) in marks {
        let instance = gpu.mig.iter_mut().flat_map(|mig| &mut mig.instances).find(|instance| instance.id == id);
        instance.into_iter().for_each(|instance| instance.lease = Some(lease.clone()));
    }
}

pub fn unmark(gpu: &mut Gpu) {
    (gpu.lease, gpu.is_off_for_leases) = (None, false);
    gpu.mig.iter_mut().flat_map(|mig| &mut mig.instances).for_each(|instance| instance.lease = None);
}

/// A spare's instance. One that the saved layout has in that place is the layout's, since a job has put it there.
pub fn spare_on<'g>(spare: &Spare, gpu: &'g Gpu, saved: &Choice) -> Option<&'g GpuInstance> {
    let instance = spare.device.instance_on(gpu)?;
    let mut fixed = saved.placements.get(&gpu.address).into_iter().flatten();
    (!fixed.any(|it| it.start == instance.placement.start && it.profile == instance.profile)).then_some(instance)
}

/// The leases that had their devices both before and after a read, and lack one in it.
pub fn lost(gpus: &[Gpu], before: &Ledger, after: &Ledger) -> Vec<u64> {
    let is_lost = |device: &Device| {
        let gpu = gpus.iter().find(|gpu| gpu.address == device.address);
        gpu.is_some_and(|gpu| device.identity_on(gpu).is_none())
    };
    let was_whole =
        |lease: &&LeaseRecord| before.lease(lease.id).is_some_and(|earlier| earlier.devices == lease.devices);
    let made = after.leases.iter().filter(|lease| lease.has_all_devices()).filter(was_whole);
    made.filter(|lease| lease.devices.iter().any(is_lost)).map(|lease| lease.id).collect()
}

/// Whether an instance may have been made and destroyed between two states of the ledger, so that neither has it.
pub fn has_missed_instances(before: &Ledger, after: &Ledger) -> bool {
    let instances = |ledger: &Ledger| -> Vec<_> {
        let leased = ledger.leases.iter().flat_map(|lease| lease.devices.iter().map(|device| (lease.id, device)));
        let all = leased.chain(ledger.spares.iter().map(|spare| (spare.lease, &spare.device)));
        let existing = all.filter(|(_, it)| it.stage != Stage::Absent && it.profile != DeviceProfile::Whole);
        existing.map(|(id, device)| (id, device.place())).collect()
    };
    let left = instances(after);
    after.struck.saturating_sub(before.struck) > instances(before).iter().filter(|it| !left.contains(it)).count() as u64
}
