//! From what is observed and what is wanted to steps. Pure: no I/O.

mod bare_number;
mod board;
mod compute;
mod demand;
mod differences;
mod exact;
mod generated;
mod kept;
mod lease;
mod listed;
mod matches;
mod misfit;
mod names;
mod pool;
mod search;
mod select;
mod split;
mod steps;

pub use bare_number::{DeviceUse, refuse_bare_number};
pub use board::room;
pub use compute::warnings;
pub use differences::differences;
pub use generated::{generated_layout, generated_layouts};
pub use lease::{Occupant, Offers, Pool, Spot, Tenure, place_after, place_lease};
pub use misfit::spell;
pub use names::profile_to_add;
pub use select::{Selection, select, select_beside_pools};
pub use split::{Split, split};

use crate::model::{Counts, Fault, FaultKind, Gpu, GpuPlan, Lease, Mig, PlacedInstance, Want};
use board::{Board, Slot};

/// The least disruptive steps that bring one GPU to `want`. `hints` are saved placements.
///
/// Busy instances in the way are no error: they are the plan's `blockers`.
pub fn plan_gpu(gpu: &Gpu, want: &Want, hints: &[PlacedInstance]) -> Result<GpuPlan, Fault> {
    let mut plan = plan(gpu, want, hints).map_err(|fault| fault.within(names::describe(gpu)))?;
    // A lease of the whole GPU may stay only in a pool that admits it, and only while MIG stays off.
    let may_stay = |lease: &Lease| plan.on_demand && !plan.enabled_after && want.admits(lease);
    let in_the_way = gpu.lease.as_ref().filter(|lease| !may_stay(lease)).map(Lease::holding);
    plan.blockers.extend(in_the_way);
    Ok(plan)
}

fn plan(gpu: &Gpu, want: &Want, hints: &[PlacedInstance]) -> Result<GpuPlan, Fault> {
    let on_demand = want.is_pool();
    let Some(mig) = &gpu.mig else {
        if want.enabled() {
            let remedy = gpu.mig_prerequisite().unwrap_or("leave it out of the layout");
            return Err(Fault::new(FaultKind::InvalidLayout, format!("it does not support MIG; {remedy}")));
        }
        return Ok(GpuPlan { on_demand, ..steps::towards(gpu, &Mig::default(), false, &[]) });
    };
    if let Some(shard) = want.slurm_shard().filter(|_| !mig.profiles.is_empty()) {
        // Refuses a shard that the GPU has no profile for.
        split(gpu, shard)?;
    }
    if on_demand && !want.enabled_on(gpu) {
        return Ok(GpuPlan { on_demand, ..steps::towards(gpu, mig, false, &[]) });
    }
    if !mig.enabled && mig.profiles.is_empty() && want.has_instances() {
        return Ok(GpuPlan { provisional: true, on_demand, ..steps::towards(gpu, mig, true, &[]) });
    }
    let unleased = mig.without_leases();
    let target = match want {
        Want::Keep => Slot::existing(mig),
        Want::SlurmShards(_) => {
            let staying = mig.instances.iter().filter(|it| it.lease.as_ref().is_some_and(|lease| want.admits(lease)));
            staying.map(Slot::of).collect()
        }
        Want::Pool(fixed) => pool::around_leases(mig, |board| slots(board, &unleased, fixed, hints))?,
        _ => slots(&Board::new(mig), &unleased, want, hints)?,
    };
    let instance_name = if let Want::Whole(binding) = want { Some(binding.name.clone()) } else { None };
    Ok(GpuPlan { on_demand, instance_name, ..steps::towards(gpu, mig, want.enabled(), &target) })
}

/// The instances that are to exist, apart from the leased ones.
fn slots(board: &Board, mig: &Mig, want: &Want, hints: &[PlacedInstance]) -> Result<Vec<Slot>, Fault> {
    match want {
        Want::Keep => Ok(Slot::existing(mig)),
        Want::Pool(fixed) => slots(board, mig, fixed, hints),
        Want::Placed(instances) => exactly(board, mig, instances),
        Want::Devices(counts) if want.has_instances() => {
            arrange(board, mig, &names::resolve_all(board, counts)?, hints)
        }
        Want::Listed(instances) => listed::arrange(board, mig, instances, hints),
        Want::Devices(_) | Want::Disabled | Want::Whole(_) | Want::SlurmShards(_) => Ok(Vec::new()),
        Want::Fill(profile) => arrange(board, mig, &names::fill(board, profile)?, hints),
        Want::Balanced => arrange(board, mig, &names::balanced(board)?, hints),
    }
}

fn arrange(board: &Board, mig: &Mig, devices: &Counts, hints: &[PlacedInstance]) -> Result<Vec<Slot>, Fault> {
    if mig.devices() == *devices && mig.instances.iter().all(|instance| !instance.compute.is_empty()) {
        return Ok(Slot::existing(mig));
    }
    names::check_widths(devices)?;
    let mut slots =
        search::best(board, devices, &mig.instances, hints).ok_or_else(|| match search::fits(board, devices) {
            true => misfit::explain_compute(devices, &mig.instances),
            false => misfit::explain(board, devices),
        })?;
    // Counts say nothing of compute profiles, so an instance that stays keeps its own.
    for existing in mig.placed().into_iter().filter(|existing| existing.compute_profile.is_some()) {
        let usual = PlacedInstance { compute_profile: None, ..existing.clone() };
        if let Some(slot) = slots.iter_mut().find(|slot| slot.instance == usual) {
            slot.instance = existing;
        }
    }
    Ok(slots)
}

fn exactly(board: &Board, mig: &Mig, instances: &[PlacedInstance]) -> Result<Vec<Slot>, Fault> {
    let instances: Vec<_> = instances.iter().map(|instance| names::resolve_placed(board, instance)).collect();
    if mig.placed() == instances {
        return Ok(Slot::existing(mig));
    }
    exact::slots(board, &instances)
}
