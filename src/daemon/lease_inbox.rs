//! Where orders for leases, and calls for a turn, wait for the clerk.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::{Notify, watch};

use crate::lease::{self, Depth, Order, Receipt, Wanted};
use crate::model::{Account, Fault, FaultKind, Remedy, Status};

/// How long an order waits for a boot job, or for the lock. It is under the client's own limit.
pub const TURN_TIMEOUT: Duration = Duration::from_secs(240);
/// The pause between tries at the lease lock. Nothing announces that it is free.
pub const LOCK_POLL: Duration = Duration::from_millis(20);

/// The orders and requests for a turn that the lease worker has yet to take.
pub struct Desk {
    inbox: Mutex<Inbox>,
    bell: Notify,
    /// Marks each change of a lease or of the queue.
    pub changes: watch::Sender<()>,
}

struct Inbox {
    orders: Vec<Order>,
    depth: Depth,
}

impl Default for Desk {
    fn default() -> Self {
        let inbox = Inbox { orders: Vec::new(), depth: Depth::Restore };
        Self { inbox: Mutex::new(inbox), bell: Notify::new(), changes: watch::Sender::new(()) }
    }
}

impl Desk {
    pub fn order(&self, wanted: Wanted, by: Account) -> Receipt {
        let (order, receipt) = Order::new(wanted, by);
        self.inbox().orders.push(order);
        self.bell.notify_one();
        receipt
    }

    /// Asks for a turn that looks at least this far.
    pub fn ring(&self, depth: Depth) {
        let mut inbox = self.inbox();
        inbox.depth = inbox.depth.max(depth);
        self.bell.notify_one();
    }

    /// Takes a hint from a status: another process may have made a lease, or destroyed an instance.
    pub fn notice(&self, status: &Status) {
        let leases = &status.leases.leases;
        if status.job.is_none() && status.gpus.iter().any(|each| lease::has_lost_instance(leases, &each.gpu)) {
            self.ring(Depth::Verify);
        } else if !leases.is_empty() {
            self.ring(Depth::Due);
        }
    }

    /// Returns once there is something to take.
    pub async fn rung(&self) {
        self.bell.notified().await;
    }

    /// Takes the new orders, and how far the turn is to look.
    pub fn take(&self) -> (Vec<Order>, Depth) {
        let mut inbox = self.inbox();
        (std::mem::take(&mut inbox.orders), std::mem::replace(&mut inbox.depth, Depth::Due))
    }

    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The refusal of an order that no turn has reached in time.
pub fn no_turn() -> Fault {
    Fault::new(FaultKind::Busy, "a job has kept the GPUs to itself for minutes").advise(Remedy::Wait)
}
