//! The exact search: every way to place a set of MIG devices, and the least disruptive of them.

use std::cmp::Reverse;

use super::board::{Board, Load, Shape, Slot};
use super::compute;
use crate::model::{Counts, GpuInstance, PlacedInstance, Placement, ProfileName};

/// Real boards need a small part of this. It bounds the time on driver data that describes no real board.
const MAX_TRIES: u32 = 200_000;

/// Compute instances by width: the whole GPU instance, then 4, 3, 2 and 1 slices of it.
type Split = [u32; 5];

/// The devices that are wanted in GPU instances of one profile.
pub struct Demand<'a> {
    pub shape: &'a Shape<'a>,
    devices: Split,
}

impl<'a> Demand<'a> {
    /// Largest profile first, as those have the fewest placements. `devices` have the board's full names.
    pub fn all(board: &'a Board<'a>, devices: &Counts) -> Vec<Self> {
        let demand = |shape: &'a Shape<'a>| {
            let mut split = Split::default();
            let own = |device: &ProfileName| {
                (device.slices, device.memory_gb) == (shape.name.slices, shape.name.memory_gb)
                    && device.suffix == shape.name.suffix
            };
            for (device, count) in devices.iter().filter(|(device, _)| own(device)) {
                tally(&mut split, shape, device.width(), *count);
            }
            (split != Split::default()).then_some(Self { shape, devices: split })
        };
        board.shapes.iter().filter_map(demand).collect()
    }

    /// No fewer GPU instances can hold these devices.
    pub fn least_instances(&self) -> u64 {
        let slices = self.shape.name.slices;
        let wide = widths(self.shape).into_iter().zip(self.devices).filter(|(width, _)| 2 * width > slices);
        slices_of(self.shape, &self.devices).div_ceil(slices.into()).max(wide.map(|(_, count)| u64::from(count)).sum())
    }

    /// Every way to fill one GPU instance from these devices, widest and fullest first.
    fn splits(&self) -> Vec<Split> {
        let mut splits = vec![Split::default()];
        for (width, wanted) in widths(self.shape).into_iter().zip(self.devices).filter(|(_, wanted)| *wanted > 0) {
            let grow = |split: &Split| {
                let free = self.shape.name.slices - slices_of(self.shape, split) as u32;
                let mut split = *split;
                (0..=wanted.min(free / width)).rev().map(move |count| {
                    tally(&mut split, self.shape, width, count);
                    split
                })
            };
            splits = splits.iter().flat_map(grow).collect();
        }
        splits.retain(|split| *split != Split::default());
        splits
    }
}

fn widths(shape: &Shape) -> Split {
    [shape.name.slices, 4, 3, 2, 1]
}

/// Sets the count of one width.
fn tally(split: &mut Split, shape: &Shape, width: u32, count: u32) {
    if let Some((_, slot)) = widths(shape).into_iter().zip(split).find(|(known, _)| *known == width) {
        *slot = count;
    }
}

fn slices_of(shape: &Shape, split: &Split) -> u64 {
    widths(shape).into_iter().zip(split).map(|(width, count)| u64::from(width) * u64::from(*count)).sum()
}

fn compute_of(shape: &Shape, split: Split) -> impl Iterator<Item = u32> {
    widths(shape).into_iter().zip(split).flat_map(|(width, count)| std::iter::repeat_n(width, count as usize))
}

/// What an arrangement preserves, in order of importance. More is better.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Kept {
    busy: usize,
    gpu_instances: usize,
    compute_instances: usize,
    hints: usize,
}

impl Kept {
    /// `None` if the existing GPU instance has no places for this split.
    fn of(shape: &Shape, split: Split, existing: Option<&GpuInstance>, hint: Option<&PlacedInstance>) -> Option<Self> {
        let hinted = hint.is_some_and(|hint| compute_of(shape, split).eq(hint.compute.iter().copied()));
        let Some(existing) = existing else { return Some(Self { hints: hinted.into(), ..Self::default() }) };
        let kept = compute::resplit(existing, &compute_of(shape, split).collect::<Vec<_>>())?.kept;
        let busy = kept.iter().filter(|it| !it.users.is_empty()).count();
        Some(Self { busy, gpu_instances: 1, compute_instances: kept.len(), hints: hinted.into() })
    }

    fn plus(self, other: Self) -> Self {
        Self {
            busy: self.busy + other.busy,
            gpu_instances: self.gpu_instances + other.gpu_instances,
            compute_instances: self.compute_instances + other.compute_instances,
            hints: self.hints + other.hints,
        }
    }
}

/// One GPU instance that an arrangement could have.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    shape: &'a Shape<'a>,
    placement: Placement,
    split: Split,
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
    fn place(&mut self, from: &[Candidate<'a>], left: Split, limit: usize, rest: &[Group<'a>], load: Load, kept: Kept) {
        if left == Split::default() {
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

fn minus(mut left: Split, taken: Split) -> Option<Split> {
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
    if super::misfit::shortage(search.board, &demands).is_some() {
        return None;
    }
    let group = |demand: Demand<'a>| {
        let (shape, splits) = (demand.shape, demand.splits());
        let candidates = shape.placements.iter().flat_map(|&placement| {
            let existing =
                existing.iter().find(|it| it.placement.start == placement.start && it.profile == *shape.name);
            let hint = hints.iter().find(|it| it.start == placement.start && it.profile == *shape.name);
            let candidate = move |&split| {
                Some(Candidate { shape, placement, split, kept: Kept::of(shape, split, existing, hint)? })
            };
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
