//! The daemon's part in leases: it hands orders to the engine, and takes turns.

use std::time::Duration;

use migd::lease::{Depth, Order, Outlook, Receipt, Wanted};
use migd::model::{Account, Fault, Lease, LeaseRequest};

use super::World;

/// A user whose process has their uid as its PID.
pub fn account(uid: u32) -> Account {
    Account { uid, user: format!("user{uid}"), pid: Some(uid) }
}

pub fn request(profile: &str) -> LeaseRequest {
    LeaseRequest::new(profile.parse().unwrap())
}

pub fn named(profile: &str, name: &str) -> LeaseRequest {
    LeaseRequest { name: Some(name.parse().unwrap()), ..request(profile) }
}

/// As `migctl run` asks.
pub fn bound(profile: &str) -> LeaseRequest {
    LeaseRequest { bind: true, ..request(profile) }
}

pub fn waiting(profile: &str) -> LeaseRequest {
    LeaseRequest { wait: Duration::from_secs(24 * 3600), ..bound(profile) }
}

impl World {
    /// `None` while a job has the lease lock.
    pub fn try_turn(&self, depth: Depth) -> Result<Option<Outlook>, Fault> {
        let mut orders = std::mem::take(&mut *self.orders.lock().unwrap());
        let outlook = self.engine().serve_leases(&mut orders, depth)?;
        self.orders.lock().unwrap().append(&mut orders);
        Ok(outlook)
    }

    #[track_caller]
    pub fn turn(&self) -> Outlook {
        self.try_turn(Depth::Due).unwrap().unwrap()
    }

    pub fn order(&self, by: Account, wanted: Wanted) -> Receipt {
        let (order, receipt) = Order::new(wanted, by);
        self.orders.lock().unwrap().push(order);
        receipt
    }

    /// Makes a request that has to wait.
    #[track_caller]
    pub fn queue(&self, uid: u32, request: LeaseRequest) -> Receipt {
        let receipt = self.order(account(uid), Wanted::Acquire(request));
        self.turn();
        assert!(*receipt.position.borrow() > 0, "it does not wait");
        receipt
    }

    #[track_caller]
    pub fn acquire(&self, uid: u32, request: LeaseRequest) -> Result<Lease, Fault> {
        self.answer(uid, Wanted::Acquire(request))
    }

    #[track_caller]
    pub fn release(&self, uid: u32, lease: impl ToString) -> Result<Lease, Fault> {
        self.answer(uid, Wanted::Release { lease: lease.to_string(), of_anyone: uid == 0 })
    }

    pub fn exit(&self, pid: u32) {
        self.host.state().exited.insert(pid);
        self.machine(|machine| machine.users.retain(|user| user.pid != pid));
    }

    /// Lets time pass, and takes the turn that is then due.
    #[track_caller]
    pub fn pass(&self, seconds: u64) -> Outlook {
        self.host.state().elapsed += Duration::from_secs(seconds);
        self.turn()
    }

    pub fn leases(&self) -> Vec<Lease> {
        self.engine().leases().unwrap().leases
    }

    #[track_caller]
    fn answer(&self, uid: u32, wanted: Wanted) -> Result<Lease, Fault> {
        let mut receipt = self.order(account(uid), wanted);
        let turn = self.try_turn(Depth::Due);
        receipt.answer.try_recv().unwrap_or_else(|_| Err(turn.expect_err("the order has no answer")))
    }
}
