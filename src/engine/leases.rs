//! Where jobs and leases meet: a job sees leased devices, and the GPUs that it changes give no new leases.
//!
//! A job holds the lease lock from its first read until it is stored, and again for a mode change that a second
//! driver session would block. At other times leases go on beside it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::context::Context;
use super::events::Event;
use super::kind::rules;
use super::live::Activity;
use super::lock::lock_owner;
use crate::backoff::Backoff;
use crate::lease::queue::{self, Claims, Scope, Sighting};
use crate::lease::{Jobs, Outlook, Site, Work, view};
use crate::model::{Fault, JobKind, Lease, LeaseList, LeaseSettings, LeaseState, Observation, PciAddress, Remedy};
use crate::store::{Choice, JobRecord, JobState, Ledger, LedgerLock, Lock, LockKind, State, StoreError};

/// How often at most a read is made again because a lease began and ended during it.
const REREADS: usize = 2;

pub fn ledger(context: &Context) -> Result<Ledger, StoreError> {
    context.store.ledger(|| context.host.boot_id().unwrap_or_default())
}

pub fn list(context: &Context) -> Result<LeaseList, StoreError> {
    list_of(context, &ledger(context)?)
}

/// The list of a ledger that has been read. Outside the daemon, the file may have requests whose processes are gone.
pub fn list_of(context: &Context, ledger: &Ledger) -> Result<LeaseList, StoreError> {
    let mut waiters = context.store.waiting(ledger)?;
    if !context.keeper.is_resident() {
        waiters.retain(|waiter| waiter.asker.is_some_and(|asker| context.host.start_time(asker.pid).is_some()));
    }
    // Only a queue needs the settings, and reading them takes time.
    let settings = if waiters.is_empty() { LeaseSettings::default() } else { context.usable_settings().leases };
    Ok(view::list(ledger, &waiters, &settings))
}

/// Shows the leases whose devices a read did not find as missing, before the ledger has that.
pub fn show_losses(list: &mut LeaseList, observation: &Observation) {
    let is_lost = |lease: &&mut Lease| lease.state == LeaseState::Active && observation.lost_leases.contains(&lease.id);
    for lease in list.leases.iter_mut().filter(is_lost) {
        lease.state = LeaseState::Missing;
        lease.problem = Some(format!("it has lost its instance; {}", Remedy::Reapply));
    }
}

/// Takes one step of the queue.
pub fn advance(context: &Context) -> (Vec<Work>, Outlook) {
    with_keeper(context, |site, jobs| context.keeper.advance(site, Scope::All, jobs))
}

/// Takes steps on this thread until nothing of `scope` is left to do.
pub fn settle(context: &Context, scope: Scope) -> Outlook {
    with_keeper(context, |site, jobs| context.keeper.settle(site, scope, jobs, site.settings.timeouts.driver_call))
}

pub fn leave(context: &Context) {
    with_keeper(context, |site, jobs| context.keeper.leave(site, jobs));
}

/// Ends the leases that are over, so that they do not stand in a job's way.
pub fn end_what_is_over(context: &Context) {
    if ledger(context).is_ok_and(|ledger| !ledger.is_empty()) {
        context.keeper.post(queue::Event::Exited);
        settle(context, Scope::Ending);
    }
}

/// Waits for the leases' driver sessions to close. One that outstays `limit` is no reason to give up.
pub fn lock(context: &Context, limit: Duration) -> Option<Lock> {
    let mut backoff = Backoff::new(limit);
    let lock = loop {
        match (context.store.try_lock(LockKind::LeasesAlone), backoff.next_pause()) {
            (Ok(None), Some(pause)) => {
                context.live.job_awaits_leases.store(true, Ordering::SeqCst);
                std::thread::sleep(pause.min(Duration::from_millis(20)));
            }
            (lock, _) => break lock.ok().flatten(),
        }
    };
    context.live.job_awaits_leases.store(false, Ordering::SeqCst);
    lock
}

/// Makes a read of the GPUs, and marks its leased devices. Leases begin and end meanwhile, so those from before and
/// from after the read both count.
pub fn read_marked<E>(context: &Context, mut read: impl FnMut() -> Result<Observation, E>) -> Result<Observation, E> {
    let mut rereads = 0;
    loop {
        let before = ledger(context).unwrap_or_default();
        let mut observation = read()?;
        let after = ledger(context).unwrap_or_default();
        if !view::has_missed_instances(&before, &after) || rereads == REREADS {
            let needs_choice = [&before, &after].iter().any(|it| !it.spares.is_empty() || !it.mig_off.is_empty());
            let saved = needs_choice.then(|| context.store.choice().ok().flatten()).flatten().unwrap_or_default();
            for gpu in &mut observation.gpus {
                [&before, &after].into_iter().for_each(|ledger| view::mark(gpu, ledger, &saved));
            }
            observation.lost_leases = view::lost(&observation.gpus, &before, &after);
            return Ok(observation);
        }
        rereads += 1;
    }
}

