//! Where a lease's devices go, and which places to keep free for a request that has to wait.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::board::{Board, Load, Shape};
use super::names;
use crate::model::{DeviceProfile, Fault, LeaseProfile, Mig, Placement, ProfileName, Share};

/// How likely a lease is taken to have ended by the time that its place is needed. Results hardly depend on it.
const ENDS_IN_TIME: f64 = 0.3;
/// How much the room for a profile counts while no lease has that profile and no place is kept for it.
const UNUSED_WEIGHT: f64 = 0.1;
/// The most places that one search tries. Only a request for several profiles ever has to take one back.
const MOST_TRIES: u32 = 500;
/// The place of a whole GPU, which overlaps every other.
const ALL_SLICES: Placement = Placement { start: 0, size: u64::BITS };

/// How long an occupant will stay. The order is from the soonest to go to the last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tenure {
    /// Its lease has ended, or its work is being stopped.
    Leaving,
    /// An ended lease's instance that only a monitor keeps. A request for its profile can have it as it is.
    Spare,
    /// Its time is up, and the settings allow its work to be stopped.
    Stoppable,
    /// A lease that ends with a process or at a time.
    Passing,
    /// A lease with neither a time nor a process to end it.
    OpenEnded,
    /// The place is kept for a waiting request, and may still have leases in it.
    Reserved,
    /// It is no lease.
    Fixed,
}

/// What takes up a place in a pool.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Occupant {
    pub profile: DeviceProfile,
    pub placement: Placement,
    pub tenure: Tenure,
    /// A lease's number in the order of placement. It is 0 for any other occupant.
    pub serial: u64,
}

/// One GPU's pool.
pub struct Pool<'a> {
    board: Board<'a>,
    is_mig_on: bool,
    pub occupants: Vec<Occupant>,
}

/// How scarce a profile is on the whole host, and how much that matters.
struct Supply {
    /// How many of its places are likely to be free when they are needed.
    room: f64,
    weight: f64,
}

/// A place for a device.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Spot {
    /// The position among the pools.
    pub pool: usize,
    pub profile: DeviceProfile,
    pub placement: Placement,
}

/// The profiles that would serve as one device of a request, each with the position of the pool that offers it.
pub type Offers = Vec<(usize, DeviceProfile)>;

impl Spot {
    pub fn occupant(&self, tenure: Tenure) -> Occupant {
        Occupant { profile: self.profile.clone(), placement: self.placement, tenure, serial: 0 }
    }
}

impl<'a> Pool<'a> {
    /// A pool with these occupants. Only the mode and the profiles of `mig` count, not its instances.
    pub fn new(mig: &'a Mig, occupants: Vec<Occupant>) -> Self {
        Self { board: Board::new(mig), is_mig_on: mig.enabled, occupants }
    }

    /// This GPU's own name for what a request asks for.
    pub fn profile(&self, wanted: &LeaseProfile) -> Result<DeviceProfile, Fault> {
        let shape = match wanted {
            LeaseProfile::Whole => return Ok(DeviceProfile::Whole),
            LeaseProfile::Named(name) => names::shape(&self.board, name),
            LeaseProfile::Memory(size) => names::shape_of_size(&self.board, *size),
        };
        Ok(DeviceProfile::Instance(shape?.name.clone()))
    }

    /// The profiles of its instances.
    pub fn profiles(&self) -> impl Iterator<Item = DeviceProfile> {
        self.board.shapes.iter().map(|shape| DeviceProfile::Instance(shape.name.clone()))
    }

    pub fn share(&self, profile: &DeviceProfile) -> Share {
        let of = |shape: &Shape| Share::of_instance(shape.name.slices, shape.size, self.board.memory_slices);
        self.shape(profile).map_or(Share::WHOLE_GPU, of)
    }

    /// How many more devices of a profile fit, once the occupants up to `gone` have left.
    pub fn room(&self, profile: &DeviceProfile, gone: Option<Tenure>) -> u32 {
        let others = || self.occupants.iter().filter(|other| Some(other.tenure) > gone);
        match self.shape(profile) {
            Some(shape) => {
                let present = others().filter(|other| other.profile == *profile).count();
                self.board.room_for(shape, self.load(others()), present)
            }
            None => u32::from(*profile == DeviceProfile::Whole && others().next().is_none()),
        }
    }

    /// The occupants that a device at this place would replace.
    pub fn in_the_way(&self, at: Placement) -> impl Iterator<Item = &Occupant> {
        self.occupants.iter().filter(move |other| other.placement.overlaps(&at))
    }

