//! The daemon's part in leases: it hands calls to the engine, and steps the queue.

use std::time::Duration;

use migd::lease::queue::{Event, Wanted};
use migd::lease::{Outlook, Receipt};
use migd::model::{Account, FOREVER, Fault, GpuRef, Lease, LeaseList, LeaseRequest, Viewer};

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
    LeaseRequest { wait: FOREVER, ..bound(profile) }
}

pub fn on_gpu(gpu: u32, request: LeaseRequest) -> LeaseRequest {
    LeaseRequest { gpus: vec![GpuRef::Index(gpu)], ..request }
}

pub fn lasting(seconds: u64, request: LeaseRequest) -> LeaseRequest {
    LeaseRequest { duration: Some(Duration::from_secs(seconds)), ..request }
}

/// The answer to a call, if it has come. The caller has then heard it.
pub fn heard(receipt: &mut Receipt) -> Option<Result<Option<Lease>, Fault>> {
    let answer = receipt.answer.try_recv().ok()?;
    receipt.confirm();
    Some(answer)
}

/// The lease of a request that has waited, if it has been served.
#[track_caller]
pub fn served(receipt: &mut Receipt) -> Option<Lease> {
    heard(receipt).map(|answer| answer.unwrap().unwrap())
}

impl World {
    /// Steps the queue, as after the exit of a process, until it has to wait.
    pub fn step(&self) -> Outlook {
        self.engine().lease_keeper().post(Event::Exited);
        loop {
            let outlook = self.engine().settle_leases();
            if outlook.pause.is_none_or(|pause| pause > Duration::from_micros(1)) {
                return outlook;
            }
            self.host.state().elapsed += Duration::from_micros(1);
        }
    }

    pub fn ask(&self, by: Account, wanted: Wanted) -> Receipt {
        self.engine().lease_keeper().ask(by, wanted)
    }

    /// Makes a request that has to wait.
    #[track_caller]
    pub fn queue(&self, uid: u32, request: LeaseRequest) -> Receipt {
        self.queue_as(uid, uid, request)
    }

    #[track_caller]
    pub fn queue_as(&self, uid: u32, pid: u32, request: LeaseRequest) -> Receipt {
        let mut receipt = self.ask(Account { pid: Some(pid), ..account(uid) }, Wanted::Acquire(request));
        self.step();
        assert!(*receipt.position.borrow() > 0, "it does not wait: {:?}", heard(&mut receipt));
        receipt
    }

    #[track_caller]
    pub fn acquire(&self, uid: u32, request: LeaseRequest) -> Result<Lease, Fault> {
        self.acquire_as(uid, uid, request)
    }

    #[track_caller]
    pub fn acquire_as(&self, uid: u32, pid: u32, request: LeaseRequest) -> Result<Lease, Fault> {
        self.call(Account { pid: Some(pid), ..account(uid) }, Wanted::Acquire(request)).map(Option::unwrap)
    }

    #[track_caller]
    pub fn release(&self, uid: u32, lease: impl ToString) -> Result<(), Fault> {
        self.call(account(uid), Wanted::Release { lease: lease.to_string(), is_admin: uid == 0, force: false })
            .map(drop)
    }

    #[track_caller]
    pub fn extend(&self, uid: u32, lease: impl ToString, seconds: u64) -> Result<Lease, Fault> {
        let (lease, duration) = (lease.to_string(), Duration::from_secs(seconds));
        self.call(account(uid), Wanted::Extend { lease, is_admin: uid == 0, duration }).map(Option::unwrap)
    }

    pub fn exit(&self, pid: u32) {
        self.host.exit(pid);
    }

    /// Lets time pass, and takes the steps that are then due.
    pub fn pass(&self, seconds: u64) -> Outlook {
        self.host.state().elapsed += Duration::from_secs(seconds);
        self.step()
    }

    pub fn lease_list(&self, uid: u32) -> LeaseList {
        self.engine().leases(Some(&account(uid)), &Viewer::Root, None).unwrap()
    }

    pub fn leases(&self) -> Vec<Lease> {
        self.lease_list(0).leases
    }

    #[track_caller]
    pub fn call(&self, by: Account, wanted: Wanted) -> Result<Option<Lease>, Fault> {
        let mut receipt = self.ask(by, wanted);
        self.step();
        heard(&mut receipt).expect("the call has no answer")
    }
}
