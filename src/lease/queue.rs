//! Serves requests in order of arrival.
//!
//! One that has to wait keeps a place free of newcomers, and later ones may take whatever else fits. The more of them
//! pass it, the more places it keeps, because the leases in its first may last for days.

use std::collections::BTreeMap;

use super::order::{Order, Wanted};
use super::pools::{Pools, Reservation};
use super::turn::Turn;
use super::{end, files, make, refusal, terms, view};
use crate::gpu::DriverErrorKind;
use crate::model::{Fault, FaultKind, Lease, LeaseRequest, PciAddress, ProcessId};
use crate::plan::{self, Offer};
use crate::store::{LeaseRecord, Stage, Waiter};

const MOST_WAITING_OF_ONE_USER: usize = 64;
const MOST_WAITING: usize = 1024;
/// A waiting request keeps one more place each time that this many have passed it.
const PASSES_PER_PLACE: u32 = 8;

/// The requests that go on waiting, so far as the queue has been walked.
#[derive(Default)]
struct Line {
    waiting: Vec<Waiter>,
    reserved: Vec<Reservation>,
    /// The compute slices that each user waits for.
    slices: BTreeMap<u32, u32>,
}

enum Outcome {
    Granted(Lease),
    /// Its owner has it already.
    Held(Lease),
    /// It has to wait, and this is its refusal if it may not.
    Waits(Fault),
}

/// Answers the orders that can be answered, and leaves the rest in `orders` and in the ledger's queue.
pub fn serve(turn: &mut Turn<'_>, orders: &mut Vec<Order>) {
    let keeper = turn.site.identify(std::process::id()).unwrap_or(ProcessId { pid: 0, start_time: 0 });
    let mut queue = turn.ledger.waiting.clone();
    queue.retain(|waiter| turn.site.is_running(waiter.keeper));
    let mut own = BTreeMap::new();
    for order in std::mem::take(orders) {
        match order.wanted.clone() {
            Wanted::Release { lease, of_anyone } => {
                let released = end::release(turn, &lease, &order.by, of_anyone);
                order.answer(released);
            }
            Wanted::Acquire(request) => {
                if !queue.iter().any(|waiter| (waiter.keeper, waiter.ticket) == (keeper, order.ticket)) {
                    queue.push(terms::waiter(&order, &request, keeper, turn.now()));
                }
                own.insert(order.ticket, (order, request));
            }
        }
    }
    let mut line = Line::default();
    for waiter in queue {
        if waiter.keeper != keeper {
            line.add(turn, waiter);
        } else if let Some((order, request)) = own.remove(&waiter.ticket).filter(|(order, _)| !order.is_withdrawn()) {
            orders.extend(serve_one(turn, &mut line, waiter, order, &request));
        }
    }
    turn.ledger.waiting = line.waiting;
}

/// Returns the order if it goes on waiting.
fn serve_one(
    turn: &mut Turn<'_>,
    line: &mut Line,
    waiter: Waiter,
    order: Order,
    request: &LeaseRequest,
) -> Option<Order> {
    let answer = match attempt(turn, line, &waiter, request) {
        Ok(Outcome::Granted(lease)) => {
            line.waiting.iter_mut().for_each(|passed| passed.overtaken = passed.overtaken.saturating_add(1));
            let id = lease.id;
            if !order.answer(Ok(files::with_warning(turn.site, lease)))
                && let Some(record) = turn.record(id)
            {
                end::end(turn, &record, "its caller has left");
            }
            return None;
        }
        Ok(Outcome::Held(lease)) => Ok(files::with_warning(turn.site, lease)),
        Ok(Outcome::Waits(refusal)) if turn.now() >= waiter.until_usec => Err(refusal),
        Ok(Outcome::Waits(_)) => match line.check_length(waiter.uid) {
            Ok(()) => {
                line.add(turn, waiter);
                order.show_position(line.waiting.len() as u32);
                return Some(order);
            }
            Err(full) => Err(full),
        },
        Err(fault) => Err(fault),
    };
    order.answer(answer);
    None
}

