//! The lease worker's inbox: orders for leases, and requests that it take a turn. A turn is one pass over all leases
//! and the queue.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::{Notify, watch};

use crate::engine::Reading;
use crate::lease::{Depth, Order, Receipt, Wanted};
use crate::model::{Account, Fault, FaultKind, Remedy, Status};

/// How long an order waits for a boot job to end, or for the lease lock. It is shorter than the client's own deadline.
pub const TURN_TIMEOUT: Duration = Duration::from_secs(240);
/// The pause between tries at the lease lock. Nothing announces that it is free.
pub const LOCK_POLL: Duration = Duration::from_millis(20);

/// The orders and requests for a turn that the lease worker has yet to take.
pub struct LeaseInbox {
    pending: Mutex<Pending>,
    arrival: Notify,
    /// Is sent a value whenever a lease or the queue changes.
    pub changes: watch::Sender<()>,
}

struct Pending {
    orders: Vec<Order>,
    depth: Depth,
}

impl Default for LeaseInbox {
    fn default() -> Self {
        let pending = Pending { orders: Vec::new(), depth: Depth::Restore };
        Self { pending: Mutex::new(pending), arrival: Notify::new(), changes: watch::Sender::new(()) }
    }
}

impl LeaseInbox {
    pub fn order(&self, wanted: Wanted, by: Account) -> Receipt {
        let (order, receipt) = Order::new(wanted, by);
        self.pending().orders.push(order);
        self.arrival.notify_one();
        receipt
    }

    /// Asks the worker for a turn that checks at least as much as `depth`.
    pub fn ask_for_turn(&self, depth: Depth) {
        let mut pending = self.pending();
        pending.depth = pending.depth.max(depth);
        self.arrival.notify_one();
    }

    /// Asks for a turn if a read of the GPUs suggests one: another process may have made a lease, or destroyed a leased
    /// instance.
    pub fn notice(&self, reading: &Reading, status: &Status) {
        if status.job.is_none() && reading.as_ref().is_ok_and(|observation| !observation.lost_leases.is_empty()) {
            self.ask_for_turn(Depth::Verify);
        } else if !status.leases.leases.is_empty() {
            self.ask_for_turn(Depth::Due);
        }
    }

    /// Returns once there is something to take.
    pub async fn arrived(&self) {
        self.arrival.notified().await;
    }

    /// Takes the new orders, and the depth that has been asked for.
    pub fn take(&self) -> (Vec<Order>, Depth) {
        let mut pending = self.pending();
        (std::mem::take(&mut pending.orders), std::mem::replace(&mut pending.depth, Depth::Due))
    }

    fn pending(&self) -> MutexGuard<'_, Pending> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The fault of an order that was not served within `TURN_TIMEOUT`.
pub fn no_turn() -> Fault {
    Fault::new(FaultKind::Busy, "a job has kept the GPUs to itself for minutes").advise(Remedy::Wait)
}
