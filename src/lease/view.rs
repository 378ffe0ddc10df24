//! The ledger as clients see it, and laid over a read of the GPUs.

use crate::host::Host;
use crate::model::{Gpu, GpuInstance, Lease, LeaseList, LeaseState, WaitingRequest};
use crate::store::{LeaseRecord, Ledger, Stage, Waiter};

pub fn lease(record: &LeaseRecord) -> Lease {
    let LeaseRecord { terms, device, .. } = record;
    Lease {
        id: terms.id,
        name: terms.name.as_ref().map(ToString::to_string),
        user: terms.user.clone(),
        uid: terms.uid,
        pid: record.process.map(|process| process.pid),
        profile: terms.profile.clone(),
        gpu: terms.gpu,
        address: terms.address,
        start: terms.placement.start,
        uuid: device.as_ref().and_then(|device| device.uuid.clone()),
        since_usec: terms.since_usec,
        expires_usec: terms.expires_usec,
        state: match record.stage {
            Stage::Creating => LeaseState::Starting,
            Stage::Made if record.retry.is_some() => LeaseState::Overdue,
            Stage::Made => LeaseState::Active,
            Stage::Absent | Stage::Restoring => LeaseState::Missing,
            Stage::Destroying => LeaseState::Releasing,
        },
        problem: record.problem.clone(),
        warnings: device.iter().filter_map(|device| device.exposure.clone()).collect(),
    }
}

/// Leaves out the requests of a process that has died.
pub fn list(ledger: &Ledger, host: &dyn Host) -> LeaseList {
    let is_kept = |waiter: &&Waiter| host.start_time(waiter.keeper.pid) == Some(waiter.keeper.start_time);
    let request = |(waiter, position): (&Waiter, u32)| WaitingRequest {
        position,
        profile: waiter.profile.to_string(),
        name: waiter.name.as_ref().map(ToString::to_string),
        user: waiter.user.clone(),
        uid: waiter.uid,
        pid: waiter.pid,
        since_usec: waiter.since_usec,
        until_usec: waiter.until_usec,
    };
    LeaseList {
        leases: ledger.leases.iter().map(lease).collect(),
        waiting: ledger.waiting.iter().filter(is_kept).zip(1..).map(request).collect(),
    }
}

/// Gives each leased instance of a GPU its lease.
pub fn mark(gpu: &mut Gpu, ledger: &Ledger) {
    let own = ledger.leases.iter().filter(|lease| lease.terms.address == gpu.address && lease.stage != Stage::Absent);
    for record in own {
        let mut instances = gpu.mig.iter_mut().flat_map(|mig| &mut mig.instances);
        if let Some(instance) = instances.find(|instance| is_at_place(record, instance)) {
            instance.lease = Some(lease(record));
        }
    }
}

/// The instance at a lease's place, if it is of the lease's kind.
pub fn instance_of<'g>(record: &LeaseRecord, gpu: &'g Gpu) -> Option<&'g GpuInstance> {
    gpu.mig.as_ref()?.instances.iter().find(|instance| is_at_place(record, instance))
}

/// The leases that were whole both before and after a read, and are not whole in it.
pub fn lost(gpus: &[Gpu], before: &Ledger, after: &Ledger) -> Vec<u64> {
    let is_lost = |record: &&LeaseRecord| {
        let gpu = gpus.iter().find(|gpu| gpu.address == record.terms.address);
        gpu.is_some_and(|gpu| instance_of(record, gpu).is_none_or(|instance| instance.compute.is_empty()))
    };
    let made = after.leases.iter().filter(|record| record.stage == Stage::Made);
    made.filter(is_lost).filter(|record| before.leases.contains(record)).map(|record| record.terms.id).collect()
}

fn is_at_place(record: &LeaseRecord, instance: &GpuInstance) -> bool {
    instance.placement == record.terms.placement && instance.profile == record.terms.profile
}
