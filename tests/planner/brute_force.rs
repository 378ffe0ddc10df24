//! The planner's rules once more, as plainly as they can be written: list everything, then take the least.
//! Nothing here calls `migd::plan`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use migd::model::{Counts, GpuInstance, GpuProfile, PlacedInstance};

pub type Arrangement = Vec<PlacedInstance>;

/// Busy compute instances destroyed, GPU instances destroyed, compute instances destroyed, hints missed.
pub type Damage = (usize, usize, usize, usize);

pub struct BruteForce {
    pub profiles: Vec<GpuProfile>,
    /// Everything that fits, with its free room, by the devices that it gives.
    pub by_devices: BTreeMap<Counts, Vec<(Arrangement, Vec<u32>)>>,
}

impl BruteForce {
    /// With `split`, GPU instances also hold narrower compute instances.
    pub fn new(profiles: &[GpuProfile], split: bool) -> Self {
        let mut profiles = profiles.to_vec();
        profiles.sort_by_key(|it| (Reverse((it.placements[0].size, it.name.slices)), it.name.clone()));
        let mut this = Self { profiles, by_devices: BTreeMap::new() };
        let mut all: Vec<Arrangement> = vec![Vec::new()];
        for profile in &this.profiles {
            for placement in &profile.placements {
                let grown: Vec<_> = all.iter().map(|it| with(it, profile, placement.start)).collect();
                all.extend(grown.into_iter().filter(|it| this.fits(it)));
            }
        }
        for arrangement in all {
            let room = this.room(&arrangement);
            for variant in if split { every_split(&arrangement) } else { vec![arrangement] } {
                this.by_devices.entry(devices(&variant)).or_default().push((variant, room.clone()));
            }
        }
        this
    }

    pub fn arrangements(&self) -> Vec<&Arrangement> {
        self.by_devices.values().flatten().map(|(arrangement, _)| arrangement).collect()
    }

    pub fn profile(&self, instance: &PlacedInstance) -> &GpuProfile {
        self.profiles.iter().find(|profile| profile.name == instance.profile).unwrap()
    }

    fn fits(&self, arrangement: &Arrangement) -> bool {
        let profiles: Vec<_> = arrangement.iter().map(|instance| self.profile(instance)).collect();
        let apart = (arrangement.windows(2).zip(&profiles))
            .all(|(pair, first)| pair[0].start + first.placements[0].size <= pair[1].start);
        let within_limit =
            |one: &&GpuProfile| profiles.iter().filter(|other| other.id == one.id).count() as u32 <= one.max_instances;
        let whole = &self.profiles[0];
        let enough = |of: fn(&GpuProfile) -> u32| profiles.iter().map(|it| of(it)).sum::<u32>() <= of(whole);
        apart
            && profiles.iter().all(within_limit)
            && enough(|it| it.name.slices)
            && enough(|it| it.decoders)
            && enough(|it| it.encoders)
            && enough(|it| it.jpeg)
            && enough(|it| it.ofa)
    }

    /// How many more of each profile fit, largest profile first.
    fn room(&self, arrangement: &Arrangement) -> Vec<u32> {
        self.profiles.iter().map(|profile| self.most(arrangement, profile, 0)).collect()
    }

    fn most(&self, arrangement: &Arrangement, profile: &GpuProfile, from: u32) -> u32 {
        let starts = profile.placements.iter().map(|placement| placement.start).filter(|start| *start >= from);
        let grown = starts.map(|start| (with(arrangement, profile, start), start)).filter(|(it, _)| self.fits(it));
        grown.map(|(it, start)| 1 + self.most(&it, profile, start)).max().unwrap_or(0)
    }
}

fn with(arrangement: &Arrangement, profile: &GpuProfile, start: u32) -> Arrangement {
    let mut grown = arrangement.clone();
    grown.push(PlacedInstance::new(profile.name.clone(), start, vec![profile.name.slices]));
    grown.sort_by_key(|instance| instance.start);
    grown
}

/// The compute instances that NVIDIA's guide lists for a GPU instance.
pub fn widths(slices: u32) -> &'static [u32] {
    match slices {
        1 => &[1],
        2 => &[2, 1],
        3 => &[3, 2, 1],
        4 => &[4, 2, 1],
        7 => &[7, 4, 3, 2, 1],
        _ => panic!("no board has a {slices}g profile"),
    }
}

fn every_split(arrangement: &Arrangement) -> Vec<Arrangement> {
    let mut variants = vec![Vec::new()];
    for instance in arrangement {
        let slices = instance.profile.slices;
        let mut fillings: Vec<Vec<u32>> = vec![Vec::new()];
        for width in widths(slices) {
            let mut next = 0;
            while let Some(filling) = fillings.get(next) {
                if filling.iter().sum::<u32>() + width <= slices {
                    fillings.push([filling.as_slice(), &[*width]].concat());
                }
                next += 1;
            }
        }
        let extend = |variant: &Arrangement, compute: &Vec<u32>| {
            [variant.clone(), vec![PlacedInstance { compute: compute.clone(), ..instance.clone() }]].concat()
        };
        variants = variants.iter().flat_map(|variant| fillings[1..].iter().map(|it| extend(variant, it))).collect();
    }
    variants
}

pub fn devices(arrangement: &Arrangement) -> Counts {
    let mut counts = Counts::new();
    for instance in arrangement {
        for width in &instance.compute {
            *counts.entry(instance.profile.with_compute(*width)).or_default() += 1;
        }
    }
    counts
}

/// The least that going from `before` to exactly `after` must cost.
pub fn damage(before: &[GpuInstance], after: &Arrangement, hints: &[PlacedInstance]) -> Damage {
    let (mut busy, mut instances, mut compute) = (0, 0, 0);
    for old in before {
        let new = after.iter().find(|new| new.start == old.placement.start && new.profile == old.profile);
        instances += usize::from(new.is_none());
        for width in widths(old.profile.slices) {
            let staying = new.map_or(0, |new| new.compute.iter().filter(|it| *it == width).count());
            let alike = || old.compute.iter().filter(|it| it.slices == *width);
            compute += alike().count().saturating_sub(staying);
            busy += alike().filter(|it| !it.users.is_empty()).count().saturating_sub(staying);
        }
    }
    (busy, instances, compute, hints.iter().filter(|hint| !after.contains(hint)).count())
}
