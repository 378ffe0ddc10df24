//! A request about a lease, from its arrival to its answer.

use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::{oneshot, watch};

use crate::model::{Account, Fault, Lease, LeaseRequest};

/// What an order asks for.
#[derive(Debug, Clone)]
pub enum Wanted {
    Acquire(LeaseRequest),
    /// The end of the lease with this name or id. `of_anyone` is the right to end other users' leases.
    Release {
        lease: String,
        of_anyone: bool,
    },
}

/// A request that has yet to be answered.
pub struct Order {
    pub(super) ticket: u64,
    pub(super) wanted: Wanted,
    pub(super) by: Account,
    reply: oneshot::Sender<Result<Lease, Fault>>,
    position: watch::Sender<u32>,
}

/// The caller's end of an order. Dropping it withdraws the order.
pub struct Receipt {
    pub answer: oneshot::Receiver<Result<Lease, Fault>>,
    /// Its place in the queue, from 1. It is 0 until the order has to wait.
    pub position: watch::Receiver<u32>,
}

impl Order {
    pub fn new(wanted: Wanted, by: Account) -> (Self, Receipt) {
        static TICKETS: AtomicU64 = AtomicU64::new(0);
        let ((reply, answer), (position, watched)) = (oneshot::channel(), watch::channel(0));
        let order = Self { ticket: TICKETS.fetch_add(1, Ordering::Relaxed), wanted, by, reply, position };
        (order, Receipt { answer, position: watched })
    }

    /// Says whether the caller was still there to hear it.
    pub fn answer(self, answer: Result<Lease, Fault>) -> bool {
        self.reply.send(answer).is_ok()
    }

    pub fn is_withdrawn(&self) -> bool {
        self.reply.is_closed()
    }

    pub(super) fn show_position(&self, position: u32) {
        self.position.send_if_modified(|shown| std::mem::replace(shown, position) != position);
    }
}
