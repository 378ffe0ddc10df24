//! The verifier: how a GPU differs from what is wanted. It counts what exists and never asks the search.

use std::collections::BTreeSet;

use super::board::Board;
use super::compute::spell;
use super::names;
use crate::model::{Counts, Fault, Gpu, GpuInstance, ListedInstance, Mig, PlacedInstance, Want, join};

/// How a GPU differs from `want`, in words for operators, without the GPU's name. Empty exactly when the GPU matches.
pub fn differences(gpu: &Gpu, want: &Want) -> Vec<String> {
    let stray = gpu.lease.iter().filter(|_| !want.is_pool()).map(|lease| format!("{lease} is in no pool"));
    let Some(mig) = &gpu.mig else {
        let unsupported = "MIG should be on, but this GPU does not support it";
        return if want.enabled() { vec![unsupported.to_owned()] } else { stray.collect() };
    };
    let mut found: Vec<String> = mode(mig, want.enabled()).into_iter().filter(|_| !want.may_stay_off(gpu)).collect();
    found.extend(stray);
    found.extend(gpu.leases().filter(|it| !want.admits(it)).map(|lease| format!("{lease} is in Slurm's pool")));
    if mig.enabled {
        if !matches!(want, Want::Disabled | Want::Whole(_) | Want::Keep) && !want.is_pool() {
            found.extend(mig.leases().map(|lease| format!("{lease} is on a GPU that should have no pool")));
        }
        let mig = &*mig.without_leases();
        let board = Board::new(mig);
        let instances = match want.fixed() {
            Want::Disabled | Want::Whole(_) | Want::Keep | Want::Pool(_) | Want::SlurmShards(_) => Ok(Vec::new()),
            Want::Devices(counts) => names::resolve_all(&board, counts).map(|counts| devices(mig, &counts)),
            Want::Fill(profile) => names::fill(&board, profile).map(|counts| devices(mig, &counts)),
            Want::Balanced => names::balanced(&board).map(|counts| devices(mig, &counts)),
            Want::Placed(instances) => Ok(placements(&board, mig, instances, &[])),
            Want::Listed(instances) => {
                let placed: Vec<_> = instances.iter().filter_map(|it| Some(it.at(it.start?))).collect();
                Ok(placements(&board, mig, &placed, instances))
            }
        };
        found.extend(instances.unwrap_or_else(|fault: Fault| vec![fault.message]));
    }
    found
}

fn mode(mig: &Mig, wanted: bool) -> Option<String> {
    let (right, wrong) = if wanted { ("on", "off") } else { ("off", "on") };
    match (mig.enabled == wanted, mig.pending == wanted) {
        (true, true) => None,
        (true, false) => Some(format!("MIG is {right}, but will turn {wrong} at the next reset or reboot")),
        (false, true) => Some(format!("MIG is {wrong} and should be {right}; the change waits for a reset or reboot")),
        (false, false) => Some(format!("MIG is {wrong} and should be {right}")),
    }
}

fn devices(mig: &Mig, wanted: &Counts) -> Vec<String> {
    let present = mig.devices();
    let profiles: BTreeSet<_> = present.keys().chain(wanted.keys()).collect();
    let counts = profiles.into_iter().filter_map(|profile| {
        let [has, needs] = [&present, wanted].map(|counts| counts.get(profile).copied().unwrap_or(0));
        (has != needs).then(|| format!("{profile}: found {has}, wanted {needs}"))
    });
    let bare = mig.instances.iter().filter(|instance| instance.compute.is_empty());
    counts
        .chain(bare.map(|it| format!("GPU instance {} at {} has no compute instance", it.profile, it.placement.start)))
        .collect()
}

/// Compares the instances with those `wanted` at their places, and what is left with those `listed` with no place.
fn placements(board: &Board, mig: &Mig, wanted: &[PlacedInstance], listed: &[ListedInstance]) -> Vec<String> {
    let mut unwanted: Vec<&GpuInstance> = mig.instances.iter().collect();
    let mut found = Vec::new();
    for instance in wanted {
        let PlacedInstance { profile, start, mut compute, compute_profile, .. } =
            names::resolve_placed(board, instance);
        compute.sort_unstable_by(|a, b| b.cmp(a));
        let position = unwanted.iter().position(|it| it.placement.start == start && it.profile == profile);
        match position.map(|position| unwanted.remove(position)) {
            None => found.push(format!("{profile} at {start} is missing")),
            Some(present) if present.placed().compute != compute => {
                let (present, compute) = (spell(&present.placed().compute), spell(&compute));
                found.push(format!("{profile} at {start} holds {present} and should hold {compute}"));
            }
            Some(present) if !present.has_compute_profile(compute_profile) => {
                let present = join(present.compute.iter().map(|compute| compute.profile_index), ", ");
                let wanted = compute_profile.map_or("the usual one".to_owned(), |index| index.to_string());
                found.push(format!("{profile} at {start} has compute profile {present} and should have {wanted}"));
            }
            Some(_) => {}
        }
    }
    for instance in listed.iter().filter(|instance| instance.start.is_none()) {
        let PlacedInstance { profile, compute, compute_profile, .. } = names::resolve_placed(board, &instance.at(0));
        let is_alike = |it: &&GpuInstance| {
            it.profile == profile && it.placed().compute == compute && it.has_compute_profile(compute_profile)
        };
        match unwanted.iter().position(is_alike) {
            Some(position) => drop(unwanted.remove(position)),
            None if compute == [profile.slices] => found.push(format!("a {profile} is missing")),
            None => found.push(format!("a {profile} that holds {} is missing", spell(&compute))),
        }
    }
    found.extend(unwanted.iter().map(|it| format!("{} at {} should not exist", it.profile, it.placement.start)));
    found
}
