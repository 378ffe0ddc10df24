//! Reads the GPUs outside a job, without blocking a job's changes.

use std::collections::BTreeSet;
use std::time::Duration;

use super::context::Context;
use super::leases;
use super::live::{Activity, Reading, busy};
use super::lock::{LockOwner, lock_owner};
use super::names;
use super::processes::{describe_users, name_owners};
use super::saved::SavedChoice;
use crate::backoff::Backoff;
use crate::model::{Observation, PciAddress};
use crate::store::{Choice, LockKind};

/// How long a reader waits for the lock's owner to finish a read of its own. The owner is then a waiting job, or a
/// request that is not a job yet.
const LOOK_TIMEOUT: Duration = Duration::from_secs(15);

/// Reads the GPUs, unless a job is changing them: a second session would block an Ampere mode change. If that job is in
/// this process, its latest read is returned. If it is in another, the result is `Busy`.
pub fn read(context: &Context) -> Reading {
    let mut backoff = Backoff::new(LOOK_TIMEOUT);
    loop {
        let own = {
            let shared = context.live.wait_while(LOOK_TIMEOUT, |shared| shared.is_looking());
            shared.activity.map(|activity| (activity, shared.reading.clone().unwrap_or_else(|| Err(busy()))))
        };
        let fallback = match own {
            Some((activity, Ok(latest))) if activity.is_waiting() => Some(latest),
            Some((_, latest)) => return latest,
            None => match lock_owner(context) {
                LockOwner::Other(Activity::Changing | Activity::StoppingClients) => return Err(busy()),
                LockOwner::Own(_) => continue,
                _ => None,
            },
        };
        match (context.store.try_lock(LockKind::DriverShared), fallback) {
            (Ok(None), Some(latest)) => return Ok(latest),
            (Ok(None), None) => std::thread::sleep(backoff.next_pause().ok_or_else(busy)?),
            // An error means that this user may not open the lock file. Read anyway: the check above found no job at
            // work.
            (lock, _) => {
                let mut session = (context.driver)(&context.usable_settings()).open()?;
                let mut observation = leases::read_marked(context, || session.observe())?;
                drop(session);
                let saved = SavedChoice::load(&context.store);
                leases::show_read(context, &observation, saved.or_empty());
                complete(context, &mut observation, saved.or_empty());
                drop(lock);
                name_owners(&*context.host, &mut observation);
                return Ok(observation);
            }
        }
    }
}

/// Adds to a read what the driver does not report: who each process is, the names, and the PCI address of each lost GPU.
pub fn complete(context: &Context, observation: &mut Observation, saved: &Choice) {
    context.live.shared().read_usec = Some(context.host.now_usec());
    observation.gpus.iter_mut().for_each(|gpu| describe_users(&*context.host, gpu));
    let records = names::intact(context, &observation.gpus);
    names::mark(observation, &records);
    names::add_grantees(context, observation, &records, saved);
    if observation.lost.iter().any(|lost| lost.address.is_none()) {
        infer_lost_addresses(observation, saved);
    }
}

/// Gives the lost GPUs that have no address those of the saved GPUs that the read lacks.
fn infer_lost_addresses(observation: &mut Observation, saved: &Choice) {
    let is_accounted_for = |address: PciAddress| {
        observation.gpu(address).is_some() || observation.lost.iter().any(|lost| lost.address == Some(address))
    };
    let is_unseen = |address: &PciAddress| !is_accounted_for(*address);
    let placed: BTreeSet<PciAddress> = saved.placements.keys().copied().filter(is_unseen).collect();
    // A lost GPU that `forget` has released has no placements. Try the released addresses too, so that it keeps its
    // address.
    let with_released = placed.iter().copied().chain(saved.released().filter(is_unseen)).collect();
    let nameless: Vec<_> = observation.lost.iter_mut().filter(|lost| lost.address.is_none()).collect();
    // The lost GPUs and the addresses are both in PCI order, so they pair up if their numbers are equal.
    if let Some(unseen) = [placed, with_released].into_iter().find(|unseen| unseen.len() == nameless.len()) {
        nameless.into_iter().zip(unseen).for_each(|(lost, address)| lost.address = Some(address));
    }
}
