//! From what is observed and what is wanted to steps. Pure: no I/O.

mod board;
mod compute;
mod demand;
mod differences;
mod generated;
mod matches;
mod misfit;
mod names;
mod search;
mod select;
mod steps;

pub use board::room;
pub use compute::warnings;
pub use differences::differences;
pub use generated::{generated_layout, generated_layouts};
pub use select::{Selection, select};

use crate::model::{Counts, Fault, FaultKind, Gpu, GpuPlan, Mig, PlacedInstance, Want};
use board::{Board, Slot};

/// The least disruptive steps that bring one GPU to `want`. `hints` are saved placements.
///
/// Busy instances in the way are no error: they are the plan's `blockers`.
pub fn plan_gpu(gpu: &Gpu, want: &Want, hints: &[PlacedInstance]) -> Result<GpuPlan, Fault> {
    plan(gpu, want, hints).map_err(|fault| fault.within(names::describe(gpu)))
}

fn plan(gpu: &Gpu, want: &Want, hints: &[PlacedInstance]) -> Result<GpuPlan, Fault> {
    let Some(mig) = &gpu.mig else {
        return match want {
            Want::Disabled => Ok(steps::towards(gpu, &Mig::default(), false, &[])),
            _ => Err(Fault::new(FaultKind::InvalidLayout, "it does not support MIG; leave it out of the layout")),
        };
    };
    let board = Board::new(mig);
    let target = match want {
        Want::Disabled => Vec::new(),
        Want::Keep => Slot::existing(mig),
        Want::Devices(counts) if counts.values().all(|count| *count == 0) => Vec::new(),
        Want::Placed(instances) if instances.is_empty() => Vec::new(),
        _ if !mig.enabled && mig.profiles.is_empty() => {
            return Ok(GpuPlan { provisional: true, ..steps::towards(gpu, mig, true, &[]) });
        }
        Want::Placed(instances) => exactly(&board, mig, instances)?,
        Want::Devices(counts) => arrange(&board, mig, &names::resolve_all(&board, counts)?, hints)?,
        Want::Fill(profile) => arrange(&board, mig, &names::fill(&board, profile)?, hints)?,
        Want::Balanced => arrange(&board, mig, &names::balanced(&board)?, hints)?,
    };
    Ok(steps::towards(gpu, mig, want.enabled(), &target))
}

fn arrange(board: &Board, mig: &Mig, devices: &Counts, hints: &[PlacedInstance]) -> Result<Vec<Slot>, Fault> {
    if mig.devices() == *devices && mig.instances.iter().all(|instance| !instance.compute.is_empty()) {
        return Ok(Slot::existing(mig));
    }
    names::check_widths(devices)?;
    search::best(board, devices, &mig.instances, hints).ok_or_else(|| match search::fits(board, devices) {
        true => misfit::explain_compute(devices, &mig.instances),
        false => misfit::explain(board, devices),
    })
}

fn exactly(board: &Board, mig: &Mig, instances: &[PlacedInstance]) -> Result<Vec<Slot>, Fault> {
    if mig.placed() == instances {
        return Ok(Slot::existing(mig));
    }
    let mut load = board::Load::default();
    let place = |instance: &PlacedInstance| {
        let refuse = |reason: String| {
            let (profile, start) = (&instance.profile, instance.start);
            Fault::new(
                FaultKind::DoesNotFit,
                format!("{profile} at {start} {reason}; apply a layout by its counts instead of its placements"),
            )
        };
        let shape = names::shape(board, &instance.profile)?;
        let placement = shape.placements.iter().find(|placement| placement.start == instance.start);
        let placement = *placement.ok_or_else(|| refuse("is not a placement that the driver offers".into()))?;
        let compute_slices: u64 = instance.compute.iter().copied().map(u64::from).sum();
        if compute_slices > shape.name.slices.into() || instance.compute.contains(&0) {
            return Err(refuse(format!("cannot hold compute instances of {:?} slices", instance.compute)));
        }
        let mut alike = instances.iter().filter(|other| other.profile == instance.profile);
        if alike.nth(shape.limit).is_some() {
            return Err(refuse(format!("exceeds that profile's limit of {}", shape.limit)));
        }
        load = board.add(load, shape, placement).ok_or_else(|| refuse("does not fit beside the others".into()))?;
        Ok(shape.slot(placement, instance.compute.clone()))
    };
    instances.iter().map(place).collect()
}
