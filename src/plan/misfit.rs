//! Why a set of devices does not fit, and what would.

use std::cmp::Reverse;

use super::board::Board;
use super::demand::{Demand, shortage};
use super::search;
use crate::model::{ComputeProfile, Counts, Fault, FaultKind, GpuInstance, ProfileName, join};

/// How many of the wanted profiles take a turn at giving way.
const MAX_ATTEMPTS: usize = 5;
const MAX_SUGGESTIONS: usize = 3;

pub fn explain(board: &Board, devices: &Counts) -> Fault {
    let demands = Demand::all(board, devices);
    let cause = shortage(board, &demands).map(|shortage| shortage.to_string()).unwrap_or_else(|| {
        let starts = demands.iter().map(|Demand { shape, .. }| {
            format!("{} starts at {}", shape.name, join(shape.placements.iter().map(|at| at.start), "/"))
        });
        format!("its placements overlap in the memory slices ({})", join(starts, ", "))
    });
    let advice = match nearest(board, devices).as_slice() {
        [] => "`migctl profiles` shows what does".to_owned(),
        sets => format!("Nearest that fit: {}", join(sets.iter().map(spell), "; or ")),
    };
    Fault::new(FaultKind::DoesNotFit, format!("{} does not fit: {cause}. {advice}", spell(devices)))
}

/// The refusal of devices whose slices add up, but for which an existing GPU instance lists no places.
pub fn explain_compute(devices: &Counts, existing: &[GpuInstance]) -> Fault {
    let mut places = Vec::new();
    for instance in existing {
        let is_wanted = |it: &&ComputeProfile| devices.contains_key(&instance.profile.with_compute(it.slices));
        for profile in instance.compute_profiles.iter().filter(is_wanted) {
            let runs = profile.placements.iter().map(|at| format!("{}:{}", at.start, at.size));
            places.push(format!("{} at {}", instance.profile.with_compute(profile.slices), join(runs, ", ")));
        }
    }
    places.dedup();
    let (devices, places) = (spell(devices), join(places, "; "));
    let advice = "ask for fewer or narrower compute instances";
    Fault::new(
        FaultKind::DoesNotFit,
        format!("{devices} does not fit on the driver's placements (start:size): {places}; {advice}"),
    )
}

/// Parts of `devices` that fit and that nothing more of it could join, those with the most devices first.
fn nearest(board: &Board, devices: &Counts) -> Vec<Counts> {
    let mut sets: Vec<Counts> = Vec::new();
    for yielding in devices.keys().take(MAX_ATTEMPTS) {
        let others = devices.iter().rev().filter(|(device, _)| *device != yielding);
        let mut set = Counts::new();
        for (device, wanted) in others.chain(devices.get_key_value(yielding)) {
            let fitting = (1..=*wanted).take_while(|count| {
                set.insert(device.clone(), *count);
                search::fits(board, &set)
            });
            match fitting.last() {
                Some(count) => set.insert(device.clone(), count),
                None => set.remove(device),
            };
        }
        if !set.is_empty() && !sets.contains(&set) {
            sets.push(set);
        }
    }
    sets.sort_by_key(|set| Reverse(set.values().sum::<u32>()));
    sets.truncate(MAX_SUGGESTIONS);
    sets
}

/// Devices as an inline layout, so that a suggestion can be pasted.
pub fn spell(devices: &Counts) -> String {
    let part = |(device, count): (&ProfileName, &u32)| match count {
        1 => device.to_string(),
        _ => format!("{device}:{count}"),
    };
    join(devices.iter().rev().map(part), ",")
}
