//! Which compute instances can stay when a GPU instance is split anew.

use std::cmp::Reverse;

use crate::model::{ComputeInstance, Fate, Gpu, GpuInstance, GpuPlan, PlacedInstance, Placement, ProfileName, join};

/// The most compute instances that are placed one by one, which is beyond any real GPU instance's. With more, slices
/// are only counted.
const MAX_PLACED: usize = 8;

/// The compute instances that stay and go, and the widths that must be made, widest first.
pub struct Resplit<'a> {
    pub kept: Vec<&'a ComputeInstance>,
    pub surplus: Vec<&'a ComputeInstance>,
    pub missing: Vec<u32>,
}

/// Keeps as many busy compute instances as it can, then as many as it can. `wanted` is widest first.
///
/// `None` if the driver's placements leave no way to hold `wanted`, even in an empty GPU instance.
pub fn resplit<'a>(existing: &'a GpuInstance, wanted: &[u32]) -> Option<Resplit<'a>> {
    let mut ranked: Vec<&ComputeInstance> = existing.compute.iter().collect();
    ranked.sort_by_key(|compute| (!compute.blocks_changes(), Reverse(compute.sms), compute.id));
    let by_count = keeping(&ranked, wanted, |_| true);
    let fits = |it: &Resplit| {
        let mut taken = it.kept.iter().filter_map(|compute| compute.placement).collect();
        can_place(&it.missing, &mut taken, &|width| places(existing, width))
    };
    if by_count.missing.is_empty() || !has_places(existing, wanted) || fits(&by_count) {
        return Some(by_count);
    }
    let subsets = (0..1_u32 << ranked.len()).map(|set| keeping(&ranked, wanted, |position| set >> position & 1 == 1));
    let busy = |it: &Resplit| it.kept.iter().filter(|compute| compute.blocks_changes()).count();
    subsets.filter(fits).min_by_key(|it| Reverse((busy(it), it.kept.len())))
}

/// The same where the driver is to decide what does not fit. With no `target`, every compute instance goes.
pub fn resplit_towards<'a>(existing: &'a GpuInstance, target: Option<&PlacedInstance>) -> Resplit<'a> {
    let wanted = target.map_or(&[][..], |target| &target.compute);
    let may_stay = target.is_some_and(|target| existing.has_compute_profile(target.compute_profile));
    let placed = may_stay.then(|| resplit(existing, wanted)).flatten();
    placed.unwrap_or_else(|| keeping(&existing.compute.iter().collect::<Vec<_>>(), wanted, |_| may_stay))
}

/// Keeps each of `ranked` that is allowed to stay and is of a width that is still wanted.
fn keeping<'a>(ranked: &[&'a ComputeInstance], wanted: &[u32], may_stay: impl Fn(usize) -> bool) -> Resplit<'a> {
    let mut resplit = Resplit { kept: Vec::new(), surplus: Vec::new(), missing: wanted.to_vec() };
    for (position, compute) in ranked.iter().enumerate() {
        match resplit.missing.iter().position(|width| *width == compute.slices && may_stay(position)) {
            Some(at) => {
                resplit.missing.remove(at);
                resplit.kept.push(compute);
            }
            None => resplit.surplus.push(compute),
        }
    }
    resplit.surplus.sort_by_key(|compute| compute.id);
    resplit
}

fn places(instance: &GpuInstance, width: u32) -> Vec<Placement> {
    let profiles = instance.compute_profiles.iter().filter(|profile| profile.slices == width);
    let mut places: Vec<Placement> = profiles.flat_map(|profile| &profile.placements).copied().collect();
    places.sort_unstable();
    places.dedup();
    places
}

/// Whether the driver lists places for every width, and what exists lies on them. Otherwise they prove nothing.
fn has_places(instance: &GpuInstance, wanted: &[u32]) -> bool {
    let is_listed = |it: &ComputeInstance| it.placement.is_some_and(|at| places(instance, it.slices).contains(&at));
    instance.compute.len().max(wanted.len()) <= MAX_PLACED
        && wanted.iter().all(|width| (1..=MAX_PLACED).contains(&places(instance, *width).len()))
        && instance.compute.iter().all(is_listed)
}

fn can_place(widths: &[u32], taken: &mut Vec<Placement>, places: &impl Fn(u32) -> Vec<Placement>) -> bool {
    let Some(width) = widths.first() else { return true };
    let alike = widths.iter().take_while(|other| *other == width).count();
    choose(&places(*width), alike, taken, &mut |taken| can_place(&widths[alike..], taken, places))
}

/// Tries each set of `count` free places, until `then` accepts one.
fn choose(
    from: &[Placement],
    count: usize,
    taken: &mut Vec<Placement>,
    then: &mut dyn FnMut(&mut Vec<Placement>) -> bool,
) -> bool {
    if count == 0 {
        return then(taken);
    }
    from.iter().enumerate().any(|(position, place)| {
        if taken.iter().any(|other| other.overlaps(place)) {
            return false;
        }
        taken.push(*place);
        let works = choose(&from[position + 1..], count - 1, taken, then);
        taken.pop();
        works
    })
}

/// Whether `widths` fit where each takes an aligned power of two, as NVIDIA's kernel module has it on Hopper and later.
fn fits_aligned(profile: &ProfileName, widths: &[u32]) -> bool {
    let places = |width: u32| {
        let size = width.next_power_of_two();
        let starts = (0..=profile.slices.saturating_sub(width)).step_by(size as usize);
        starts.map(|start| Placement { start, size }).collect()
    };
    widths.len() > MAX_PLACED || can_place(widths, &mut Vec::new(), &places)
}

/// Doubts about a plan. The driver lists compute placements only in a GPU instance that exists, so for a new one the
/// rule is inferred, and refuses nothing.
pub fn warnings(gpu: &Gpu, plan: &GpuPlan) -> Vec<String> {
    let new = plan.instances.iter().filter(|it| it.fate == Fate::New && !gpu.mode_needs_reset()).map(|it| &it.instance);
    new.filter(|it| !fits_aligned(&it.profile, &it.compute))
        .map(|it| {
            format!(
                "GPU {}: the driver may refuse {} in {}, because a 3c takes half of the GPU and a 2c an aligned pair; \
                 the job would then roll back",
                gpu.index,
                spell(&it.compute),
                it.profile
            )
        })
        .collect()
}

pub fn spell(widths: &[u32]) -> String {
    match widths {
        [] => "no compute instance".to_owned(),
        _ => join(widths.iter().map(|width| format!("{width}c")), " + "),
    }
}
