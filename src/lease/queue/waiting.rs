//! The requests that have no place: whether each goes on waiting, and what it is told if not.

use std::collections::BTreeMap;
use std::time::Duration;

use super::event::{Action, GpuTask, Request, Situation};
use super::fair_share::Standing;
use super::pools::{PoolGpu, Pools};
use super::refusal;
use super::state::{Check, Queue};
use crate::lease::view;
use crate::model::{Fault, FaultKind, in_usec};
use crate::plan::{Offers, Tenure};
use crate::store::Spare;

/// The bus allows a user 256 connections, and the user's other programs need some.
const MOST_WAITING_OF_ONE_USER: usize = 200;
const MOST_WAITING: usize = 1024;
/// How long a request keeps its place after a restart, for its process to ask again.
const DETACHED: Duration = Duration::from_secs(60);
/// How long a request that may not wait is held for leases that are just ending, or for a read that may show room.
const SETTLING: Duration = Duration::from_secs(10);
/// Beyond this position, a caller is told only when its position has halved or doubled. Otherwise each handover would
/// cost a message for every request in the queue.
const EXACT_POSITIONS: u32 = 10;

impl Queue {
    /// Refuses the requests whose time is up or that can never be served, and lets the others wait.
    pub(super) fn dismiss(&mut self, at: &Situation) {
        if self.requests.iter().any(|request| request.caller.is_none()) {
            let until = *self.detached_until.get_or_insert(self.clock.after(DETACHED));
            let is_over = self.clock.has_reached(until);
            self.requests.retain(|request| request.caller.is_some() || !is_over);
        }
        if self.requests.iter().all(|request| request.is_placed) {
            return;
        }
        let (gpus, users) = (self.all_gpus(), self.standings(at));
        let mut pools = self.pools(&gpus, at);
        let is_unknown = self.has_unseen_gpu(at) || pools.gpus.iter().any(PoolGpu::lacks_profiles);
        let is_reading = self.is_surveying(at) || self.lanes.values().any(|lane| lane.is_being_read());
        let is_settled = at.claims.is_empty()
            && at.choice_fault.is_none()
            && !(is_unknown || is_reading)
            && pools.gpus.iter().all(|gpu| gpu.is_as_saved);
        let is_freeing = self.is_freeing_room();
        let (mut kinds, mut verdicts) = (BTreeMap::new(), Vec::new());
        for (position, request) in self.requests.iter().enumerate() {
            let Some(user) = users.get(&request.waiter.account()) else { continue };
            if request.is_placed || request.caller.is_none() {
                continue;
            }
            let offers = kinds.entry(&request.kind).or_insert_with(|| refusal::offers(&mut pools, &request.waiter));
            let is_held = |is_under_way: bool| {
                is_under_way && !self.clock.has_reached(request.waiter.since_usec.saturating_add(in_usec(SETTLING)))
            };
            let is_undecided = (self.lanes.is_empty() && self.is_surveying(at)) || self.namesake(request).is_some();
            if !request.is_queued && (is_undecided || (offers.is_err() && is_held(is_reading))) {
                continue;
            }
            let is_over = request.waiter.until_usec.is_some_and(|until| self.clock.has_reached(until));
            let is_sure = if request.is_queued { is_settled } else { !is_unknown };
            let never = match &*offers {
                _ if !is_sure && !is_over => None,
                Err(fault) => Some(self.blindness(&pools, at).unwrap_or_else(|| fault.clone())),
                Ok(_) => never_within_quota(request, user),
            };
            let verdict = match (never, &*offers) {
                (Some(fault), _) => Some(fault),
                (None, Ok(offers)) if is_over => {
                    let is_restarting = !request.is_queued && !self.ledger.stopped_units.is_empty();
                    if is_restarting || (request.setback.is_none() && is_held(is_reading || is_freeing)) {
                        continue;
                    }
                    Some(self.why_unserved(&pools, offers, request, user, at))
                }
                _ if request.is_queued => continue,
                _ => None,
            };
            verdicts.push((position, verdict));
        }
        let mut refused = Vec::new();
        for (position, verdict) in verdicts {
            refused.extend(verdict.or_else(|| self.enqueue(position).err()).map(|fault| (position, fault)));
        }
        for (position, fault) in refused.into_iter().rev() {
            let call = self.requests.remove(position).call();
            call.into_iter().for_each(|call| self.answer(call, Err(fault.clone())));
            // It may have kept places that another can have now.
            self.clock.has_reached(self.clock.now + u64::from(!self.requests.is_empty()));
        }
    }

    fn enqueue(&mut self, position: usize) -> Result<(), Fault> {
        let uid = self.requests.get(position).map(|request| request.waiter.owner.uid);
        let queued = || self.requests.iter().filter(|request| request.is_queued && !request.is_placed);
        let cause = if queued().filter(|it| Some(it.waiter.owner.uid) == uid).count() >= MOST_WAITING_OF_ONE_USER {
            format!("{MOST_WAITING_OF_ONE_USER} of this user's requests wait already")
        } else if queued().count() >= MOST_WAITING {
            format!("{MOST_WAITING} requests wait already")
        } else {
            self.give_id(position);
            self.requests.get_mut(position).into_iter().for_each(|request| request.is_queued = true);
            return Ok(());
        };
        Err(Fault::new(
            FaultKind::OverQuota,
            format!("{cause}, which is the limit; try again once one has been served"),
        ))
    }

