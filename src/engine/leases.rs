//! Where jobs and leases meet: a job sees leased instances, and its GPUs give no new leases.
//!
//! A job holds the lease lock from its first read until it is stored, and again for a mode change that a second
//! driver session would block. At other times leases go on beside it.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::context::Context;
use super::kind::rules;
use super::live::Activity;
use super::lock::lock_owner;
use super::processes::open_handles;
use crate::backoff::Backoff;
use crate::host::Host;
use crate::lease::{self, Claimed, Depth, Order, Outlook, Site};
use crate::model::{Fault, Gpu, Lease, LeaseList, LeaseState, Observation, Remedy, Settings};
use crate::store::{Choice, JobRecord, JobState, LeaseLock, Ledger, Stage, State, StoreError};

/// How often at most a read is made again because a lease began and ended during it.
const REREADS: usize = 2;

pub fn ledger(context: &Context) -> Result<Ledger, StoreError> {
    context.store.ledger(|| context.host.boot_id().unwrap_or_default())
}

pub fn list(context: &Context) -> Result<LeaseList, StoreError> {
    Ok(lease::list(&ledger(context)?, &*context.host))
}

/// Shows the leases whose instances a read did not find as missing, before any turn has stored that.
pub fn show_losses(list: &mut LeaseList, observation: &Observation) {
    let is_lost = |lease: &&mut Lease| lease.state == LeaseState::Active && observation.lost_leases.contains(&lease.id);
    for lease in list.leases.iter_mut().filter(is_lost) {
        lease.state = LeaseState::Missing;
        lease.problem = Some(format!("it has lost its instance; {}", Remedy::Reapply));
    }
}

/// Takes one turn at the leases. `None` means that another has the lock, or is about to.
pub fn serve(context: &Context, orders: Option<&mut Vec<Order>>, depth: Depth) -> Result<Option<Outlook>, Fault> {
    if orders.as_ref().is_none_or(|orders| orders.is_empty()) && ledger(context)?.is_empty() {
        return Ok(Some(Outlook::default()));
    }
    if context.live.job_awaits_leases.load(Ordering::SeqCst) {
        return Ok(None);
    }
    let Some(lock) = LeaseLock::try_acquire(&context.store)? else { return Ok(None) };
    lease::take_turn(&site(context, &context.usable_settings(), claimed(context)), &lock, orders, depth).map(Some)
}

/// Ends the leases that are over, so that they do not stand in a job's way where no daemon watches them.
pub fn end_what_is_over(context: &Context) {
    // The job says so itself if the files or the driver fail.
    let _ = serve(context, None, Depth::Due);
}

