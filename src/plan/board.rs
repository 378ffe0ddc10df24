//! What one GPU offers, and the rule for what fits on it.

use crate::model::{Counts, GpuInstance, GpuProfile, Mig, PlacedInstance, Placement, ProfileName};

/// Bounds on driver data, far above any board's. Anything beyond them is not offered.
const MAX_PROFILES: usize = 64;
const MAX_COMPUTE_SLICES: u32 = 16;
const MAX_MEMORY_SLICES: u32 = u64::BITS;

/// What instances draw on beside memory, in the order of [`Units`].
pub const UNIT_NAMES: [&str; 5] = ["compute slices", "decoders", "encoders", "JPEG engines", "OFA engines"];

/// An amount of each resource in [`UNIT_NAMES`].
pub type Units = [u64; UNIT_NAMES.len()];

/// A GPU instance profile, ready for placing.
pub struct Shape<'a> {
    pub name: &'a ProfileName,
    pub id: u32,
    pub memory_mib: u64,
    pub units: Units,
    pub limit: usize,
    /// In order, one for each start.
    pub placements: Vec<Placement>,
    /// The memory slices that one instance takes.
    pub size: u32,
}

impl<'a> Shape<'a> {
    fn new(profile: &'a GpuProfile) -> Option<Self> {
        let mut placements = profile.placements.clone();
        placements.retain(|placement| placement.size > 0 && placement.end() <= MAX_MEMORY_SLICES);
        placements.sort_unstable();
        placements.dedup_by_key(|placement| placement.start);
        let size = placements.iter().map(|placement| placement.size).min()?;
        // Some drivers misreport the limit on A30. On every known board a plain profile's limit is the number of its
        // placements, so the driver's figure is needed only for the others.
        let limit = if profile.name.suffix.is_empty() {
            placements.len()
        } else {
            placements.len().min(profile.max_instances.max(1) as usize)
        };
        let units = [profile.name.slices, profile.decoders, profile.encoders, profile.jpeg, profile.ofa].map(u64::from);
        let shape = Self {
            name: &profile.name,
            id: profile.id,
            memory_mib: profile.memory_mib,
            units,
            limit,
            placements,
            size,
        };
        (1..=MAX_COMPUTE_SLICES).contains(&profile.name.slices).then_some(shape)
    }

    pub fn slot(&self, placement: Placement, mut compute: Vec<u32>) -> Slot {
        compute.sort_unstable_by(|a, b| b.cmp(a));
        let instance = PlacedInstance::new(self.name.clone(), placement.start, compute);
        Slot { instance, size: placement.size, profile_id: self.id, is_leased: false }
    }
}

/// A GPU instance that should exist, with all that creating it takes.
pub struct Slot {
    pub instance: PlacedInstance,
    pub size: u32,
    pub profile_id: u32,
    /// A leased instance stands for itself alone, and never for a fixed one of its kind.
    pub is_leased: bool,
}

impl Slot {
    pub fn of(it: &GpuInstance) -> Self {
        Self {
            instance: it.placed(),
            size: it.placement.size,
            profile_id: it.profile_id,
            is_leased: it.lease.is_some(),
        }
    }

    pub fn existing(mig: &Mig) -> Vec<Self> {
        mig.instances.iter().map(Self::of).collect()
    }
}

/// What a set of instances takes up.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// One bit for each memory slice.
    memory: u64,
    units: Units,
}

impl Load {
    /// The load with these memory slices taken, and nothing else.
    pub fn covering(self, placement: Placement) -> Self {
        self.with(&Units::default(), placement)
    }

    fn with(mut self, units: &Units, placement: Placement) -> Self {
        self.memory |= bits(placement);
        self.units.iter_mut().zip(units).for_each(|(used, more)| *used += more);
        self
    }
}

fn bits(placement: Placement) -> u64 {
    let below = |slice: u32| 1u64.checked_shl(slice).map_or(u64::MAX, |bit| bit - 1);
    below(placement.end()) & !below(placement.start)
}

/// One GPU's profiles and resources, ready for placing.
pub struct Board<'a> {
    /// Largest first, by memory slices and then by compute slices.
    pub shapes: Vec<Shape<'a>>,
    /// The whole-GPU profile's.
    pub units: Units,
    pub memory_slices: u32,
}

impl<'a> Board<'a> {
    pub fn new(mig: &'a Mig) -> Self {
        let mut shapes: Vec<Shape> = Vec::new();
        let mut units = Units::default();
        for shape in mig.profiles.iter().take(MAX_PROFILES).filter_map(Shape::new) {
            if shapes.iter().all(|known| known.name != shape.name) {
                units.iter_mut().zip(shape.units).for_each(|(most, these)| *most = these.max(*most));
                shapes.push(shape);
            }
        }
        shapes.sort_by(|a, b| (b.size, b.name.slices, a.name).cmp(&(a.size, a.name.slices, b.name)));
        let memory_slices = shapes.iter().flat_map(|shape| &shape.placements).map(Placement::end).max().unwrap_or(0);
        Self { shapes, units, memory_slices }
    }

    /// What is left of the board beside these instances.
    pub fn beside(mut self, instances: &[&GpuInstance]) -> Self {
        let load = instances.iter().fold(Load::default(), |load, it| self.occupy(load, &it.profile, it.placement));
        self.units.iter_mut().zip(load.units).for_each(|(most, used)| *most = most.saturating_sub(used));
        for shape in &mut self.shapes {
            shape.placements.retain(|placement| load.memory & bits(*placement) == 0);
            shape.limit = shape.limit.saturating_sub(instances.iter().filter(|it| it.profile == *shape.name).count());
        }
        self
    }

    /// The load with an instance that exists, whether or not the board's rules would have allowed it.
    pub fn occupy(&self, load: Load, profile: &ProfileName, placement: Placement) -> Load {
        let shape = self.shapes.iter().find(|shape| shape.name == profile);
        load.with(&shape.map_or([profile.slices.into(), 0, 0, 0, 0], |shape| shape.units), placement)
    }

    pub fn compute_slices(&self) -> u64 {
        let [slices, ..] = self.units;
        slices
    }

    /// The load with one more instance, if it fits. The profile's instance limit is the caller's to keep.
    pub fn add(&self, load: Load, shape: &Shape, placement: Placement) -> Option<Load> {
        if load.memory & bits(placement) != 0 {
            return None;
        }
        let load = load.with(&shape.units, placement);
        load.units.iter().zip(&self.units).all(|(used, most)| used <= most).then_some(load)
    }

    /// How many more instances of a shape fit beside a load that already has `present` of them.
    pub fn room_for(&self, shape: &Shape, mut load: Load, present: usize) -> u32 {
        let fitting =
            shape.placements.iter().filter(|at| self.add(load, shape, **at).map(|more| load = more).is_some());
        fitting.take(shape.limit.saturating_sub(present)).count() as u32
    }
}

/// How many more instances of each profile fit beside those that exist, each profile taken alone.
pub fn room(mig: &Mig) -> Counts {
    let board = Board::new(mig);
    let load = mig.instances.iter().fold(Load::default(), |load, it| board.occupy(load, &it.profile, it.placement));
    let room_for = |shape: &Shape| {
        let present = mig.instances.iter().filter(|instance| instance.profile == *shape.name).count();
        (shape.name.clone(), board.room_for(shape, load, present))
    };
    board.shapes.iter().map(room_for).filter(|(_, count)| *count > 0).collect()
}