fn attempt(turn: &mut Turn<'_>, line: &Line, waiter: &Waiter, request: &LeaseRequest) -> Result<Outcome, Fault> {
    let choice = turn.choice.clone()?;
    if let Some(name) =
        waiter.name.as_ref().map(ToString::to_string).filter(|name| turn.site.store.is_layout_name(name))
    {
        let message = format!("the layout has an instance named {name}; choose another name, or use `migctl exec`");
        return Err(Fault::new(FaultKind::InUse, message));
    }
    let duration = terms::duration(&turn.site.settings, request, waiter.uid)?;
    let process = terms::process(turn.site, request, waiter.pid)?;
    let is_new =
        !turn.ledger.waiting.iter().any(|known| (known.keeper, known.ticket) == (waiter.keeper, waiter.ticket));
    // The GPUs that have failed this request, and how.
    let mut failed: BTreeMap<PciAddress, Fault> = BTreeMap::new();
    loop {
        if let Some(held) = turn.ledger.leases.iter().find(|it| it.terms.name.is_some() && it.terms.name == waiter.name)
        {
            let mut lease = held_again(turn, held.clone(), waiter)?;
            lease
                .warnings
                .extend(request.duration.map(|_| format!("{lease} keeps its time; release it to set another")));
            return Ok(Outcome::Held(lease));
        }
        if !choice.has_any_pool() {
            return Err(refusal::no_pool());
        }
        let inventory = turn.site.inventory.gpus();
        let pools = Pools::new(&inventory, &choice, &turn.ledger, &line.reserved);
        let offers = refusal::offers(&pools, waiter).and_then(|offers| line.within_quota(turn, offers, waiter));
        let is_open = |(position, _): &&Offer| {
            let address = pools.gpus.get(*position).map(|gpu| gpu.address);
            address.is_some_and(|address| !turn.site.claimed.contains(address) && !failed.contains_key(&address))
        };
        let open: Vec<Offer> = offers.iter().flatten().filter(is_open).cloned().collect();
        let found = plan::place_lease(&pools.pools, &open).and_then(|spot| Some((*pools.gpus.get(spot.pool)?, spot)));
        let Some((gpu, spot)) = found else {
            if let Some(fault) = Fault::combine(failed.values()) {
                return Err(fault);
            }
            if pools.is_doubtful && (is_new || inventory.is_empty()) && !turn.has_read_all {
                turn.read_all()?;
                continue;
            }
            let ahead = line.waiting.len();
            return Ok(Outcome::Waits(refusal::no_room(&pools, &offers?, &turn.site.claimed, waiter, ahead)));
        };
        // The inventory may be out of date, so the choice is made again once its GPU has been read.
        let made = if turn.fresh.contains(&gpu.address) {
            let terms = terms::new(waiter, turn.ledger.last_id.saturating_add(1), gpu, spot, turn.now(), duration);
            make::create(turn, LeaseRecord::new(terms, process, Stage::Creating), gpu)
        } else {
            match turn.read(gpu.address) {
                Ok(_) => continue,
                Err(error) if error.kind == DriverErrorKind::GpuLost => Err(error.into()),
                Err(error) => return Err(error.into()),
            }
        };
        match made {
            Ok(lease) => return Ok(Outcome::Granted(lease)),
            Err(fault) if matches!(fault.kind, FaultKind::Driver | FaultKind::InUse) => {
                failed.insert(gpu.address, fault)
            }
            Err(fault) => return Err(fault),
        };
    }
}

