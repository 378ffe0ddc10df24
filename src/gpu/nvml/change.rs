//! Carries out one step.

use super::ffi::{Device, Instance, Library};
use super::profiles::{Catalogue, Offers};
use crate::gpu::answer::Code;
use crate::gpu::policy;
use crate::model::{GpuProfile, PciAddress, ProfileName, Step};

pub fn make(library: &Library, catalogue: &mut Catalogue, gpu: PciAddress, step: &Step) -> Result<(), Code> {
    let device = library.by_address(gpu)?;
    match step {
        Step::SetMode { enabled } => {
            policy::check_activation(device.set_mig_mode(*enabled)?, *enabled, || device.mig_mode().ok())
        }
        Step::CreateInstance { profile_id, placement, .. } => device.create_instance(*profile_id, *placement),
        Step::DestroyInstance { profile, start } => {
            let (_, instance) = find(device, &offers(catalogue, gpu, device)?.profiles, profile, *start)?;
            policy::destroy_instance(|| instance.destroy(), std::thread::sleep)
        }
        Step::CreateCompute { profile, start, compute_profile } => {
            let offers = offers(catalogue, gpu, device)?;
            let (parent, instance) = find(device, &offers.profiles, profile, *start)?;
            let offers = offers.compute.of(parent, &instance)?;
            policy::create_compute(offers, profile.width(), *compute_profile, |id| instance.create_compute(id))
        }
        Step::DestroyCompute { profile, start, id } => {
            find(device, &offers(catalogue, gpu, device)?.profiles, profile, *start)?.1.destroy_compute(*id)
        }
    }
}

fn offers<'a>(catalogue: &'a mut Catalogue, gpu: PciAddress, device: Device) -> Result<&'a mut Offers, Code> {
    match device.mig_mode()? {
        (true, _) => catalogue.offers(gpu, device, true),
        (false, _) => Err(Code::NOT_FOUND),
    }
}

/// The profile and the instance that a step means. Another kind of instance in that place is left alone.
fn find<'d, 'p>(
    device: Device<'d>,
    profiles: &'p [GpuProfile],
    name: &ProfileName,
    start: u32,
) -> Result<(&'p GpuProfile, Instance<'d>), Code> {
    for profile in profiles.iter().filter(|profile| policy::means(name, &profile.name)) {
        if let Some(instance) = device.instances(profile.id)?.into_iter().find(|it| it.placement.start == start) {
            return Ok((profile, instance));
        }
    }
    Err(Code::NOT_FOUND)
}
