//! What each lease has used, until the files of `migctl usage` have it.

use std::time::Duration;

use super::event::{Scope, Situation, Task};
use super::state::Queue;
use crate::lease::view;
use crate::model::{Fault, in_usec};
use crate::store::{Charge, Owner};

/// How long charges are gathered before they are written. A power cut loses no more than this of the ended leases.
const WRITE_DELAY: Duration = Duration::from_secs(2);
/// The time between two charges of a running lease. A power cut loses no more than this of its use.
const ROUND: Duration = Duration::from_secs(5 * 60);
/// The most charges that are kept while the disk takes none. The oldest are dropped.
const MOST_UNWRITTEN: usize = 10_000;

impl Queue {
    /// Charges a lease's use up to now. Unless it `goes_on`, it is charged no further.
    pub(super) fn charge(&mut self, id: u64, goes_on: bool) {
        let now = self.clock.now;
        let Some(lease) = self.lease_mut(id) else { return };
        let charge = view::uncharged(lease, now);
        lease.charged_usec = lease.charged_usec.filter(|_| goes_on).map(|charged| charged.max(now));
        self.ledger.charges.extend(charge);
    }

    /// Counts a lease that has just begun, and the time for which its request waited.
    pub(super) fn charge_wait(&mut self, id: u64, waited_usec: u64) {
        let (user, now) = (self.ledger.lease(id).map(|lease| lease.owner.user.clone()), self.clock.now);
        let charge = |user| Charge { lease: id, user, from_usec: now, to_usec: now, amount: 0, leases: 1, waited_usec };
        self.ledger.charges.extend(user.map(charge));
    }

    pub(super) fn note_charged(&mut self, written: Result<usize, Fault>) {
        let (books, charges) = (&mut self.bookkeeping, &mut self.ledger.charges);
        (books.is_charging, books.has_write_failed) = (false, written.is_err());
        books.write_usec = written.is_err().then(|| self.clock.after(ROUND));
        charges.drain(..written.unwrap_or(charges.len().saturating_sub(MOST_UNWRITTEN)).min(charges.len()));
    }

    /// Charges the running leases and looks up their owners once in each round, and has the charges written.
    pub(super) fn keep_books(&mut self, at: &Situation) {
        if at.scope != Scope::All && !at.is_leaving {
            return;
        }
        let oldest = self.ledger.leases.iter().filter_map(|lease| lease.charged_usec).min();
        let is_round = oldest.is_some_and(|time| self.clock.has_reached(time.saturating_add(in_usec(ROUND))));
        if is_round {
            self.charge_running();
        }
        if !self.ledger.leases.is_empty() && (is_round || !self.bookkeeping.has_looked_up_owners) {
            self.bookkeeping.has_looked_up_owners = true;
            let mut owners: Vec<Owner> = self.ledger.leases.iter().map(|lease| lease.owner.clone()).collect();
            owners.sort_by_key(|owner| owner.uid);
            owners.dedup();
            self.start(Task::LookUpOwners(owners));
        }
        let books = &mut self.bookkeeping;
        if self.ledger.charges.is_empty() || books.is_charging {
            return;
        }
        let time = *books.write_usec.get_or_insert(self.clock.after(WRITE_DELAY));
        if (at.is_leaving && !books.has_write_failed) || self.clock.has_reached(time) {
            books.is_charging = true;
            self.start(Task::Charge(self.ledger.charges.clone()));
        }
    }

    /// Charges every running lease up to now.
    pub(super) fn charge_running(&mut self) {
        self.lease_ids().into_iter().for_each(|id| self.charge(id, true));
    }
}
