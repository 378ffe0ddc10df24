//! Leases and their queue. docs/reference/leases.md has the promises, and docs/development/architecture.md the stages.
//!
//! All work happens in turns under the lease lock. A turn ends what is over, brings back what is absent, and then
//! serves the queue. Nothing here waits for room: the caller takes another turn when its [`Outlook`] says so.

mod end;
mod files;
mod inventory;
mod journal;
mod make;
mod order;
mod pools;
mod queue;
mod refusal;
mod site;
mod terms;
mod turn;
mod view;

use std::time::Duration;

use crate::model::{Fault, Observation, ProcessId};
use crate::store::{LeaseLock, Ledger};
pub use files::enforce_access;
pub use inventory::Inventory;
pub use order::{Order, Receipt, Wanted};
pub use site::{Claimed, Site};
use turn::Turn;
pub use view::{list, lost, mark};

/// How much a turn looks into, beyond what is due.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    Due,
    /// It also tries every absent lease, and writes every lease's files.
    Restore,
    /// It first reads the GPUs, since an instance may have gone.
    Verify,
}

/// What calls for the next turn.
#[derive(Debug, Default)]
pub struct Outlook {
    /// The end of this time.
    pub pause: Option<Duration>,
    /// The end of any of these.
    pub processes: Vec<ProcessId>,
    /// Whether this turn changed a lease or the queue.
    pub has_changed: bool,
}

/// Takes one turn. The orders that it answers leave `orders`; with `None` it leaves the queue alone.
pub fn take_turn(
    site: &Site<'_>,
    lock: &LeaseLock<'_>,
    orders: Option<&mut Vec<Order>>,
    depth: Depth,
) -> Result<Outlook, Fault> {
    let mut turn = Turn::begin(site, lock)?;
    if depth == Depth::Verify && !turn.ledger.leases.is_empty() {
        // Each lease's own step says so if the driver is gone.
        let _ = turn.read_all();
    }
    end::end_what_is_over(&mut turn);
    make::restore_absent(&mut turn, depth >= Depth::Restore);
    if depth >= Depth::Restore {
        files::sweep(site, &turn.ledger.leases);
        files::write(site, &turn.ledger.leases).unwrap_or_else(|fault| tracing::warn!("{fault}"));
    }
    if let Some(orders) = orders {
        queue::serve(&mut turn, orders);
    }
    if turn.has_changed {
        let _ = turn.enforce_access();
    }
    turn.save()?;
    // Damage to that file would otherwise show only at the next boot, when nothing can mend it.
    lock.save_lasting(&turn.ledger).unwrap_or_else(|error| tracing::warn!("{error}"));
    Ok(outlook(site, &turn.ledger, turn.has_changed))
}

/// Notes the leases whose instances a job's read shows to be gone, before the job can put others in their places.
pub fn note_losses(site: &Site<'_>, lock: &LeaseLock<'_>, observation: &Observation) -> Result<(), Fault> {
    let mut turn = Turn::begin(site, lock)?;
    observation.gpus.iter().for_each(|gpu| turn.note_losses(gpu));
    turn.save()
}

fn outlook(site: &Site<'_>, ledger: &Ledger, has_changed: bool) -> Outlook {
    let mut outlook = Outlook { has_changed, ..Outlook::default() };
    let now = site.host.now_usec();
    let mut times: Vec<u64> = ledger.waiting.iter().map(|waiter| waiter.until_usec).filter(|at| *at > now).collect();
    for lease in &ledger.leases {
        let retry = lease.retry.as_ref();
        // A lease that is already over has a retry to wake it.
        let expiry = lease.terms.expires_usec.filter(|at| retry.is_none() || *at > now);
        let holder = lease.process.filter(|process| retry.is_none() || site.is_running(*process));
        times.extend(expiry.into_iter().chain(retry.map(|retry| retry.at_usec)));
        outlook.processes.extend(holder.iter().chain(retry.iter().flat_map(|retry| &retry.awaited)));
    }
    Outlook { pause: times.into_iter().min().map(|at| Duration::from_micros(at.saturating_sub(now))), ..outlook }
}
