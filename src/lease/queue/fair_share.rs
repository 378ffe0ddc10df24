//! Which request is served next, and which places are kept for those that wait.
//!
//! The user who holds least comes first, and each user's requests are tried in their order. A user's oldest request
//! that has been overtaken too often comes before all of those, and its places are kept free for it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::event::{Request, Situation};
use super::pools::{PoolGpu, Pools};
use super::refusal;
use super::state::Queue;
use crate::lease::view::MOST_OVERTAKES;
use crate::model::{DeviceProfile, Gpu, OnOverdue, Share};
use crate::plan::{self, Offers, Spot, Tenure};
use crate::store::{Device, LeaseRecord, Lifetime, Spare};

/// How soon a request whose process is stopped is looked at again. The kernel does not announce that it runs again.
const STOPPED_RECHECK: Duration = Duration::from_secs(2);

/// What would have to go for waiting requests to be served.
#[derive(Default)]
pub struct Needs {
    /// The serials of the overdue leases in their way.
    pub stops: BTreeSet<u64>,
    /// Whether a spare that a monitor keeps is in their way.
    pub monitors: bool,
}

/// What one user holds and may hold.
pub struct Standing {
    pub held: Share,
    /// The part of `held` that has neither a process nor a time to end it.
    endless: Share,
    pub limit: Option<u32>,
    /// The position of the user's oldest request that has no place yet.
    oldest: usize,
    /// Quota that is kept for that request.
    kept: Share,
}

impl Standing {
    pub fn allows(&self, more: Share) -> bool {
        (self.held + self.kept + more).is_within(self.limit)
    }
}

/// What one walk through the queue has found out about a kind of request. Room only shrinks during a walk, so what has
/// failed once is not tried again.
struct Kind {
    /// The offers of the GPUs that can be used now.
    offers: Vec<Offers>,
    share: Share,
    may_fit: bool,
    may_fit_after_stops: bool,
}

impl Queue {
    /// Places every request that can be served now.
    pub(super) fn serve(&mut self, at: &Situation) -> Needs {
        loop {
            let mut needs = Needs::default();
            if self.requests.iter().all(|request| request.is_placed) {
                return needs;
            }
            let (gpus, mut users) = (self.all_gpus(), self.standings(at));
            let mut kinds = BTreeMap::new();
            let next = self.next_to_serve(self.pools(&gpus, at), &mut users, &mut kinds, &mut needs, at);
            for request in &mut self.requests {
                if let Some(Some(kind)) = kinds.get(&request.kind) {
                    request.waiter.share = kind.share;
                }
            }
            let Some((position, devices)) = next else { return needs };
            self.count_overtakes(position, &users);
            self.place(position, devices, at);
        }
    }

