//! From a chosen arrangement to driver steps, and to the holders in their way.

use super::board::Slot;
use super::compute::{Resplit, resplit_towards};
use crate::model::{ComputeInstance, Fate, Gpu, GpuPlan, Lease, Mig, Placement, PlannedInstance, Step};

/// The plan that ends with MIG `enabled` and exactly the `target` instances.
pub fn towards(gpu: &Gpu, mig: &Mig, enabled: bool, target: &[Slot]) -> GpuPlan {
    let mut plan = GpuPlan {
        index: gpu.index,
        address: gpu.address,
        name: gpu.name.clone(),
        memory_slices: mig.memory_slices(),
        enabled_before: mig.enabled,
        enabled_after: enabled,
        provisional: false,
        on_demand: false,
        instance_name: None,
        lease: gpu.lease.as_ref().map(|lease| lease.id),
        instances: Vec::new(),
        steps: Vec::new(),
        blockers: Vec::new(),
    };
    let mut unbuilt: Vec<&Slot> = target.iter().collect();
    let mut to_fill: Vec<(&Slot, Fate, Vec<u32>)> = Vec::new();

    for existing in &mig.instances {
        let (profile, start) = (&existing.profile, existing.placement.start);
        let lease = existing.lease.as_ref();
        let is_it = |slot: &&Slot| {
            slot.instance.start == start && slot.instance.profile == *profile && slot.is_leased == lease.is_some()
        };
        let slot = unbuilt.iter().position(is_it).map(|position| unbuilt.remove(position));
        if slot.is_none() {
            plan.blockers.extend(existing.live_lease().map(Lease::holding));
        }
        let Resplit { surplus, missing, .. } = resplit_towards(existing, slot.map(|slot| &slot.instance));
        for compute in &surplus {
            let device = profile.with_compute(compute.slices);
            plan.blockers.extend(gpu.holdings_of(existing, compute));
            plan.steps.push(Step::DestroyCompute { profile: device, start, id: compute.id });
        }
        let (instance, fate) = match slot {
            None => (existing.named(), Fate::Removed),
            Some(slot) if surplus.is_empty() && missing.is_empty() => (slot.instance.clone(), Fate::Kept),
            Some(slot) => (slot.instance.clone(), Fate::Resplit),
        };
        match slot {
            None => plan.steps.push(Step::DestroyInstance { profile: profile.clone(), start }),
            Some(slot) => to_fill.push((slot, fate, missing)),
        }
        let busy = existing.live_lease().is_some() || existing.compute.iter().any(ComputeInstance::blocks_changes);
        let lease = lease.map(|lease| lease.id);
        plan.instances.push(PlannedInstance { instance, size: existing.placement.size, fate, busy, lease });
    }

    if mig.enabled != enabled {
        plan.blockers.extend(gpu.holders().map(|holder| gpu.holding(None, holder)));
    }
    // The engine stops a service whose device goes.
    plan.blockers.retain(|blocker| blocker.holder.service().is_none());
    if mig.enabled != enabled || mig.pending != enabled {
        plan.steps.push(Step::SetMode { enabled });
    }

    to_fill.extend(unbuilt.into_iter().map(|slot| (slot, Fate::New, slot.instance.compute.clone())));
    to_fill.sort_by_key(|(slot, ..)| slot.instance.start);
    for (Slot { instance, size, profile_id, .. }, fate, widths) in to_fill {
        let (profile, start) = (&instance.profile, instance.start);
        if fate == Fate::New {
            let placement = Placement { start, size: *size };
            plan.steps.push(Step::CreateInstance { profile: profile.clone(), profile_id: *profile_id, placement });
            plan.instances.push(PlannedInstance {
                instance: instance.clone(),
                size: *size,
                fate,
                busy: false,
                lease: None,
            });
        }
        let compute_profile = instance.compute_profile;
        let create =
            |width: &u32| Step::CreateCompute { profile: profile.with_compute(*width), start, compute_profile };
        plan.steps.extend(widths.iter().map(create));
    }
    plan.instances.sort_by_key(|planned| planned.instance.start);
    plan
}
