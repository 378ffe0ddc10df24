//! The exact search: every way to place a set of MIG devices, and the least disruptive of them.

use std::cmp::Reverse;

use super::board::{Board, Load, Shape, Slot};
use super::compute;
use super::demand::{Demand, WidthCounts, compute_of, shortage};
use super::kept::Kept;
use crate::model::{Counts, GpuInstance, PlacedInstance, Placement};

/// The most placements that one search tries. Real boards need a small part of this. It bounds the time on driver data
/// that describes no real board.
const MAX_TRIES: u32 = 200_000;

/// What one GPU instance preserves. `None` if the existing GPU instance has no places for this split.
fn kept(
    shape: &Shape,
    split: WidthCounts,
    existing: Option<&GpuInstance>,
    hint: Option<&PlacedInstance>,
) -> Option<Kept> {
    let hints = hint.is_some_and(|hint| compute_of(shape, split).eq(hint.compute.iter().copied())).into();
    let Some(existing) = existing else { return Some(Kept { hints, ..Kept::default() }) };
    let kept = compute::resplit(existing, &compute_of(shape, split).collect::<Vec<_>>())?.kept;
    let busy = kept.iter().filter(|it| it.blocks_changes()).count();
    Some(Kept { busy, gpu_instances: 1, compute_instances: kept.len(), hints, ..Kept::default() })
}

/// One GPU instance that an arrangement could have.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    shape: &'a Shape<'a>,
    placement: Placement,
    split: WidthCounts,
    kept: Kept,
}

struct Group<'a> {
    demand: Demand<'a>,
    /// In order of placement.
    candidates: Vec<Candidate<'a>>,
}

/// What is kept, then the room for each profile from the largest down, then the fewest GPU instances.
type Rank = (Kept, Vec<u32>, Reverse<usize>);

struct Search<'a> {
    board: &'a Board<'a>,
    first_will_do: bool,
    tries_left: u32,
    chosen: Vec<Candidate<'a>>,
    best: Option<(Rank, Vec<Candidate<'a>>)>,
}

impl<'a> Search<'a> {
    fn next_group(&mut self, groups: &[Group<'a>], load: Load, kept: Kept) {
        match groups.split_first() {
            Some((Group { demand, candidates }, rest)) => {
                self.place(candidates, demand.devices, demand.shape.limit, rest, load, kept);
            }
            None => self.judge(load, kept),
        }
    }

    /// Houses the devices that are `left` in at most `limit` of the candidates, then goes on to the other groups.
    fn place(
        &mut self,
        from: &[Candidate<'a>],
        left: WidthCounts,
        limit: usize,
        rest: &[Group<'a>],
        load: Load,
        kept: Kept,
    ) {
        if left == WidthCounts::default() {
            return self.next_group(rest, load, kept);
        }
        let mut later = from;
        while let Some((candidate, tail)) = later.split_first() {
            later = tail;
            if limit == 0 || self.tries_left == 0 {
                return;
            }
            self.tries_left -= 1;
            let Some(load) = self.board.add(load, candidate.shape, candidate.placement) else { continue };
            let Some(left) = minus(left, candidate.split) else { continue };
            self.chosen.push(*candidate);
            self.place(later, left, limit - 1, rest, load, kept.plus(candidate.kept));
            self.chosen.pop();
        }
    }

    fn judge(&mut self, load: Load, kept: Kept) {
        if self.first_will_do {
            self.tries_left = 0;
            self.best = Some((Rank::default(), Vec::new()));
        } else if self.best.as_ref().is_none_or(|((best, ..), _)| kept >= *best) {
            let room = self.board.shapes.iter().map(|shape| {
                let present = self.chosen.iter().filter(|chosen| std::ptr::eq(chosen.shape, shape)).count();
                self.board.room_for(shape, load, present)
            });
            let rank = (kept, room.collect(), Reverse(self.chosen.len()));
            self.tries_left = self.tries_left.saturating_sub(self.board.shapes.len() as u32);
            if self.best.as_ref().is_none_or(|(best, _)| rank > *best) {
                self.best = Some((rank, self.chosen.clone()));
            }
        }
    }
}

fn minus(mut left: WidthCounts, taken: WidthCounts) -> Option<WidthCounts> {
    for (left, taken) in left.iter_mut().zip(taken) {
        *left = left.checked_sub(taken)?;
    }
    Some(left)
}

fn run<'a>(
    mut search: Search<'a>,
    devices: &Counts,
    existing: &[GpuInstance],
    hints: &[PlacedInstance],
) -> Option<Vec<Candidate<'a>>> {
    let demands = Demand::all(search.board, devices);
    if shortage(search.board, &demands).is_some() {
        return None;
    }
    let group = |demand: Demand<'a>| {
        let (shape, splits) = (demand.shape, demand.splits());
        let candidates = shape.placements.iter().flat_map(|&placement| {
            let existing =
                existing.iter().find(|it| it.placement.start == placement.start && it.profile == *shape.name);
            let hint = hints.iter().find(|it| it.start == placement.start && it.profile == *shape.name);
            let candidate =
                move |&split| Some(Candidate { shape, placement, split, kept: kept(shape, split, existing, hint)? });
            splits.iter().filter_map(candidate)
        });
        Group { candidates: candidates.collect(), demand }
    };
    let groups: Vec<Group> = demands.into_iter().map(group).collect();
    search.next_group(&groups, Load::default(), Kept::default());
    search.best.map(|(_, chosen)| chosen)
}

/// The best arrangement of `devices`. Among equals it is the first found, so it depends on the arguments alone.
pub fn best(board: &Board, devices: &Counts, existing: &[GpuInstance], hints: &[PlacedInstance]) -> Option<Vec<Slot>> {
    let search = Search { board, first_will_do: false, tries_left: MAX_TRIES, chosen: Vec::new(), best: None };
    let slot = |it: &Candidate| it.shape.slot(it.placement, compute_of(it.shape, it.split).collect());
    Some(run(search, devices, existing, hints)?.iter().map(slot).collect())
}

/// Whether `devices` fit on the empty GPU. A refusal asks this many times, so each gets fewer tries.
pub fn fits(board: &Board, devices: &Counts) -> bool {
    let search = Search { board, first_will_do: true, tries_left: MAX_TRIES / 50, chosen: Vec::new(), best: None };
    run(search, devices, &[], &[]).is_some()
}
