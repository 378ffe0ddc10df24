//! The cases on GPU instances.

use std::collections::BTreeSet;

use super::rig::{Case, Outcome, Rig, expect};
use super::slots::{self, Slot, spell};
use crate::model::{Gpu, Mig, PlacedInstance, Placement, Step};

/// The last start that is tried, which is far beyond any board's memory slices.
const MAX_START: u32 = 64;

pub fn profiles(gpu: &Gpu) -> Vec<Case> {
    let case =
        |name: String, holds: bool, why: &'static str| Case::new(name, move |_| expect(holds, || why.to_owned()));
    let usable = |slot: Slot| case(slot.to_string(), slots::fit(gpu, &[slot]), "the planner cannot use it");
    let unplaced = slots::profiles(gpu).filter(|profile| profile.placements.is_empty());
    let mut cases: Vec<Case> = slots::listed(gpu).map(usable).collect();
    cases.extend(unplaced.map(|profile| case(profile.name.to_string(), false, "the driver lists no placement")));
    cases.extend(cases.is_empty().then(|| case("with MIG on".to_owned(), false, "the driver lists no profiles")));
    cases
}

pub fn placements(gpu: &Gpu) -> Vec<Case> {
    let case = |slot: Slot| {
        let (instance, size) = (slot.whole(), slot.placement.size);
        Case::new(slot, move |rig| {
            for made in rig.hold(&[instance])?.mig.iter().flat_map(|mig| &mig.instances) {
                expect(made.placement.size == size, || format!("it takes {} slices, not {size}", made.placement.size))?;
                expect(made.compute.iter().all(|it| it.uuid.is_some()), || "it has no MIG device".to_owned())?;
            }
            rig.hold(&[]).map(drop)
        })
    };
    slots::usable(gpu).into_iter().map(case).collect()
}

/// For each profile: the GPU filled with it, and then with whatever else still fits.
fn fullest(gpu: &Gpu) -> Vec<Vec<Slot<'_>>> {
    let usable = slots::usable(gpu);
    let fill = |first: Slot| {
        let alike = usable.iter().copied().filter(|slot| slot.profile.id == first.profile.id);
        let filled = slots::grow(gpu, Vec::new(), alike);
        [filled.clone(), slots::grow(gpu, filled, usable.iter().rev().copied())]
    };
    slots::first_of_each(gpu).into_iter().flat_map(fill).collect()
}

/// For each two profiles, one way in which the planner puts them side by side.
fn pairs(gpu: &Gpu) -> Vec<Vec<Slot<'_>>> {
    let usable = slots::usable(gpu);
    let all =
        usable.iter().enumerate().flat_map(|(at, first)| usable[at + 1..].iter().map(|second| vec![*first, *second]));
    let mut seen = BTreeSet::new();
    all.filter(|pair| slots::fit(gpu, pair) && seen.insert([pair[0].profile.id, pair[1].profile.id])).collect()
}

pub fn sets(gpu: &Gpu) -> Vec<Case> {
    let whole = fullest(gpu).into_iter().map(|set| set.into_iter().map(Slot::whole).collect());
    let bare = pairs(gpu).into_iter().map(|set| set.into_iter().map(Slot::bare).collect());
    let sets: BTreeSet<Vec<PlacedInstance>> = whole.chain(bare).collect();
    sets.into_iter().map(|set| Case::new(spell(&set), move |rig| rig.hold(&set).map(drop))).collect()
}

/// Makes `held`, and then asks for each of `refused`. `None` if there is nothing to ask for.
fn refusing<'a>(held: &[Slot], refused: impl Iterator<Item = Slot<'a>>) -> Option<Case> {
    let steps: Vec<Step> = refused.map(Slot::create).collect();
    let held: Vec<PlacedInstance> = held.iter().map(|slot| slot.bare()).collect();
    let name = if held.is_empty() { "on the empty GPU".to_owned() } else { format!("beside {}", spell(&held)) };
    (!steps.is_empty()).then(|| Case::new(name, move |rig| rig.hold(&held).and_then(|_| rig.expect_refusals(steps))))
}