    fn shape(&self, profile: &DeviceProfile) -> Option<&Shape<'a>> {
        profile.instance().and_then(|name| self.board.shapes.iter().find(|shape| shape.name == name))
    }

    fn plain_shapes(&self) -> impl Iterator<Item = &Shape<'a>> {
        self.board.shapes.iter().filter(|shape| shape.name.suffix.is_empty())
    }

    fn places(&self, profile: &DeviceProfile) -> &[Placement] {
        match profile {
            DeviceProfile::Whole => &[ALL_SLICES],
            DeviceProfile::Instance(_) => self.shape(profile).map_or(&[], |shape| &shape.placements),
        }
    }

    fn load<'o>(&self, occupants: impl Iterator<Item = &'o Occupant>) -> Load {
        occupants.fold(Load::default(), |load, it| match it.profile.instance() {
            Some(profile) => self.board.occupy(load, profile, it.placement),
            None => load.covering(it.placement),
        })
    }

    /// Whether a device can be made at a place. It has to fit beside what is there, and also beside the reserved
    /// devices once those have replaced the leases in their way.
    fn fits_now(&self, profile: &DeviceProfile, at: Placement) -> bool {
        let is_reserved = |other: &Occupant| other.tenure == Tenure::Reserved;
        let counts = |other: &Occupant| !is_spare_for(other, profile, at);
        let stays = |other: &Occupant| is_reserved(other) || !self.in_the_way(other.placement).any(is_reserved);
        self.fits_beside(profile, at, |other| counts(other) && !is_reserved(other))
            && self.fits_beside(profile, at, |other| counts(other) && stays(other))
    }

    fn fits_beside(&self, profile: &DeviceProfile, at: Placement, counts: impl Fn(&Occupant) -> bool) -> bool {
        let others = || self.occupants.iter().filter(|other| counts(other));
        let Some(shape) = self.shape(profile) else { return others().next().is_none() };
        !self.in_the_way(at).any(&counts)
            && others().filter(|other| other.profile == *profile).count() < shape.limit
            && self.board.add(self.load(others()), shape, at).is_some()
    }

    /// The chance that a place is free when it is needed.
    fn chance(&self, at: Placement) -> f64 {
        self.in_the_way(at).map(|other| if other.tenure == Tenure::Fixed { 0.0 } else { ENDS_IN_TIME }).product()
    }

    /// What a lease at `at` costs later requests: for each profile, the share of the host's room that it takes away,
    /// weighted by that profile's size and use.
    fn cost(&self, at: Placement, supplies: &BTreeMap<&ProfileName, Supply>) -> f64 {
        let loss = |shape: &Shape| {
            let Supply { room, weight } = supplies.get(shape.name)?;
            let hit = shape.placements.iter().filter(|place| place.overlaps(&at));
            let lost: f64 = hit.map(|place| self.chance(*place) * (1.0 - ENDS_IN_TIME)).sum();
            Some(weight * f64::from(shape.size) * ((1.0 + room) / (1.0 + room - lost)).ln())
        };
        self.plain_shapes().filter_map(loss).sum()
    }
}

/// The supply of each plain profile. One that nobody uses counts little, because the room that is kept for it splits
/// the GPUs badly for the others. One that fills a GPU always counts, since a whole GPU needs the same room.
fn supplies<'a>(pools: &[Pool<'a>]) -> BTreeMap<&'a ProfileName, Supply> {
    let mut supplies = BTreeMap::new();
    for pool in pools {
        for shape in pool.plain_shapes() {
            let supply = supplies.entry(shape.name).or_insert(Supply { room: 0.0, weight: UNUSED_WEIGHT });
            supply.room += shape.placements.iter().map(|at| pool.chance(*at)).sum::<f64>();
            let has_it = |it: &Occupant| it.tenure != Tenure::Fixed && it.profile.instance() == Some(shape.name);
            if shape.size == pool.board.memory_slices || pool.occupants.iter().any(has_it) {
                supply.weight = 1.0;
            }
        }
    }
    supplies
}

fn is_spare_for(occupant: &Occupant, profile: &DeviceProfile, at: Placement) -> bool {
    occupant.tenure == Tenure::Spare && occupant.placement == at && occupant.profile == *profile
}

/// Free places for all the devices of a request, in its order. A spare comes first, then the place that costs later
/// requests least, then a GPU whose mode can stay.
pub fn place_lease(pools: &mut [Pool], devices: &[Offers]) -> Option<Vec<Spot>> {
    let ranked = |pools: &[Pool], offers: &Offers| {
        let mut found = spots(pools, offers, Pool::fits_now);
        let supplies = supplies(if found.len() > 1 { pools } else { &[] });
        found.sort_by_cached_key(|(pool, Spot { profile, placement, .. })| {
            let is_new = !pool.occupants.iter().any(|other| is_spare_for(other, profile, *placement));
            // Rounded, so that the order of a sum cannot break a tie.
            let cost = (pool.cost(*placement, &supplies) * 1e9).round() as u64;
            (is_new, cost, pool.is_mig_on != profile.instance().is_some())
        });
        found.into_iter().map(|(_, spot)| spot).collect()
    };
    Search::run(pools, devices, Tenure::Passing, None, &ranked)
}

