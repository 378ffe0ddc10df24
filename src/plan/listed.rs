//! Places a list of GPU instances, and gives each name its instance.

use std::cmp::Reverse;

use super::board::{Board, Load, Shape, Slot};
use super::compute::resplit_towards;
use super::kept::Kept;
use super::{exact, misfit, names, search};
use crate::model::{Counts, Fault, FaultKind, GpuInstance, ListedInstance, Mig, PlacedInstance, Placement, join};

/// The most placements that one search tries. Real boards need a small part of this.
const MAX_TRIES: u32 = 5_000;

/// An item of the list, under the GPU's own profile.
struct Item<'a> {
    shape: &'a Shape<'a>,
    instance: PlacedInstance,
    units: &'a [String],
}

impl Item<'_> {
    /// Whether two items could trade places, as far as the hardware goes.
    fn is_alike(&self, other: &Self) -> bool {
        let (own, other) = (&self.instance, &other.instance);
        (&own.profile, &own.compute, own.compute_profile) == (&other.profile, &other.compute, other.compute_profile)
    }

    fn slot(&self, placement: Placement) -> Slot {
        let instance = PlacedInstance { start: placement.start, ..self.instance.clone() };
        Slot { instance, ..self.shape.slot(placement, Vec::new()) }
    }
}

/// What is kept, then the room for each profile from the largest down.
type Rank = (Kept, Vec<u32>);

struct Search<'a> {
    board: &'a Board<'a>,
    mig: &'a Mig,
    hints: &'a [PlacedInstance],
    /// The items that have a `start` come first. Of the others, those that are alike stand together.
    items: Vec<Item<'a>>,
    fixed: usize,
    /// A place for each item so far.
    places: Vec<Placement>,
    tries_left: u32,
    best: Option<(Rank, Vec<Slot>)>,
}

/// The arrangement of `wanted` that restarts the fewest services, and then makes the fewest changes.
pub fn arrange(
    board: &Board,
    mig: &Mig,
    wanted: &[ListedInstance],
    hints: &[PlacedInstance],
) -> Result<Vec<Slot>, Fault> {
    let (fixed, free): (Vec<_>, Vec<_>) = wanted.iter().partition(|it| it.start.is_some());
    let item = |listed: &'_ ListedInstance| {
        let mut instance = names::resolve_placed(board, &listed.at(listed.start.unwrap_or(0)));
        instance.compute.sort_unstable_by(|a, b| b.cmp(a));
        names::shape(board, &instance.profile).map(|shape| (shape, instance))
    };
    let mut items = Vec::new();
    for listed in fixed.iter().chain(&free) {
        let ((shape, instance), units) = (item(listed)?, listed.binding.as_ref().map_or(&[][..], |it| &it.units));
        items.push(Item { shape, instance, units });
    }
    let placed: Vec<PlacedInstance> = items[..fixed.len()].iter().map(|item| item.instance.clone()).collect();
    let places =
        exact::slots(board, &placed)?.into_iter().map(|it| Placement { start: it.instance.start, size: it.size });
    items[fixed.len()..].sort_by_key(|Item { shape, instance, .. }| {
        (Reverse(shape.size), instance.profile.clone(), instance.compute.clone(), instance.compute_profile)
    });
    items[fixed.len()..].iter().try_for_each(|item| exact::check_compute(item.shape, &item.instance))?;

    let (fixed, places) = (fixed.len(), places.collect::<Vec<_>>());
    let load = items.iter().zip(&places).fold(Load::default(), |load, (it, at)| board.occupy(load, it.shape.name, *at));
    let mut search = Search { board, mig, hints, items, fixed, places, tries_left: MAX_TRIES, best: None };
    if board.shapes.iter().all(|shape| search.count(shape) <= shape.limit) {
        search.place(load);
    }
    search.best.take().map(|(_, slots)| slots).ok_or_else(|| search.explain())
}

impl<'a> Search<'a> {
    fn count(&self, shape: &Shape) -> usize {
        self.items.iter().filter(|item| item.shape.name == shape.name).count()
    }

    /// Tries each place for the next item. Items that are alike take their places in order, so each set is tried once.
    fn place(&mut self, load: Load) {
        let next = self.places.len();
        let Some(item) = self.items.get(next) else { return self.judge(load) };
        let (shape, follows_twin) = (item.shape, next > self.fixed && self.items[next - 1].is_alike(item));
        let first = self.places.last().filter(|_| follows_twin).map_or(0, Placement::end);
        for placement in shape.placements.iter().filter(|placement| placement.start >= first) {
            if self.tries_left == 0 {
                return;
            }
            if let Some(load) = self.board.add(load, shape, *placement) {
                self.tries_left -= 1;
                self.places.push(*placement);
                self.place(load);
                self.places.pop();
            }
        }
    }

