//! The list of leases with what is free, and the use of the pools.

use std::sync::Arc;

use crate::engine::context::Context;
use crate::engine::leases;
use crate::engine::saved::SavedChoice;
use crate::lease::queue::free_devices;
use crate::lease::usage;
use crate::model::{Account, Accounting, Fault, LeaseList, Observation, Quota, Viewer, in_usec};
use crate::store::State;

/// The leases and the queue, with the quota of the user who asks. Without a read, the queue's last reads say what is free.
pub fn list(
    context: &Context,
    by: Option<&Account>,
    viewer: &Viewer,
    read: Option<&Observation>,
) -> Result<LeaseList, Fault> {
    let (ledger, saved) = (leases::ledger(context)?, SavedChoice::load(&context.store));
    let mut list = leases::list_of(context, &ledger)?;
    read.into_iter().for_each(|observation| leases::show_losses(&mut list, observation));
    let gpus = read.map_or_else(|| context.keeper.gpus(), |it| it.gpus.iter().cloned().map(Arc::new).collect());
    let claims = leases::claims(context, context.store.load::<State>().value);
    list.free = free_devices(&gpus, saved.or_empty(), &ledger, &claims);
    list.quota = by.filter(|_| list.free.is_some()).map(|Account { uid, user, .. }| {
        let limits = context.usable_settings().leases.limits(*uid, user);
        let (max_slices, max_time_usec) = (limits.max_slices, limits.max_time.map(in_usec));
        Quota { uid: *uid, slices: ledger.share_of(*uid).sevenths(), max_slices, max_time_usec }
    });
    let hidden = context.host.hidden_from(viewer, list.leases.iter().filter_map(|lease| lease.pid).collect());
    for lease in &mut list.leases {
        let is_bound = |pid: &u32| {
            let process = ledger.lease(lease.id).and_then(|record| record.process());
            !hidden.contains(pid) && process.is_some_and(|it| context.host.start_time(*pid) == Some(it.start_time))
        };
        lease.command = lease.pid.filter(is_bound).and_then(|pid| context.host.command_line(pid));
    }
    Ok(list)
}

/// The use of the pools from `since_usec`, until `until_usec` or now.
pub fn accounting(context: &Context, since_usec: u64, until_usec: Option<u64>) -> Result<Accounting, Fault> {
    let now = context.host.now_usec();
    Ok(usage::accounting(&context.store, &leases::ledger(context)?, since_usec, until_usec.unwrap_or(now), now))
}