    /// Gives a request the id of its lease, unless it has one.
    pub(super) fn give_id(&mut self, position: usize) {
        if let Some(request) = self.requests.get_mut(position).filter(|request| request.waiter.id == 0) {
            self.ledger.last_id = self.ledger.last_id.saturating_add(1);
            request.waiter.id = self.ledger.last_id;
        }
    }

    /// Whether a lease is being checked for holders, or an instance destroyed for the first time.
    fn is_freeing_room(&self) -> bool {
        let is_destroying = |spare: &Spare| {
            let task = self.lanes.get(&spare.device.address).and_then(|lane| lane.task.as_ref());
            !self.refusals.contains_key(&spare.device.place())
                && matches!(task, Some(GpuTask::Destroy(_) | GpuTask::Make { .. }))
        };
        self.work.values().any(|work| work.check != Check::None) || self.ledger.spares.iter().any(is_destroying)
    }

    /// Why the queue does not know all of the pools, if that is so.
    fn blindness(&self, pools: &Pools<'_>, at: &Situation) -> Option<Fault> {
        let unread = self.survey.trouble.as_ref().filter(|_| pools.gpus.is_empty() && at.choice.has_any_pool());
        let unlisted = pools.gpus.iter().find(|gpu| gpu.lacks_profiles() && !gpu.has_right_mode);
        at.choice_fault.or(unread.map(|it| &it.fault)).cloned().or(unlisted.map(refusal::wrong_mode))
    }

    /// What stands in the way of a request that could be served later.
    fn why_unserved(
        &self,
        pools: &Pools<'_>,
        offers: &[Offers],
        request: &Request,
        user: &Standing,
        at: &Situation,
    ) -> Fault {
        let waiter = &request.waiter;
        if let Some((fault, _)) = &request.setback {
            return fault.clone();
        }
        if let Some(limit) = user.limit.filter(|_| !user.allows(waiter.share)) {
            return refusal::over_quota(waiter, waiter.share, user.held, limit);
        }
        let offered =
            || offers.iter().flatten().filter_map(|(position, it)| Some((*position, pools.gpus.get(*position)?, it)));
        let has_room = |position: usize, profile| {
            pools.pools.get(position).is_some_and(|it| it.room(profile, Some(Tenure::Leaving)) > 0)
        };
        let troubles = offered().filter(|(position, _, profile)| has_room(*position, profile));
        if let Some(fault) = Fault::combine(troubles.filter_map(|(_, gpu, profile)| self.trouble_of(gpu, profile))) {
            return fault;
        }
        let is_claimed = |gpu: &PoolGpu| at.claims.closes(gpu.gpu, at.choice);
        if offered().all(|(_, gpu, _)| is_claimed(gpu)) {
            let mut gpus: Vec<u32> = offered().map(|(_, it, _)| it.gpu.index).collect();
            gpus.sort_unstable();
            gpus.dedup();
            return refusal::claimed(waiter, &gpus, at.claims.maintenance.is_some() && !at.claims.has_running_job());
        }
        match offered().next().filter(|_| offered().all(|(_, gpu, _)| !gpu.has_right_mode)) {
            Some((_, gpu, _)) => refusal::wrong_mode(gpu),
            None => {
                let others = self.requests.iter().filter(|it| it.is_queued && !it.is_placed).count();
                let is_open =
                    |gpu: &PoolGpu| gpu.has_right_mode && !is_claimed(gpu) && self.is_readable(gpu.gpu.address);
                refusal::no_room(pools, waiter, others.saturating_sub(usize::from(request.is_queued)), is_open)
            }
        }
    }

    /// Tells the callers that wait of their positions.
    pub(super) fn show_positions(&mut self) {
        let waiting = self.requests.iter().enumerate().filter(|(_, it)| it.is_queued && !it.is_placed);
        let order = view::in_order(&self.ledger, waiting.map(|(index, request)| (index, &request.waiter)));
        for (index, position) in order.into_iter().zip(1_u32..) {
            let Some(caller) = self.requests.get_mut(index).and_then(|it| it.caller.as_mut()) else { continue };
            let (least, most) = (position.min(caller.position), position.max(caller.position));
            if least != most && (least <= EXACT_POSITIONS || most >= least.saturating_mul(2)) {
                caller.position = position;
                self.actions.push(Action::Queued(caller.call, position));
            }
        }
    }
}

fn never_within_quota(request: &Request, user: &Standing) -> Option<Fault> {
    let limit = user.limit.filter(|_| !request.waiter.share.is_within(user.limit))?;
    Some(refusal::over_quota(&request.waiter, request.waiter.share, user.held, limit))
}
