//! Where orders for leases, and calls for a turn, wait for the lease worker.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::{Notify, watch};

use crate::engine::Reading;
use crate::lease::{Depth, Order, Receipt, Wanted};
use crate::model::{Account, Fault, FaultKind, Remedy, Status};

/// How long an order waits for a boot job, or for the lock. It is under the client's own limit.
pub const TURN_TIMEOUT: Duration = Duration::from_secs(240);
/// The pause between tries at the lease lock. Nothing announces that it is free.
pub const LOCK_POLL: Duration = Duration::from_millis(20);

/// The orders and requests for a turn that the lease worker has yet to take.
pub struct LeaseInbox {
    pending: Mutex<Pending>,
    arrival: Notify,
    /// Marks each change of a lease or of the queue.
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

    /// Asks for a turn that looks at least this far.
    pub fn ask_for_turn(&self, depth: Depth) {
        let mut pending = self.pending();
        pending.depth = pending.depth.max(depth);
        self.arrival.notify_one();
    }

    /// Takes a hint from a read: another process may have made a lease, or destroyed an instance.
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

    /// Takes the new orders, and how far the turn is to look.
    pub fn take(&self) -> (Vec<Order>, Depth) {
        let mut pending = self.pending();
        (std::mem::take(&mut pending.orders), std::mem::replace(&mut pending.depth, Depth::Due))
    }

    fn pending(&self) -> MutexGuard<'_, Pending> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The refusal of an order that no turn has reached in time.
pub fn no_turn() -> Fault {
    Fault::new(FaultKind::Busy, "a job has kept the GPUs to itself for minutes").advise(Remedy::Wait)
}