/// The answer to a request for a name that is in use. A read makes sure that the instance is still there.
fn held_again(turn: &mut Turn<'_>, held: LeaseRecord, waiter: &Waiter) -> Result<Lease, Fault> {
    let (id, lease) = (held.terms.id, view::lease(&held));
    let refuse = |kind, cause: String| Err(Fault::new(kind, format!("{lease} {cause}")));
    if held.terms.uid != waiter.uid {
        return refuse(FaultKind::InUse, "has that name; choose another".to_owned());
    }
    let gpu = turn.read(held.terms.address)?;
    let is_same = gpu.mig.iter().any(|mig| {
        let now = mig.renamed(&held.terms.profile).unwrap_or_else(|| held.terms.profile.clone());
        mig.profiles.is_empty() || plan::Pool::new(mig, Vec::new()).profile(&waiter.profile) == Ok(now)
    });
    if let Some(problem) = held.problem.as_ref().filter(|_| !is_same) {
        return refuse(FaultKind::InUse, format!("has that name: {problem}"));
    }
    if !is_same || !(waiter.gpus.is_empty() || waiter.gpus.iter().any(|device| device.matches(&gpu))) {
        let cause =
            format!("is {} on GPU {}; ask for that, choose another name, or release it", lease.profile, gpu.index);
        return refuse(FaultKind::InvalidArgs, cause);
    }
    make::restore_absent(turn, true);
    turn.save()?;
    match turn.record(id) {
        // An overdue one would vanish under its caller.
        Some(record) if record.stage == Stage::Made && record.retry.is_none() => {
            files::write(turn.site, [&record]).map(|()| view::lease(&record))
        }
        Some(LeaseRecord { problem: Some(problem), .. }) => {
            refuse(FaultKind::InUse, format!("has that name: {problem}"))
        }
        _ => refuse(FaultKind::InUse, "is just ending; try again".to_owned()),
    }
}

impl Line {
    /// Lets a request wait, and keeps places for it.
    fn add(&mut self, turn: &Turn<'_>, waiter: Waiter) {
        let inventory = turn.site.inventory.gpus();
        if let Ok(choice) = &turn.choice {
            let pools = Pools::new(&inventory, choice, &turn.ledger, &self.reserved);
            let mut offers = refusal::offers(&pools, &waiter).unwrap_or_default();
            *self.slices.entry(waiter.uid).or_default() += least_slices(&offers);
            offers.retain(|(at, _)| pools.gpus.get(*at).is_some_and(|gpu| !turn.site.claimed.contains(gpu.address)));
            let places = plan::places_to_reserve(&pools.pools, &offers, waiter.since_usec).into_iter();
            let kept = places.take((1 + waiter.overtaken / PASSES_PER_PLACE) as usize);
            self.reserved.extend(kept.filter_map(|spot| pools.reservation(spot)));
        }
        self.waiting.push(waiter);
    }

    /// The offers that a user's quota has room for.
    fn within_quota(&self, turn: &Turn<'_>, mut offers: Vec<Offer>, waiter: &Waiter) -> Result<Vec<Offer>, Fault> {
        let Some(limit) = turn.site.settings.max_slices_per_user.filter(|_| waiter.uid != 0) else { return Ok(offers) };
        let own = turn.ledger.leases.iter().filter(|it| it.terms.uid == waiter.uid && it.stage != Stage::Destroying);
        let used =
            own.map(|lease| lease.terms.profile.slices).sum::<u32>() + self.slices.get(&waiter.uid).unwrap_or(&0);
        let needed = least_slices(&offers);
        offers.retain(|(_, profile)| used + profile.slices <= limit);
        if offers.is_empty() { Err(refusal::over_quota(waiter, needed, used, limit)) } else { Ok(offers) }
    }

    fn check_length(&self, uid: u32) -> Result<(), Fault> {
        let cause = if self.waiting.iter().filter(|waiter| waiter.uid == uid).count() >= MOST_WAITING_OF_ONE_USER {
            format!("{MOST_WAITING_OF_ONE_USER} of this user's requests wait already")
        } else if self.waiting.len() >= MOST_WAITING {
            format!("{MOST_WAITING} requests wait already")
        } else {
            return Ok(());
        };
        Err(Fault::new(
            FaultKind::OverQuota,
            format!("{cause}, which is the limit; try again once one has been served"),
        ))
    }
}

fn least_slices(offers: &[Offer]) -> u32 {
    offers.iter().map(|(_, profile)| profile.slices).min().unwrap_or(0)
}