/// Tells the daemon's queue of a reader's read, if the host has a pool or a lease has lost a device.
pub fn show_read(context: &Context, observation: &Observation, saved: &Choice) {
    if context.keeper.is_resident() && (saved.has_any_pool() || !observation.lost_leases.is_empty()) {
        context.keeper.post(queue::Event::Seen(Sighting { observation: observation.clone(), ..Sighting::default() }));
    }
}

/// Tells the queue of a job's read under the lease lock, before the job can put other instances in the places of lost ones.
pub fn note_losses(context: &Context, observation: &Observation) {
    if ledger(context).is_ok_and(|ledger| ledger.devices().next().is_some()) {
        let sighting = Sighting { observation: observation.clone(), is_certain: true, ..Sighting::default() };
        context.keeper.post(queue::Event::Seen(sighting));
        settle(context, Scope::Nothing);
    }
}

/// Has the leases follow a job's changes before any unit starts: the device filter is brought up to date, and with
/// `Restoring` the missing devices come back. Returns a warning for each lease that stays without them.
pub fn follow_job(
    context: &Context,
    observation: &Observation,
    touched: &BTreeSet<PciAddress>,
    destroyed: &BTreeSet<(PciAddress, u32)>,
    scope: Scope,
) -> Vec<String> {
    let sighting = Sighting {
        observation: observation.clone(),
        changed: touched.clone(),
        destroyed: destroyed.clone(),
        is_certain: false,
    };
    [queue::Event::Exited, queue::Event::Seen(sighting)].into_iter().for_each(|event| context.keeper.post(event));
    settle(context, scope);
    warnings(&list(context).unwrap_or_default())
}

/// Gives up the leases of a damaged file. No process can own the ledger while that cannot be read.
pub fn discard_damage(context: &Context) -> Result<(), Fault> {
    match ledger(context).err().and_then(|_| LedgerLock::try_acquire(&context.store).transpose()) {
        Some(lock) => Ok(lock?.discard_damage(&context.host.boot_id()?)?),
        None => Ok(()),
    }
}

/// A line for each lease that lacks a device.
pub fn warnings(list: &LeaseList) -> Vec<String> {
    list.leases.iter().filter(|lease| lease.state == LeaseState::Missing).map(trouble).collect()
}

/// Why a lease is not active, in one line.
pub fn trouble(lease: &Lease) -> String {
    format!("{lease} is {}: {}", lease.state, lease.problem.as_deref().unwrap_or("it comes back with its GPU's layout"))
}

fn with_keeper<T>(context: &Context, act: impl FnOnce(&Site, &Jobs<'_>) -> T) -> T {
    let settings = Arc::new(context.usable_settings());
    let site = Site {
        store: context.store.clone(),
        host: context.host.clone(),
        driver: (context.driver)(&settings),
        settings,
    };
    let read = || {
        let state = context.store.load::<State>().value;
        let is_foreign = state.running.is_none() && state.last_job > context.live.shared().ended_job;
        let foreign_job = is_foreign.then_some(state.last_job);
        (claims(context, state), foreign_job)
    };
    let is_waiting = context.live.job_awaits_leases.load(Ordering::SeqCst);
    act(&site, &Jobs { is_waiting, read: &read, on_change: &|| (context.observer)(Event::LeasesChanged) })
}

/// What the stored jobs and maintenance have taken. A client that the running job starts may lease from its GPUs already.
pub fn claims(context: &Context, State { running, parked, .. }: State) -> Claims {
    let is_final = |job: &JobRecord| match lock_owner(context).activity() {
        // A job that waits for its services before it commits may yet roll back.
        Some(Activity::StartingServices) => job.state != JobState::StartingServices,
        activity => activity == Some(Activity::StartingClients),
    };
    let running = running.filter(|job| !is_final(job));
    let targets = |job: Option<&JobRecord>| {
        let Some(job) = job else { return Default::default() };
        let target = |address: &PciAddress| job.target.get(address).filter(|_| job.kind != JobKind::SelfTest).cloned();
        job.target.keys().chain(job.old.keys()).map(|address| (*address, target(address))).collect()
    };
    Claims {
        is_booting: running.as_ref().is_some_and(|job| rules(job.kind).is_fresh_start),
        running: targets(running.as_ref()),
        parked: targets(parked.as_ref()),
        maintenance: context.store.maintenance().map(|record| record.terms),
    }
}