/// Waits for the turn that is under way. One that outstays `limit` is no reason to give up.
pub fn lock(context: &Context, limit: Duration) -> Option<LeaseLock<'_>> {
    let mut backoff = Backoff::new(limit);
    let lock = loop {
        match (LeaseLock::try_acquire(&context.store), backoff.next_pause()) {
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

/// Makes a read of the GPUs, and marks its leased instances. Leases begin and end meanwhile, so those from before and
/// from after the read both count.
pub fn read_marked<E>(context: &Context, mut read: impl FnMut() -> Result<Observation, E>) -> Result<Observation, E> {
    let mut rereads = 0;
    loop {
        let before = ledger(context).unwrap_or_default();
        let mut observation = read()?;
        let after = ledger(context).unwrap_or_default();
        let known = after.leases.iter().filter(|lease| lease.terms.id > before.last_id).count() as u64;
        if after.last_id.saturating_sub(before.last_id) <= known || rereads == REREADS {
            for gpu in &mut observation.gpus {
                [&before, &after].into_iter().for_each(|ledger| lease::mark(gpu, ledger));
            }
            observation.lost_leases = lease::lost(&observation.gpus, &before, &after);
            return Ok(observation);
        }
        rereads += 1;
    }
}

/// Keeps a read for placing leases, if the host has a pool.
pub fn remember(context: &Context, observation: &Observation, saved: &Choice) {
    context.inventory.replace(if saved.has_any_pool() { &observation.gpus } else { &[] });
    if let Ok(ledger) = ledger(context) {
        // A lease is refused, and `doctor` speaks, where this fails.
        let _ = lease::enforce_access(&site(context, &context.usable_settings(), Claimed::All), saved, &ledger);
    }
}

/// Tells the ledger of the instances that a job's read shows to be gone.
pub fn note_losses(context: &Context, lock: &LeaseLock<'_>, observation: &Observation) {
    if ledger(context).is_ok_and(|ledger| !ledger.leases.is_empty()) {
        let site = site(context, &context.usable_settings(), Claimed::All);
        lease::note_losses(&site, lock, observation).unwrap_or_else(|fault| tracing::warn!("{fault}"));
    }
}

/// Brings back the absent leases at a job's end. Returns a warning for each that stays away.
pub fn restore(context: &Context, settings: &Settings) -> Vec<String> {
    let is_absent = |stage| matches!(stage, Stage::Absent | Stage::Restoring);
    if !ledger(context).is_ok_and(|ledger| ledger.leases.iter().any(|lease| is_absent(lease.stage))) {
        return Vec::new();
    }
    let site = site(context, settings, Claimed::These(Default::default()));
    let turn =
        lock(context, settings.timeouts.driver_call).map(|lock| lease::take_turn(&site, &lock, None, Depth::Restore));
    let failure = turn.and_then(Result::err).map(|fault| fault.message);
    failure.into_iter().chain(warnings(&list(context).unwrap_or_default())).collect()
}

/// Gives up the leases of a damaged file.
pub fn discard_damage(context: &Context, settings: &Settings) -> Result<(), Fault> {
    match ledger(context).err().and_then(|_| lock(context, settings.timeouts.driver_call)) {
        Some(lock) => Ok(lock.discard_damage(&context.host.boot_id()?)?),
        None => Ok(()),
    }
}

/// A line for each lease that has no instance.
pub fn warnings(list: &LeaseList) -> Vec<String> {
    list.leases.iter().filter(|lease| lease.state == LeaseState::Missing).map(trouble).collect()
}

/// Why a lease is not active, in one line.
pub fn trouble(lease: &Lease) -> String {
    format!("{lease} is {}: {}", lease.state, lease.problem.as_deref().unwrap_or("it comes back with its GPU's layout"))
}

fn site<'c>(context: &'c Context, settings: &Settings, claimed: Claimed) -> Site<'c> {
    Site {
        store: &context.store,
        host: &*context.host,
        driver: (context.driver)(settings),
        settings: settings.leases.clone(),
        inventory: &context.inventory,
        claimed,
        holders: holding_pids,
    }
}

fn holding_pids(host: &dyn Host, gpu: &Gpu) -> Vec<u32> {
    open_handles(host, &[gpu]).iter().filter_map(|held| Some(held.holder.process()?.pid)).collect()
}

/// The GPUs of the stored jobs, and those in maintenance. A client that the running job starts may lease from them already.
fn claimed(context: &Context) -> Claimed {
    let State { mut running, parked, .. } = context.store.load::<State>().value;
    let is_final = |job: &JobRecord| match lock_owner(context).activity() {
        // A job that waits for its services before it commits may yet roll back.
        Some(Activity::StartingServices) => job.state != JobState::StartingServices,
        activity => activity == Some(Activity::StartingClients),
    };
    if running.as_ref().is_some_and(is_final) {
        running = None;
    }
    let maintenance = context.store.maintenance().map(|record| record.terms);
    if running.as_ref().is_some_and(|job| rules(job.kind).is_fresh_start)
        || maintenance.as_ref().is_some_and(|it| it.is_for_whole_host())
    {
        return Claimed::All;
    }
    let of_jobs = running.iter().chain(&parked).flat_map(|job| job.target.keys().chain(job.old.keys()));
    Claimed::These(of_jobs.chain(maintenance.iter().flat_map(|it| &it.gpus)).copied().collect())
}