    pub(super) fn pools<'g>(&self, gpus: &'g [Arc<Gpu>], at: &Situation) -> Pools<'g> {
        let of_spare = |spare: &Spare| match self.refusals.get(&spare.device.place()) {
            None => Tenure::Leaving,
            Some(refused) if refused.restart.is_some() => Tenure::Spare,
            Some(_) => Tenure::OpenEnded,
        };
        Pools::new(gpus, at.choice, &self.ledger, |lease| self.tenure(lease, at), of_spare)
    }

    fn tenure(&self, lease: &LeaseRecord, at: &Situation) -> Tenure {
        let is_past_time = lease.expires_usec.is_some_and(|time| time <= self.clock.now);
        if lease.stop.is_some() {
            Tenure::Leaving
        } else if is_past_time && at.settings.limits(lease.owner.uid, &lease.owner.user).on_overdue == OnOverdue::Stop {
            if self.is_beyond_signals(lease, at) { Tenure::OpenEnded } else { Tenure::Stoppable }
        } else if is_endless(lease) {
            Tenure::OpenEnded
        } else {
            Tenure::Passing
        }
    }

    /// The standing of each user who has a request with no place. Slurm's jobs together count as one, with no limit.
    pub(super) fn standings(&self, at: &Situation) -> BTreeMap<Option<u32>, Standing> {
        let mut users = BTreeMap::new();
        for (oldest, request) in self.requests.iter().enumerate().filter(|(_, request)| !request.is_placed) {
            let (account, user) = (request.waiter.account(), &request.waiter.owner.user);
            users.entry(account).or_insert_with(|| {
                let own = || self.ledger.leases.iter().filter(|lease| account.is_some() && lease.account() == account);
                Standing {
                    held: own().map(LeaseRecord::share).sum(),
                    endless: own().filter(|lease| is_endless(lease)).map(LeaseRecord::share).sum(),
                    limit: account.and_then(|uid| at.settings.limits(uid, user).max_slices),
                    oldest,
                    kept: Share::default(),
                }
            });
        }
        users
    }

    /// Walks the queue in its order, and returns the first request that can be served, with its devices.
    fn next_to_serve(
        &self,
        mut pools: Pools<'_>,
        users: &mut BTreeMap<Option<u32>, Standing>,
        kinds: &mut BTreeMap<Arc<str>, Option<Kind>>,
        needs: &mut Needs,
        at: &Situation,
    ) -> Option<(usize, Vec<Device>)> {
        let rank = |(position, request): (usize, &Request)| {
            let user = users.get(&request.waiter.account()).filter(|_| !request.is_placed)?;
            let places = if position == user.oldest { kept_places(request.waiter.overtaken) } else { 0 };
            Some(((places == 0).then_some(user.held.parts()), user.oldest, position, places))
        };
        let mut order: Vec<_> = self.requests.iter().enumerate().filter_map(rank).collect();
        order.sort_unstable();
        for (.., position, places) in order {
            let request = self.requests.get(position)?;
            let user = users.get_mut(&request.waiter.account())?;
            if !kinds.contains_key(&request.kind) {
                kinds.insert(request.kind.clone(), self.kind(&mut pools, request, at));
            }
            let Some(Some(kind)) = kinds.get_mut(&request.kind) else { continue };
            let is_set_back = request.setback.as_ref().is_some_and(|(_, until)| !self.clock.has_reached(*until));
            let is_hopeless = !kind.may_fit && !kind.may_fit_after_stops && places == 0;
            if is_hopeless || self.namesake(request).is_some() {
                continue;
            }
            if user.allows(kind.share) {
                let spots = if kind.may_fit { self.free_places(&mut pools, kind, user) } else { None };
                if (spots.is_some() || places > 0) && self.is_stopped(request, at) {
                    continue;
                }
                match spots {
                    Some(spots) if request.caller.is_some() && !is_set_back => {
                        return Some((position, spots.into_iter().filter_map(|spot| pools.device(spot)).collect()));
                    }
                    // Its process has yet to ask again after a restart, or its last lease could not be stored.
                    Some(spots) => {
                        pools.reserve(&spots);
                        user.kept = user.kept + kind.share;
                        continue;
                    }
                    None => self.make_way(&mut pools, request, kind, places, needs, at),
                }
            }
            if places > 0 && (user.endless + kind.share).is_within(user.limit) {
                user.kept = user.kept + kind.share;
            }
        }
        None
    }

    /// `None` if no pool could ever serve the request.
    fn kind(&self, pools: &mut Pools<'_>, request: &Request, at: &Situation) -> Option<Kind> {
        let mut offers = refusal::offers(pools, &request.waiter).ok()?;
        let share = offers.iter().map(|offers| pools.least_share(offers)).sum();
        for offers in &mut offers {
            offers.retain(|(position, it)| pools.gpus.get(*position).is_some_and(|gpu| self.is_open(gpu, it, at)));
        }
        let is_clearable = |pool: &plan::Pool| pool.occupants.iter().any(|it| it.tenure <= Tenure::Stoppable);
        Some(Kind { offers, share, may_fit: true, may_fit_after_stops: pools.pools.iter().any(is_clearable) })
    }

    /// Whether a GPU can be asked for a device of this profile now.
    pub(super) fn is_open(&self, gpu: &PoolGpu, profile: &DeviceProfile, at: &Situation) -> bool {
        gpu.has_right_mode && !at.claims.closes(gpu.gpu, at.choice) && self.trouble_of(gpu, profile).is_none()
    }

    fn free_places(&self, pools: &mut Pools<'_>, kind: &mut Kind, user: &Standing) -> Option<Vec<Spot>> {
        let only = |keeps: &dyn Fn(&Offers, usize, &DeviceProfile) -> bool| -> Vec<Offers> {
            let kept = |all: &Offers| all.iter().filter(|(at, profile)| keeps(all, *at, profile)).cloned().collect();
            kind.offers.iter().map(kept).collect()
        };
        let Some(mut spots) = plan::place_lease(&mut pools.pools, &kind.offers) else {
            kind.may_fit = false;
            return None;
        };
        let is_prompt = |pools: &Pools, at: usize| pools.gpus.get(at).is_some_and(|it| self.is_prompt(it.gpu.address));
        if !spots.iter().all(|spot| is_prompt(pools, spot.pool)) {
            let prompt = only(&|_, at, _| is_prompt(pools, at));
            spots = plan::place_lease(&mut pools.pools, &prompt).unwrap_or(spots);
        }
        let is_allowed =
            |pools: &Pools, spots: &[Spot]| user.allows(spots.iter().map(|it| pools.share(it.pool, &it.profile)).sum());
        if is_allowed(pools, &spots) {
            return Some(spots);
        }
        // A size is a larger share on one board than on another.
        let least = only(&|all, at, profile| pools.share(at, profile) == pools.least_share(all));
        plan::place_lease(&mut pools.pools, &least).filter(|spots| is_allowed(pools, spots))
    }

    /// Keeps places for a request that does not fit, and notes what could be cleared out of its way.
    fn make_way(
        &self,
        pools: &mut Pools<'_>,
        request: &Request,
        kind: &mut Kind,
        places: u32,
        needs: &mut Needs,
        at: &Situation,
    ) {
        let waits = request.waiter.until_usec.is_none_or(|until| until > self.clock.now);
        let mut after = |gone| plan::place_after(&mut pools.pools, &kind.offers, gone, u64::MAX);
        // The least harm first: what leaves anyway, then a monitor's restart, and only then someone's work.
        let tenures = [Tenure::Leaving, Tenure::Spare].into_iter().chain(waits.then_some(Tenure::Stoppable));
        let cleared = tenures.filter(|_| kind.may_fit_after_stops).find_map(&mut after);
        kind.may_fit_after_stops &= cleared.is_some() || !waits;
        if let Some(spots) = cleared.filter(|_| !self.is_stopped(request, at)) {
            for (spot, pool) in spots.iter().filter_map(|spot| Some((spot, pools.pools.get(spot.pool)?))) {
                needs.monitors |= pool.in_the_way(spot.placement).any(|it| it.tenure == Tenure::Spare);
                needs.stops.extend(pool.in_the_way(spot.placement).map(|it| it.serial).filter(|_| waits));
            }
            pools.reserve(&spots);
        }
        // The leases in one place may last for days, so each further round of overtakes keeps one more.
        for _ in 0..places {
            let Some(spots) = plan::place_after(&mut pools.pools, &kind.offers, Tenure::Passing, request.keeps_since)
            else {
                break;
            };
            pools.reserve(&spots);
        }
    }

    fn is_stopped(&self, request: &Request, at: &Situation) -> bool {
        request.waiter.asker.is_some_and(|asker| at.probe.is_stopped(asker.pid))
            && !self.clock.has_reached(self.clock.after(STOPPED_RECHECK))
    }

    /// Counts an overtake for each user's oldest request that arrived before the one at `served`, or whose user holds
    /// less. One that waits for its quota is overtaken only by its own user.
    fn count_overtakes(&mut self, served: usize, users: &BTreeMap<Option<u32>, Standing>) {
        let Some(uid) = self.requests.get(served).map(|request| request.waiter.account()) else { return };
        let held = users.get(&uid).map_or(0, |user| user.held.parts());
        for (other, user) in users.iter().filter(|(_, user)| user.oldest < served || user.held.parts() < held) {
            let Some(request) = self.requests.get_mut(user.oldest) else { continue };
            if *other == uid || (user.held + request.waiter.share).is_within(user.limit) {
                request.waiter.overtaken = request.waiter.overtaken.saturating_add(1);
                if request.waiter.overtaken == MOST_OVERTAKES {
                    request.keeps_since = self.ledger.placed + 1;
                }
            }
        }
    }
}

/// How many places are kept for a request. Each one stands empty for a while, so the later ones take twice as long.
fn kept_places(overtaken: u32) -> u32 {
    (overtaken / MOST_OVERTAKES).div_ceil(2)
}

fn is_endless(lease: &LeaseRecord) -> bool {
    lease.lifetime == Lifetime::UntilReleased && lease.expires_usec.is_none() && lease.ending.is_none()
}
