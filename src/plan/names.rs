//! From the names in a layout to one GPU's own profiles and counts.

use super::board::{Board, Load, Shape};
use crate::model::{Counts, Fault, FaultKind, Gpu, MemorySize, Mig, NewDevice, PlacedInstance, ProfileName, join};

/// The GPU instance profile that holds a device. A name without memory takes the one with the least.
pub fn shape<'b, 'a>(board: &'b Board<'a>, device: &ProfileName) -> Result<&'b Shape<'a>, Fault> {
    let matching = board.shapes.iter().filter(|shape| device.may_mean(shape.name, shape.id));
    matching.min_by_key(|shape| (shape.name.memory_gb, shape.memory_mib)).ok_or_else(|| unknown(board, device))
}

/// The smallest plain profile with that much memory.
pub fn shape_of_size<'b, 'a>(board: &'b Board<'a>, size: MemorySize) -> Result<&'b Shape<'a>, Fault> {
    let plain = || board.shapes.iter().filter(|shape| shape.name.suffix.is_empty());
    let rank = |shape: &&Shape| (shape.name.memory_gb, shape.name.slices);
    plain().filter(|shape| size.fits_in(shape.name, shape.memory_mib)).min_by_key(rank).ok_or_else(|| {
        let message = match plain().max_by_key(rank) {
            Some(Shape { name, memory_mib, .. }) => {
                format!("it has no profile of {size}; its largest is {name}, with {memory_mib} MiB")
            }
            None => format!("its driver lists no profiles while MIG is off; name a profile in place of {size}"),
        };
        Fault::new(FaultKind::DoesNotFit, message)
    })
}

/// The profile that a device to be added has on one GPU.
pub fn profile_to_add(gpu: &Gpu, mig: &Mig, device: &NewDevice) -> Result<ProfileName, Fault> {
    match device {
        NewDevice::Profile(profile) => Ok(profile.clone()),
        NewDevice::Memory(size) => match shape_of_size(&Board::new(mig), *size) {
            Ok(shape) => Ok(shape.name.clone()),
            Err(fault) => Err(fault.within(describe(gpu))),
        },
    }
}

fn unknown(board: &Board, device: &ProfileName) -> Fault {
    let mut offered: Vec<&ProfileName> = board.shapes.iter().map(|shape| shape.name).collect();
    if offered.is_empty() {
        return Fault::new(FaultKind::Driver, "the driver lists no MIG profiles; check `nvidia-smi mig -lgip`");
    }
    if device.id.is_some() {
        let ids = join(board.shapes.iter().rev().map(|shape| format!("{} ({})", shape.id, shape.name)), ", ");
        let message = format!("it has no profile with the id {device}. It offers {ids}");
        return Fault::new(FaultKind::InvalidLayout, message).for_profile(device);
    }
    offered.sort();
    let memory = |name: &ProfileName| name.memory_gb.unwrap_or(0);
    let nearest = offered
        .iter()
        .filter(|name| name.slices == device.slices)
        .min_by_key(|name| (name.suffix != device.suffix, memory(name).abs_diff(memory(device))));
    let suggestion =
        nearest.map_or(".".into(), |name| format!("; did you mean {}?", name.with_compute(device.width())));
    let message = format!("it has no profile {device}{suggestion} It offers {}", join(offered, ", "));
    Fault::new(FaultKind::InvalidLayout, message).for_profile(device)
}

/// The same counts under this GPU's full names.
pub fn resolve_all(board: &Board, counts: &Counts) -> Result<Counts, Fault> {
    let mut resolved = Counts::new();
    for (device, count) in counts.iter().filter(|(_, count)| **count > 0) {
        let total = resolved.entry(device.inside(shape(board, device)?.name)).or_default();
        *total = total.saturating_add(*count);
    }
    Ok(resolved)
}

/// As many of one device as an empty GPU holds.
pub fn fill(board: &Board, device: &ProfileName) -> Result<Counts, Fault> {
    let shape = shape(board, device)?;
    let device = device.inside(shape.name);
    let each = shape.name.slices.checked_div(device.width()).unwrap_or(0).max(1);
    Ok([(device, board.room_for(shape, Load::default(), 0) * each)].into())
}

pub fn balanced(board: &Board) -> Result<Counts, Fault> {
    let mut counts = Counts::from([(ProfileName::plain(1), 2), (ProfileName::plain(2), 1)]);
    if board.compute_slices() >= 7 {
        counts.insert(ProfileName::plain(3), 1);
    }
    resolve_all(board, &counts)
}

/// The same instance under this GPU's full name. One whose profile the GPU lacks stays as it is.
pub fn resolve_placed(board: &Board, instance: &PlacedInstance) -> PlacedInstance {
    let Ok(shape) = shape(board, &instance.profile) else { return instance.clone() };
    let is_whole = instance.compute == [instance.profile.slices];
    let compute = if is_whole { vec![shape.name.slices] } else { instance.compute.clone() };
    PlacedInstance { profile: shape.name.clone(), compute, ..instance.clone() }
}

/// Refuses compute instances that no GPU instance offers. The driver can be asked only once the GPU instance exists.
pub fn check_widths(devices: &Counts) -> Result<(), Fault> {
    for device in devices.keys() {
        let offered = || (1..=device.slices.div_ceil(2).min(4)).filter(|width| *width < device.slices);
        if device.width() != device.slices && !offered().any(|width| width == device.width()) {
            let names = offered().chain([device.slices]).map(|width| device.with_compute(width));
            let message = format!("it has no profile {device}; that GPU instance offers {}", join(names, ", "));
            return Err(Fault::new(FaultKind::InvalidLayout, message).for_profile(device));
        }
    }
    Ok(())
}

/// A GPU, as a message names it.
pub fn describe(gpu: &Gpu) -> String {
    format!("GPU {} ({}, {})", gpu.index, gpu.name, gpu.address)
}
