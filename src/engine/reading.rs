//! Reads the GPUs for anyone who is not a job, without getting in a job's way.

use std::collections::BTreeSet;
use std::time::Duration;

use super::context::Context;
use super::leases;
use super::live::{Activity, Backoff, Reading, busy};
use super::lock::{LockOwner, lock_owner};
use super::processes::{name_owners, name_users};
use super::saved::SavedChoice;
use crate::model::{Observation, PciAddress};
use crate::store::{Choice, LockKind};

/// How long a reader waits while a waiting job, or a holder of the lock that is no job, takes a look at the GPUs.
const LOOK_TIMEOUT: Duration = Duration::from_secs(15);

/// A fresh read, unless a job is at work: a second session would block an Ampere mode change. A job in this process
/// then shares its latest read, and one in another process is `Busy`.
pub fn read(context: &Context) -> Reading {
    let mut backoff = Backoff::new(LOOK_TIMEOUT);
    loop {
        let own = {
            let shared = context.live.wait_while(LOOK_TIMEOUT, |shared| shared.is_looking());
            shared.activity.map(|activity| (activity, shared.reading.clone().unwrap_or_else(|| Err(busy()))))
        };
        let fallback = match own {
            Some((Activity::Waiting, Ok(latest))) => Some(latest),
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
            // A user who may not take the lock has given way to any job above.
            (lock, _) => {
                let mut session = (context.driver)(&context.usable_settings()).open()?;
                let mut observation = leases::read_marked(context, || session.observe())?;
                drop(session);
                let saved = SavedChoice::load(&context.store);
                leases::remember(context, &observation, saved.or_empty());
                complete(context, &mut observation, saved.or_empty());
                drop(lock);
                name_owners(&*context.host, &mut observation);
                return Ok(observation);
            }
        }
    }
}

/// Adds what the driver cannot tell: who the processes are, and where a lost GPU sat.
pub fn complete(context: &Context, observation: &mut Observation, saved: &Choice) {
    context.live.shared().read_usec = Some(context.host.now_usec());
    observation.gpus.iter_mut().for_each(|gpu| name_users(&*context.host, gpu));
    if observation.lost.iter().all(|lost| lost.address.is_some()) {
        return;
    }

    let is_accounted_for = |address: PciAddress| {
        observation.gpu(address).is_some() || observation.lost.iter().any(|lost| lost.address == Some(address))
    };
    let is_unseen = |address: &PciAddress| !is_accounted_for(*address);
    let placed: BTreeSet<PciAddress> = saved.placements.keys().copied().filter(is_unseen).collect();
    // A lost GPU that is forgotten has no placements left, and must not turn into an unknown one.
    let with_released = placed.iter().copied().chain(saved.released().filter(is_unseen)).collect();
    let nameless: Vec<_> = observation.lost.iter_mut().filter(|lost| lost.address.is_none()).collect();
    // Both are in PCI order.
    if let Some(unseen) = [placed, with_released].into_iter().find(|unseen| unseen.len() == nameless.len()) {
        nameless.into_iter().zip(unseen).for_each(|(lost, address)| lost.address = Some(address));
    }
}
