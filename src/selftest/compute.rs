//! The cases on compute instances.

use std::slice::from_ref;

use super::rig::{Case, Rig, expect};
use super::slots::{self, Slot, spell};
use crate::model::{Counts, Gpu, Mig, PlacedInstance, Step, Want};
use crate::plan::{plan_gpu, warnings};

const UNLISTED: &str = "the driver made it, although its list of placements has no room for it";

fn create(instance: &PlacedInstance, width: u32) -> Step {
    Step::CreateCompute { profile: instance.profile.with_compute(width), start: instance.start, compute_profile: None }
}

fn bare(instance: &PlacedInstance) -> PlacedInstance {
    PlacedInstance { compute: Vec::new(), ..instance.clone() }
}

/// The widths below the whole, widest first: those that the planner accepts, and those that it refuses.
fn narrower(gpu: &Gpu, slot: Slot) -> (Vec<u32>, Vec<u32>) {
    let name = &slot.profile.name;
    (1..name.slices).rev().partition(|width| plan_gpu(gpu, &Want::Fill(name.with_compute(*width)), &[]).is_ok())
}

/// Every way to use all `slices` with these widths.
fn partitions(slices: u32, widths: &[u32]) -> Vec<Vec<u32>> {
    let starting = |(at, width): (usize, &u32)| {
        let rests = slices.checked_sub(*width).map(|left| partitions(left, &widths[at..])).unwrap_or_default();
        rests.into_iter().map(|rest| [vec![*width], rest].concat()).collect::<Vec<_>>()
    };
    if slices == 0 { vec![Vec::new()] } else { widths.iter().enumerate().flat_map(starting).collect() }
}

fn splits_of(gpu: &Gpu, slot: Slot) -> Vec<PlacedInstance> {
    partitions(slot.profile.name.slices, &narrower(gpu, slot).0).iter().map(|widths| slot.split(widths)).collect()
}

fn all_splits(gpu: &Gpu) -> impl Iterator<Item = PlacedInstance> {
    slots::first_of_each(gpu).into_iter().flat_map(|slot| splits_of(gpu, slot))
}

/// Whether the planner warns that the driver may refuse a split.
fn is_doubted(gpu: &Gpu, instance: &PlacedInstance) -> bool {
    plan_gpu(gpu, &Want::Placed(vec![instance.clone()]), &[]).is_ok_and(|plan| !warnings(gpu, &plan).is_empty())
}

/// Whether a split fits only where compute instances need no alignment.
fn is_unaligned(gpu: &Gpu, instance: &PlacedInstance) -> bool {
    let mig = gpu.mig.clone().map(|mig| Mig { mode_needs_reset: false, ..mig });
    is_doubted(&Gpu { mig, ..gpu.clone() }, instance)
}

/// Whether the planner would make the split in the GPU instance that exists, going by the driver's placements.
fn has_places(gpu: &Gpu, instance: &PlacedInstance) -> bool {
    let mut counts = Counts::new();
    instance.compute.iter().for_each(|width| *counts.entry(instance.profile.with_compute(*width)).or_default() += 1);
    plan_gpu(gpu, &Want::Devices(counts), &[]).is_ok_and(|plan| plan.outcome() == from_ref(instance))
}

pub fn sms(gpu: &Gpu) -> Vec<Case> {
    let of = |slot: Slot| {
        let listed = slot.profile.sms;
        Case::of(slot.whole(), move |rig, instance| {
            let made = rig.hold(&[instance])?.mig.unwrap_or_default().instances;
            let sms: u32 = made.iter().flat_map(|it| &it.compute).map(|it| it.sms).fold(0, u32::saturating_add);
            expect(sms == listed, || format!("its compute instance has {sms} of its {listed} SMs"))
        })
    };
    slots::first_of_each(gpu).into_iter().map(of).collect()
}

pub fn widths(gpu: &Gpu) -> Vec<Case> {
    let of = |slot: Slot| {
        let steps: Vec<Step> = narrower(gpu, slot).1.into_iter().map(|width| create(&slot.bare(), width)).collect();
        (!steps.is_empty())
            .then(|| Case::of(slot.bare(), |rig, it| rig.hold(&[it]).and_then(|_| rig.expect_refusals(steps))))
    };
    slots::first_of_each(gpu).into_iter().filter_map(of).collect()
}

pub fn splits(gpu: &Gpu) -> Vec<Case> {
    let run = |rig: &mut Rig, instance: PlacedInstance| {
        let listed = has_places(&rig.hold(&[bare(&instance)])?, &instance);
        rig.hold(&[instance])?;
        expect(listed, || UNLISTED.to_owned())
    };
    all_splits(gpu).filter(|it| !is_unaligned(gpu, it)).map(|it| Case::of(it, run)).collect()
}

pub fn limits(gpu: &Gpu) -> Vec<Case> {
    let run = |rig: &mut Rig, instance: PlacedInstance| {
        rig.hold(from_ref(&instance))?;
        rig.expect_refusals([create(&instance, 1)])
    };
    slots::first_of_each(gpu).into_iter().map(|slot| Case::of(slot.whole(), run)).collect()
}

pub fn alignment(gpu: &Gpu) -> Vec<Case> {
    let of = |instance: PlacedInstance| {
        let doubted = is_doubted(gpu, &instance);
        Case::of(instance, move |rig, instance| {
            let listed = has_places(&rig.hold(&[bare(&instance)])?, &instance);
            let mut made = true;
            for width in &instance.compute {
                made = made && rig.attempt(&create(&instance, *width))?.is_none();
            }
            expect(!made || !doubted, || "the driver made it, although the planner warns against it".to_owned())?;
            expect(made || doubted, || "the driver refused it, and the planner gives no warning".to_owned())?;
            expect(listed || !made, || UNLISTED.to_owned())
        })
    };
    all_splits(gpu).filter(|it| is_unaligned(gpu, it)).map(of).collect()
}

/// From each split of the largest GPU instance to the next, keeping what the planner keeps.
pub fn resplits(gpu: &Gpu) -> Vec<Case> {
    let largest = slots::first_of_each(gpu).into_iter().max_by_key(|slot| slot.profile.name.slices);
    let splits: Vec<_> =
        largest.into_iter().flat_map(|slot| splits_of(gpu, slot)).filter(|it| !is_unaligned(gpu, it)).collect();
    let of = |pair: &[PlacedInstance]| {
        let (to, from) = (pair[0].clone(), pair[1].clone());
        let name = format!("{}, then {}", spell(from_ref(&from)), spell(from_ref(&to)));
        Case::new(name, move |rig| rig.hold(&[from]).and_then(|_| rig.hold(&[to])).map(drop))
    };
    splits.windows(2).map(of).collect()
}
