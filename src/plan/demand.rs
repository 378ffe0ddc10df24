//! What a set of MIG devices asks of each profile, and what runs out before any search.

use std::fmt;

use super::board::{Board, Shape, UNIT_NAMES};
use crate::model::{Counts, ProfileName};

/// Compute instances by width: the whole GPU instance, then 4, 3, 2 and 1 slices of it.
pub type WidthCounts = [u32; 5];

/// The devices that are wanted in GPU instances of one profile.
pub struct Demand<'a> {
    pub shape: &'a Shape<'a>,
    pub devices: WidthCounts,
}

impl<'a> Demand<'a> {
    /// The demand on each profile, the largest first, as those have the fewest placements. `devices` have the board's
    /// full names.
    pub fn all(board: &'a Board<'a>, devices: &Counts) -> Vec<Self> {
        let demand = |shape: &'a Shape<'a>| {
            let mut split = WidthCounts::default();
            let own = |device: &ProfileName| {
                (device.slices, device.memory_gb) == (shape.name.slices, shape.name.memory_gb)
                    && device.suffix == shape.name.suffix
            };
            for (device, count) in devices.iter().filter(|(device, _)| own(device)) {
                tally(&mut split, shape, device.width(), *count);
            }
            (split != WidthCounts::default()).then_some(Self { shape, devices: split })
        };
        board.shapes.iter().filter_map(demand).collect()
    }

    /// A lower bound on the GPU instances that hold these devices.
    fn least_instances(&self) -> u64 {
        let slices = self.shape.name.slices;
        let wide = widths(self.shape).into_iter().zip(self.devices).filter(|(width, _)| 2 * width > slices);
        slices_of(self.shape, &self.devices).div_ceil(slices.into()).max(wide.map(|(_, count)| u64::from(count)).sum())
    }

    /// Every way to fill one GPU instance from these devices, widest and fullest first.
    pub fn splits(&self) -> Vec<WidthCounts> {
        let mut splits = vec![WidthCounts::default()];
        for (width, wanted) in widths(self.shape).into_iter().zip(self.devices).filter(|(_, wanted)| *wanted > 0) {
            let grow = |split: &WidthCounts| {
                let free = self.shape.name.slices - slices_of(self.shape, split) as u32;
                let mut split = *split;
                (0..=wanted.min(free / width)).rev().map(move |count| {
                    tally(&mut split, self.shape, width, count);
                    split
                })
            };
            splits = splits.iter().flat_map(grow).collect();
        }
        splits.retain(|split| *split != WidthCounts::default());
        splits
    }
}

fn widths(shape: &Shape) -> WidthCounts {
    [shape.name.slices, 4, 3, 2, 1]
}

/// Sets the count of one width.
fn tally(split: &mut WidthCounts, shape: &Shape, width: u32, count: u32) {
    if let Some((_, slot)) = widths(shape).into_iter().zip(split).find(|(known, _)| *known == width) {
        *slot = count;
    }
}

fn slices_of(shape: &Shape, split: &WidthCounts) -> u64 {
    widths(shape).into_iter().zip(split).map(|(width, count)| u64::from(width) * u64::from(*count)).sum()
}

pub fn compute_of(shape: &Shape, split: WidthCounts) -> impl Iterator<Item = u32> {
    widths(shape).into_iter().zip(split).flat_map(|(width, count)| std::iter::repeat_n(width, count as usize))
}

/// A resource that runs out wherever the instances are placed.
pub enum Shortage<'a> {
    Resource { name: &'static str, needed: u64, present: u64 },
    Instances { profile: &'a ProfileName, needed: u64, limit: usize },
}

impl fmt::Display for Shortage<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Resource { name, needed, present } => write!(f, "it needs {needed} {name} and the GPU has {present}"),
            Self::Instances { profile, needed, limit } => {
                write!(f, "it needs {needed} GPU instances of {profile} and the limit is {limit}")
            }
        }
    }
}

pub fn shortage<'a>(board: &Board, demands: &[Demand<'a>]) -> Option<Shortage<'a>> {
    let mut memory = 0u64;
    let mut units = [0u64; UNIT_NAMES.len()];
    let mut over_limit = None;
    for demand in demands {
        let (shape, needed) = (demand.shape, demand.least_instances());
        memory = memory.saturating_add(needed.saturating_mul(shape.size.into()));
        for (total, each) in units.iter_mut().zip(shape.units) {
            *total = total.saturating_add(needed.saturating_mul(each));
        }
        if needed > shape.limit as u64 {
            over_limit = Some(Shortage::Instances { profile: shape.name, needed, limit: shape.limit });
        }
    }
    let short = |name, needed, present| (needed > present).then_some(Shortage::Resource { name, needed, present });
    let mut units =
        UNIT_NAMES.into_iter().zip(units).zip(board.units).map(|((name, need), has)| short(name, need, has));
    let compute = units.next().flatten();
    let memory = short("memory slices", memory, board.memory_slices.into());
    compute.or(memory).or(over_limit).or_else(|| units.flatten().next())
}