pub fn starts(gpu: &Gpu) -> Vec<Case> {
    let axis = gpu.mig.as_ref().map_or(0, Mig::memory_slices).min(MAX_START);
    let case = |Slot { profile, placement: Placement { size, .. } }| {
        let unlisted =
            (0..=axis.saturating_sub(size)).filter(|start| profile.placements.iter().all(|at| at.start != *start));
        refusing(&[], unlisted.map(|start| Slot { profile, placement: Placement { start, size } }))
    };
    slots::first_of_each(gpu).into_iter().filter_map(case).collect()
}

pub fn overlaps(gpu: &Gpu) -> Vec<Case> {
    let usable = slots::usable(gpu);
    let case = |held: &Slot| {
        refusing(&[*held], usable.iter().copied().filter(|slot| slot.placement.overlaps(&held.placement)))
    };
    usable.iter().filter_map(case).collect()
}

pub fn limits(gpu: &Gpu) -> Vec<Case> {
    let usable = slots::usable(gpu);
    let case = |held: Vec<Slot>| {
        let has_room = |slot: &Slot| held.iter().all(|other| !other.placement.overlaps(&slot.placement));
        let is_refused = |slot: &Slot| !slots::fit(gpu, &[&held[..], &[*slot]].concat());
        refusing(&held, usable.iter().copied().filter(has_room).filter(is_refused))
    };
    let singles = slots::first_of_each(gpu).into_iter().map(|slot| vec![slot]);
    let mut seen = BTreeSet::new();
    singles.chain(fullest(gpu)).filter_map(case).filter(|case| seen.insert(case.name.clone())).collect()
}

pub fn siblings(gpu: &Gpu) -> Vec<Case> {
    let case = |pair: Vec<Slot>| {
        let both: Vec<PlacedInstance> = pair.into_iter().map(Slot::whole).collect();
        Case::new(spell(&both), move |rig| {
            let first = |gpu: Gpu| gpu.mig?.instances.into_iter().find(|it| it.placed() == both[0]);
            let before = first(rig.hold(&both)?);
            for set in [&both[..1], &both] {
                expect(first(rig.hold(set)?) == before, || {
                    "changing the second instance changed the first instance's ids or UUID".to_owned()
                })?;
            }
            Ok(())
        })
    };
    pairs(gpu).into_iter().take(1).map(case).collect()
}

/// One case, on the first instance that the GPU can hold.
pub fn with_one_instance(gpu: &Gpu, run: impl FnOnce(&mut Rig, PlacedInstance) -> Outcome + 'static) -> Vec<Case> {
    Vec::from_iter(slots::usable(gpu).first().map(|slot| Case::of(slot.whole(), run)))
}

pub fn uuids(gpu: &Gpu) -> Vec<Case> {
    with_one_instance(gpu, move |rig, instance| {
        let mut make = || {
            rig.hold(&[])?;
            let made = rig.hold(std::slice::from_ref(&instance))?.mig.unwrap_or_default().instances;
            Outcome::Ok(made.into_iter().flat_map(|it| it.compute).map(|it| it.uuid).collect::<Vec<_>>())
        };
        expect(make()? == make()?, || "it has another UUID after being recreated; do not store MIG UUIDs".to_owned())
    })
}

pub fn usage(gpu: &Gpu) -> Vec<Case> {
    let has_memory = gpu.memory_mib > 0;
    with_one_instance(gpu, move |rig, instance| {
        rig.hold(&[instance])?;
        let (has_counters, measured) = rig.measure()?;
        let figures = measured.first().map(|(_, figures)| *figures).unwrap_or_default();
        rig.hold(&[])?;
        expect(figures.memory_used_mib.is_some() || !has_memory, || "its memory in use is unknown".to_owned())?;
        expect(figures.sm_percent.is_some() || !has_counters, || {
            "its utilisation is unknown, although the GPU has performance counters".to_owned()
        })
    })
}

pub fn sessions(gpu: &Gpu) -> Vec<Case> {
    with_one_instance(gpu, move |rig, instance| {
        let before = rig.hold(&[instance])?.mig;
        rig.close();
        let after = rig.mig()?;
        let why = || format!("a new session finds {}; run nvidia-persistenced", spell(&after.placed()));
        expect(before.as_ref() == Some(&after), why)
    })
}