/// Places for all the devices of a request once the occupants up to `gone` have left, the likeliest to fall free first.
///
/// Places with a lease whose serial is above `since` come last. Otherwise a kept place would move to one that newcomers
/// have entered whenever that holds fewer leases, and the request would wait for them too.
pub fn place_after(pools: &mut [Pool], devices: &[Offers], gone: Tenure, since: u64) -> Option<Vec<Spot>> {
    let ranked = |pools: &[Pool], offers: &Offers| {
        let mut found = spots(pools, offers, |pool, profile, at| pool.fits_beside(profile, at, |it| it.tenure > gone));
        found.sort_by_cached_key(|(pool, spot)| {
            let staying = || pool.in_the_way(spot.placement).filter(|other| other.tenure > Tenure::Spare);
            // Work that has run for long tends to go on for longer than new work does.
            let oldest = staying().filter(|other| other.tenure == Tenure::Passing).map(|other| other.serial).min();
            (staying().any(|other| other.serial > since), staying().count(), Reverse(oldest))
        });
        found.into_iter().map(|(_, spot)| spot).collect()
    };
    Search::run(pools, devices, Tenure::Fixed, Some(gone), &ranked)
}

fn spots<'p, 'a>(
    pools: &'p [Pool<'a>],
    offers: &Offers,
    fits: impl Fn(&Pool<'a>, &DeviceProfile, Placement) -> bool,
) -> Vec<(&'p Pool<'a>, Spot)> {
    let mut found = Vec::new();
    for (position, profile) in offers {
        let Some(pool) = pools.get(*position) else { continue };
        let free = pool.places(profile).iter().filter(|at| fits(pool, profile, **at));
        found.extend(free.map(|at| (pool, Spot { pool: *position, profile: profile.clone(), placement: *at })));
    }
    found
}

/// A depth-first search for a place for each device, the largest device first.
struct Search<'s> {
    /// The places that a device could have, the best first.
    ranked: &'s dyn Fn(&[Pool], &Offers) -> Vec<Spot>,
    /// How a place that has been chosen counts for the next device.
    chosen_as: Tenure,
    gone: Option<Tenure>,
    tries: u32,
}

impl<'s> Search<'s> {
    fn run(
        pools: &mut [Pool],
        devices: &[Offers],
        chosen_as: Tenure,
        gone: Option<Tenure>,
        ranked: &'s dyn Fn(&[Pool], &Offers) -> Vec<Spot>,
    ) -> Option<Vec<Spot>> {
        let size = |offers: &Offers| offers.first().and_then(|(at, profile)| Some(pools.get(*at)?.share(profile)));
        let mut order: Vec<(usize, &Offers)> = devices.iter().enumerate().collect();
        order.sort_by_cached_key(|(_, offers)| (Reverse(size(offers).map(Share::parts)), *offers));
        let mut found = Self { ranked, chosen_as, gone, tries: 0 }.descend(pools, &order)?;
        found.sort_by_key(|(position, _)| *position);
        Some(found.into_iter().map(|(_, spot)| spot).collect())
    }

    fn descend(&mut self, pools: &mut [Pool], devices: &[(usize, &Offers)]) -> Option<Vec<(usize, Spot)>> {
        let Some(((position, offers), rest)) = devices.split_first() else { return Some(Vec::new()) };
        if !rest.is_empty() && !self.has_room_for_each_profile(pools, devices) {
            return None;
        }
        for spot in (self.ranked)(pools, offers) {
            self.tries += 1;
            if self.tries > MOST_TRIES {
                return None;
            }
            pools.get_mut(spot.pool)?.occupants.push(spot.occupant(self.chosen_as));
            let found = self.descend(pools, rest);
            pools.get_mut(spot.pool)?.occupants.pop();
            if let Some(mut found) = found {
                found.push((*position, spot));
                return Some(found);
            }
        }
        None
    }

    /// A quick test that ends most hopeless branches.
    fn has_room_for_each_profile(&self, pools: &[Pool], devices: &[(usize, &Offers)]) -> bool {
        let gone = self.gone.or(Some(Tenure::Spare));
        devices.chunk_by(|a, b| a.1 == b.1).all(|alike| {
            let offers = alike.iter().take(1).flat_map(|(_, offers)| *offers);
            let room: u32 = offers.filter_map(|(at, profile)| Some(pools.get(*at)?.room(profile, gone))).sum();
            room as usize >= alike.len()
        })
    }
}
