//! From a request to what is stored of it.

use std::time::Duration;

use humantime::format_duration;

use super::order::Order;
use super::site::Site;
use crate::model::{Fault, FaultKind, Gpu, LeaseRequest, LeaseSettings, ProcessId};
use crate::plan::Spot;
use crate::store::{Terms, Waiter};

pub fn waiter(order: &Order, request: &LeaseRequest, keeper: ProcessId, now_usec: u64) -> Waiter {
    Waiter {
        keeper,
        ticket: order.ticket,
        profile: request.profile.clone(),
        name: request.name.clone(),
        gpus: request.gpus.clone(),
        uid: order.by.uid,
        user: order.by.user.clone(),
        pid: order.by.pid,
        since_usec: now_usec,
        until_usec: later(now_usec, request.wait),
        overtaken: 0,
    }
}

pub fn new(waiter: &Waiter, id: u64, gpu: &Gpu, spot: Spot, now_usec: u64, duration: Option<Duration>) -> Terms {
    Terms {
        id,
        name: waiter.name.clone(),
        uid: waiter.uid,
        user: waiter.user.clone(),
        address: gpu.address,
        gpu: gpu.index,
        profile: spot.profile,
        placement: spot.placement,
        since_usec: now_usec,
        expires_usec: duration.map(|duration| later(now_usec, duration)),
    }
}

/// How long a user's lease lasts. Root is exempt from `max-time`.
pub fn duration(settings: &LeaseSettings, request: &LeaseRequest, uid: u32) -> Result<Option<Duration>, Fault> {
    let refuse = |message: String| Err(Fault::new(FaultKind::InvalidArgs, message));
    match (request.duration, settings.max_time.filter(|_| uid != 0)) {
        (Some(Duration::ZERO), _) => refuse("a lease needs a time above zero, such as --for 2h".to_owned()),
        (Some(asked), Some(limit)) if asked > limit => {
            let (asked, limit) = (format_duration(asked), format_duration(limit));
            refuse(format!("{asked} is longer than leases.max-time; ask for {limit} or less"))
        }
        (asked, limit) => Ok(asked.or(limit)),
    }
}

/// The process that a lease is to end with.
pub fn process(site: &Site<'_>, request: &LeaseRequest, pid: Option<u32>) -> Result<Option<ProcessId>, Fault> {
    let unseen = "migd cannot see the caller's process, so it cannot tell when that ends; use `migctl acquire`";
    let find = || pid.and_then(|pid| site.identify(pid)).ok_or_else(|| Fault::new(FaultKind::InvalidArgs, unseen));
    request.bind.then(find).transpose()
}

fn later(now_usec: u64, by: Duration) -> u64 {
    now_usec.saturating_add(by.as_micros().try_into().unwrap_or(u64::MAX))
}
