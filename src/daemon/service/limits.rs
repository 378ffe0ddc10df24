//! Limits on the calls of users other than root. A call past a limit is refused at once.
//! docs/reference/dbus.md lists them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::model::{Fault, FaultKind, Viewer};

/// A request beyond this size counts against the limits on bytes.
pub const SMALL_REQUEST_BYTES: usize = 16 << 10;
const CALLS_PER_SECOND: f64 = 20.0;
const BURST_CALLS: f64 = 250.0;
const ONE_USER: Load = Load { calls: 250, bytes: 3 << 20 };
/// After a restart, every request of a full queue of leases calls again at once.
const ALL_USERS: Load = Load { calls: 1280, bytes: 4 << 20 };
/// How many users' call rates are kept. Beyond this number, idle users are dropped.
const REMEMBERED_USERS: usize = 1024;

/// A number of calls, and the total size of those among them that are large.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Load {
    calls: usize,
    bytes: usize,
}

impl Load {
    fn of(bytes: usize) -> Self {
        Self { calls: 1, bytes: if bytes > SMALL_REQUEST_BYTES { bytes } else { 0 } }
    }

    fn has_room_for(self, more: Self, limit: Self) -> bool {
        self.calls + more.calls <= limit.calls && self.bytes + more.bytes <= limit.bytes
    }

    fn add(&mut self, more: Self) {
        self.calls += more.calls;
        self.bytes += more.bytes;
    }

    fn remove(&mut self, less: Self) {
        self.calls -= less.calls;
        self.bytes -= less.bytes;
    }
}

struct Account {
    load: Load,
    credit: f64,
    credited: Instant,
}

impl Account {
    fn credit(&mut self) -> f64 {
        let since = std::mem::replace(&mut self.credited, Instant::now());
        self.credit = BURST_CALLS.min(self.credit + since.elapsed().as_secs_f64() * CALLS_PER_SECOND);
        self.credit
    }
}

#[derive(Default)]
struct Accounts {
    users: HashMap<Option<u32>, Account>,
    all_users: Load,
}

/// The calls that are being served, and the permits to serve them.
pub struct Limits {
    accounts: Arc<Mutex<Accounts>>,
    root_permits: Arc<Semaphore>,
    user_permits: Arc<Semaphore>,
}

impl Default for Limits {
    fn default() -> Self {
        // There are so few permits that a job always finds a free thread, and memory does not grow with the number of
        // callers.
        Self {
            accounts: Arc::default(),
            root_permits: Semaphore::new(2).into(),
            user_permits: Semaphore::new(1).into(),
        }
    }
}

/// A call's share of the limits, which is free again once this is dropped.
pub struct Ticket {
    accounts: Arc<Mutex<Accounts>>,
    payer: Payer,
    load: Load,
}

enum Payer {
    Root,
    User(Option<u32>),
}

/// Allows its holder to compute an answer and send it.
pub struct Permit {
    _permit: Option<OwnedSemaphorePermit>,
}

impl Limits {
    /// Admits a call of this size until it has been answered.
    pub fn admit(&self, viewer: &Viewer, bytes: usize) -> Result<Ticket, Fault> {
        let load = Load::of(bytes);
        let uid = match viewer {
            Viewer::Root => return Ok(self.ticket(Payer::Root, load)),
            Viewer::User { uid, .. } => Some(*uid),
            Viewer::Anyone => None,
        };
        let accounts = &mut *lock(&self.accounts);
        if accounts.users.len() >= REMEMBERED_USERS {
            accounts.users.retain(|_, account| account.load.calls > 0 || account.credit() < BURST_CALLS);
        }
        let fresh = || Account { load: Load::default(), credit: BURST_CALLS, credited: Instant::now() };
        let account = accounts.users.entry(uid).or_insert_with(fresh);
        if account.credit() < 1.0 {
            return Err(refusal(&format!("this user has made more than {CALLS_PER_SECOND} calls a second")));
        }
        if !account.load.has_room_for(load, ONE_USER) || !accounts.all_users.has_room_for(load, ALL_USERS) {
            return Err(refusal("too many calls, or too large ones, are waiting for an answer"));
        }
        account.credit -= 1.0;
        account.load.add(load);
        accounts.all_users.add(load);
        Ok(self.ticket(Payer::User(uid), load))
    }

    /// Waits for a permit. Root has permits of its own, so it never queues behind other users.
    pub async fn permit(&self, viewer: &Viewer) -> Permit {
        let permits = if *viewer == Viewer::Root { &self.root_permits } else { &self.user_permits };
        Permit { _permit: permits.clone().acquire_owned().await.ok() }
    }

    fn ticket(&self, payer: Payer, load: Load) -> Ticket {
        Ticket { accounts: self.accounts.clone(), payer, load }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        match self.payer {
            Payer::Root => {}
            Payer::User(uid) => {
                let mut accounts = lock(&self.accounts);
                accounts.all_users.remove(self.load);
                accounts.users.entry(uid).and_modify(|account| account.load.remove(self.load));
            }
        }
    }
}

/// The answer to a call that is past a limit.
pub fn refusal(cause: &str) -> Fault {
    Fault::new(FaultKind::Busy, format!("migd refuses this call, because {cause}; try again in a moment"))
}

fn lock(accounts: &Mutex<Accounts>) -> MutexGuard<'_, Accounts> {
    accounts.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn user(uid: u32) -> Viewer {
        Viewer::User { uid, groups: Vec::new() }
    }

    #[test]
    fn large_requests_are_limited_for_one_user_and_for_all_but_never_for_root() {
        let limits = Limits::default();
        let mut held: Vec<Ticket> = (0..3).map(|_| limits.admit(&user(1), MIB).unwrap()).collect();
        assert!(limits.admit(&user(1), MIB).is_err() && limits.admit(&user(1), 100).is_ok());
        held.push(limits.admit(&user(2), MIB).unwrap());
        assert!(limits.admit(&user(3), MIB).is_err() && limits.admit(&Viewer::Root, 9 * MIB).is_ok());
        held.clear();
        assert!(limits.admit(&user(1), MIB).is_ok());
    }

    #[test]
    fn one_user_who_keeps_calling_is_refused_and_another_is_not() {
        let limits = Limits::default();
        let first_refused = (0..100_000).position(|_| limits.admit(&user(1), 0).is_err());
        assert!(first_refused >= Some(250), "{first_refused:?}");
        assert!(limits.admit(&user(2), 0).is_ok());
    }
}
