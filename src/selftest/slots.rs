//! The places that a GPU lists, and the planner's verdict on sets of them.

use crate::model::{Gpu, GpuProfile, PlacedInstance, Placement, Step, Want, join};
use crate::plan::plan_gpu;

/// A profile at a placement.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub profile: &'a GpuProfile,
    pub placement: Placement,
}

impl Slot<'_> {
    pub fn split(self, compute: &[u32]) -> PlacedInstance {
        PlacedInstance::new(self.profile.name.clone(), self.placement.start, compute.to_vec())
    }

    /// With one compute instance that fills it.
    pub fn whole(self) -> PlacedInstance {
        self.split(&[self.profile.name.slices])
    }

    /// With no compute instance, which is quicker to make.
    pub fn bare(self) -> PlacedInstance {
        self.split(&[])
    }

    pub fn create(self) -> Step {
        Step::CreateInstance {
            profile: self.profile.name.clone(),
            profile_id: self.profile.id,
            placement: self.placement,
        }
    }
}

impl std::fmt::Display for Slot<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} at {}", self.profile.name, self.placement.start)
    }
}

pub fn profiles(gpu: &Gpu) -> impl Iterator<Item = &GpuProfile> {
    gpu.mig.iter().flat_map(|mig| &mig.profiles)
}

/// Every listed slot.
pub fn listed(gpu: &Gpu) -> impl Iterator<Item = Slot<'_>> {
    profiles(gpu).flat_map(|profile| profile.placements.iter().map(move |&placement| Slot { profile, placement }))
}

/// The slots that the planner can use.
pub fn usable(gpu: &Gpu) -> Vec<Slot<'_>> {
    listed(gpu).filter(|slot| fit(gpu, &[*slot])).collect()
}

/// The first usable slot of each profile.
pub fn first_of_each(gpu: &Gpu) -> Vec<Slot<'_>> {
    let mut slots = usable(gpu);
    slots.dedup_by_key(|slot| slot.profile.id);
    slots
}

/// Whether the planner accepts the slots together.
pub fn fit(gpu: &Gpu, slots: &[Slot]) -> bool {
    plan_gpu(gpu, &Want::Placed(slots.iter().map(|slot| slot.bare()).collect()), &[]).is_ok()
}

/// Adds each of `more` for which the planner still finds room.
pub fn grow<'a>(gpu: &Gpu, mut set: Vec<Slot<'a>>, more: impl IntoIterator<Item = Slot<'a>>) -> Vec<Slot<'a>> {
    for slot in more {
        set.push(slot);
        if !fit(gpu, &set) {
            set.pop();
        }
    }
    set
}

pub fn spell(instances: &[PlacedInstance]) -> String {
    let one = |it: &PlacedInstance| match &it.compute[..] {
        [width] if *width == it.profile.slices => format!("{} at {}", it.profile, it.start),
        [] => format!("{} at {}", it.profile, it.start),
        widths => {
            format!("{} at {} as {}", it.profile, it.start, join(widths.iter().map(|it| format!("{it}c")), " + "))
        }
    };
    if instances.is_empty() { "nothing".to_owned() } else { join(instances.iter().map(one), ", ") }
}