    fn judge(&mut self, load: Load) {
        let pairs = self.assign();
        let kept = pairs.iter().fold(Kept::default(), |sum, (item, at)| sum.plus(self.kept(item, *at)));
        let room = self.board.shapes.iter().map(|shape| self.board.room_for(shape, load, self.count(shape)));
        let rank = (kept, room.collect());
        if self.best.as_ref().is_none_or(|(best, _)| rank > *best) {
            let slots = pairs.into_iter().map(|(item, at)| item.slot(at)).collect();
            self.best = Some((rank, slots));
        }
    }

    /// Shares out the chosen places among the items that are alike. A name that has an instance comes first, so that
    /// two names never swap. Then comes a name whose unit already runs there, and then the place that it had last.
    fn assign(&self) -> Vec<(&Item<'a>, Placement)> {
        let free = || self.fixed..self.items.len();
        let mut offers = Vec::new();
        for (at, place) in free().flat_map(|at| free().map(move |place| (at, place))) {
            let (item, start) = (&self.items[at], self.places[place].start);
            if item.is_alike(&self.items[place]) {
                let kept = self.kept(item, self.places[place]);
                let is_own =
                    self.existing(item, start).is_some_and(|it| it.name.is_some() && it.name == item.instance.name);
                let is_idle = self.existing(item, start).is_none_or(|it| !it.is_held());
                let claim = (is_own, kept.running_services, item.instance.name.is_some(), is_idle, kept.hints);
                offers.push((Reverse(claim), at, place));
            }
        }
        offers.sort_unstable();
        let mut taken: Vec<(usize, usize)> = (0..self.fixed).map(|at| (at, at)).collect();
        for (_, at, place) in offers {
            if taken.iter().all(|other| other.0 != at && other.1 != place) {
                taken.push((at, place));
            }
        }
        taken.into_iter().map(|(at, place)| (&self.items[at], self.places[place])).collect()
    }

    fn existing(&self, item: &Item, start: u32) -> Option<&'a GpuInstance> {
        self.mig.instances.iter().find(|it| it.placement.start == start && it.profile == *item.shape.name)
    }

    /// What an item preserves at a place.
    fn kept(&self, item: &Item, Placement { start, .. }: Placement) -> Kept {
        let PlacedInstance { profile, name, .. } = &item.instance;
        let is_hinted = |hint: &PlacedInstance| (hint.start, &hint.profile, &hint.name) == (start, profile, name);
        let hints = self.hints.iter().any(is_hinted).into();
        let Some(existing) = self.existing(item, start) else { return Kept { hints, ..Kept::default() } };
        let resplit = resplit_towards(existing, Some(&item.instance));
        let stays = resplit.surplus.is_empty() && resplit.missing.is_empty();
        let holders = || existing.compute.iter().flat_map(|compute| &compute.allocated_to);
        let runs_here = |unit: &&String| stays && holders().any(|holder| holder.service() == Some(unit));
        let (running_services, is_own) = (item.units.iter().filter(runs_here).count(), existing.name == *name);
        // A service that is new to a busy instance would take it from its holders.
        let is_taken = !item.units.is_empty() && !is_own && running_services == 0;
        Kept {
            busy: resplit.kept.iter().filter(|compute| compute.blocks_changes() && !is_taken).count(),
            running_services,
            names: (stays && is_own && name.is_some()).into(),
            gpu_instances: 1,
            compute_instances: resplit.kept.len(),
            hints,
        }
    }

    /// Why there is no arrangement.
    fn explain(&self) -> Fault {
        let mut instances = Counts::new();
        self.items.iter().for_each(|item| *instances.entry(item.shape.name.clone()).or_default() += 1);
        if !search::fits(self.board, &instances) {
            return misfit::explain(self.board, &instances);
        }
        let fixed =
            self.items[..self.fixed].iter().map(|it| format!("{} at {}", it.instance.profile, it.instance.start));
        let (all, fixed) = (misfit::spell(&instances), join(fixed, ", "));
        Fault::new(FaultKind::DoesNotFit, format!("{all} does not fit around {fixed}; leave out a `start`"))
    }
}
