//! Checks instances whose places are given.

use super::board::{Board, Load, Shape, Slot};
use super::names;
use crate::model::{Fault, FaultKind, PlacedInstance};

/// The slots of instances that have the GPU's own profile names, if all of them fit where they are.
pub fn slots(board: &Board, instances: &[PlacedInstance]) -> Result<Vec<Slot>, Fault> {
    let mut load = Load::default();
    let place = |instance: &PlacedInstance| {
        let refuse = |reason: String| {
            let (profile, start) = (&instance.profile, instance.start);
            let advice = "leave out `start`, or apply a layout by its counts instead of its placements";
            Fault::new(FaultKind::DoesNotFit, format!("{profile} at {start} {reason}; {advice}"))
        };
        let shape = names::shape(board, &instance.profile)?;
        let placement = shape.placements.iter().find(|placement| placement.start == instance.start);
        let placement = *placement.ok_or_else(|| refuse("is not a placement that the driver offers".into()))?;
        check_compute(shape, instance)?;
        let mut alike = instances.iter().filter(|other| other.profile == instance.profile);
        if alike.nth(shape.limit).is_some() {
            return Err(refuse(format!("exceeds that profile's limit of {}", shape.limit)));
        }
        load = board.add(load, shape, placement).ok_or_else(|| refuse("does not fit beside the others".into()))?;
        let mut slot = shape.slot(placement, instance.compute.clone());
        slot.instance.compute_profile = instance.compute_profile;
        Ok(slot)
    };
    instances.iter().map(place).collect()
}

/// Refuses compute instances that have more slices than their GPU instance.
pub fn check_compute(shape: &Shape, PlacedInstance { profile, compute, .. }: &PlacedInstance) -> Result<(), Fault> {
    if compute.iter().copied().map(u64::from).sum::<u64>() <= shape.name.slices.into() && !compute.contains(&0) {
        return Ok(());
    }
    let message = format!("{profile} cannot hold compute instances of {compute:?} slices; correct its `compute`");
    Err(Fault::new(FaultKind::DoesNotFit, message))
}
