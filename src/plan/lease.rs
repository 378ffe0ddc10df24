//! Where a lease goes, and which place to keep free for one that has to wait.

use std::collections::BTreeMap;

use super::board::{Board, Load, Shape};
use super::names;
use crate::model::{Fault, LeaseProfile, Mig, Placement, ProfileName};

/// How likely a lease is taken to have ended by the time that its place is needed. Results hardly depend on it.
const ENDS_IN_TIME: f64 = 0.3;

/// How long an occupant will stay.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tenure {
    /// It is no lease.
    Fixed,
    /// A lease with neither a time nor a process to end it.
    OpenEnded,
    Passing,
    /// The place is kept for a waiting request, and may still have leases in it.
    Reserved,
}

/// What takes up a place in a pool.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Occupant {
    pub profile: ProfileName,
    pub placement: Placement,
    pub tenure: Tenure,
    /// When it was granted, if it is a lease.
    pub since_usec: Option<u64>,
}

/// One GPU's pool.
pub struct Pool<'a> {
    board: Board<'a>,
    pub occupants: Vec<Occupant>,
}

/// A place for an instance.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Spot {
    /// The position among the pools.
    pub pool: usize,
    pub profile: ProfileName,
    pub profile_id: u32,
    pub placement: Placement,
}

/// A profile that would serve a request, with the position of the pool that offers it.
pub type Offer = (usize, ProfileName);

impl<'a> Pool<'a> {
    /// A pool with these occupants. Only the profiles of `mig` count, not its instances.
    pub fn new(mig: &'a Mig, occupants: Vec<Occupant>) -> Self {
        Self { board: Board::new(mig), occupants }
    }

    /// This GPU's own name for what a request asks for.
    pub fn profile(&self, wanted: &LeaseProfile) -> Result<ProfileName, Fault> {
        let shape = match wanted {
            LeaseProfile::Named(name) => names::shape(&self.board, name),
            LeaseProfile::Memory(size) => names::shape_of_size(&self.board, *size),
        };
        Ok(shape?.name.clone())
    }

    /// The profiles of which one more fits now.
    pub fn fitting(&self) -> Vec<ProfileName> {
        self.profiles_where(|shape, at| self.fits_now(shape, at))
    }

    /// The profiles of which one would fit if every lease ended.
    pub fn possible(&self) -> Vec<ProfileName> {
        self.profiles_where(|shape, at| self.fits_beside(shape, at, |other| other.tenure == Tenure::Fixed))
    }

    fn profiles_where(&self, fits: impl Fn(&Shape, Placement) -> bool) -> Vec<ProfileName> {
        let shapes = self.board.shapes.iter().filter(|shape| shape.placements.iter().any(|at| fits(shape, *at)));
        shapes.map(|shape| shape.name.clone()).collect()
    }

    fn plain_shapes(&self) -> impl Iterator<Item = &Shape<'a>> {
        self.board.shapes.iter().filter(|shape| shape.name.suffix.is_empty())
    }

    fn places(&self, profile: &ProfileName) -> impl Iterator<Item = (&Shape<'a>, Placement)> {
        let shape = self.board.shapes.iter().find(|shape| shape.name == profile);
        shape.into_iter().flat_map(|shape| shape.placements.iter().map(move |at| (shape, *at)))
    }

    /// Whether one more instance can be made at a place. It has to fit beside what is there, and also beside the
    /// reserved instances once those have replaced the leases in their way.
    fn fits_now(&self, shape: &Shape, at: Placement) -> bool {
        let reserved = || self.occupants.iter().filter(|other| other.tenure == Tenure::Reserved);
        let stays = |other: &Occupant| {
            other.tenure == Tenure::Reserved || !reserved().any(|kept| kept.placement.overlaps(&other.placement))
        };
        self.fits_beside(shape, at, |other| other.tenure != Tenure::Reserved) && self.fits_beside(shape, at, stays)
    }

    fn fits_beside(&self, shape: &Shape, at: Placement, counts: impl Fn(&Occupant) -> bool) -> bool {
        let others = || self.occupants.iter().filter(|other| counts(other));
        let load = others().fold(Load::default(), |load, it| self.board.occupy(load, &it.profile, it.placement));
        others().filter(|other| other.profile == *shape.name).count() < shape.limit
            && self.board.add(load, shape, at).is_some()
    }

    /// The chance that a place is free when it is needed.
    fn chance(&self, at: Placement) -> f64 {
        let in_the_way = self.occupants.iter().filter(|other| other.placement.overlaps(&at));
        in_the_way.map(|other| if other.tenure == Tenure::Fixed { 0.0 } else { ENDS_IN_TIME }).product()
    }

    /// What a lease at `at` costs later requests: for each profile, the share of the host's room that it takes away,
    /// weighted by that profile's size.
    fn cost(&self, at: Placement, room: &BTreeMap<&ProfileName, f64>) -> f64 {
        let loss = |shape: &Shape| {
            let hit = shape.placements.iter().filter(|place| place.overlaps(&at));
            let lost: f64 = hit.map(|place| self.chance(*place) * (1.0 - ENDS_IN_TIME)).sum();
            let before = 1.0 + room.get(shape.name).unwrap_or(&0.0);
            f64::from(shape.size) * (before / (before - lost)).ln()
        };
        self.plain_shapes().map(loss).sum()
    }
}

/// The free place that costs later requests least. Among equals it is the first.
pub fn place_lease(pools: &[Pool], offers: &[Offer]) -> Option<Spot> {
    let mut room: BTreeMap<&ProfileName, f64> = BTreeMap::new();
    for (pool, shape) in pools.iter().flat_map(|pool| pool.plain_shapes().map(move |shape| (pool, shape))) {
        *room.entry(shape.name).or_default() += shape.placements.iter().map(|at| pool.chance(*at)).sum::<f64>();
    }
    let costed = spots(pools, offers, Pool::fits_now).map(|(pool, spot)| (pool.cost(spot.placement, &room), spot));
    // Rounded, so that the order of a sum cannot break a tie.
    costed.min_by_key(|(cost, _)| (cost * 1e9).round() as u64).map(|(_, spot)| spot)
}

/// The places that would serve a request once their leases have ended, the likeliest to fall free first.
///
/// Places with a lease granted after `asked_usec` come last. Otherwise the first place would move to one that newcomers
/// have entered whenever that holds fewer leases, and the request would wait for them too.
pub fn places_to_reserve(pools: &[Pool], offers: &[Offer], asked_usec: u64) -> Vec<Spot> {
    let lasts = |other: &Occupant| matches!(other.tenure, Tenure::Fixed | Tenure::Reserved);
    let mut found: Vec<_> = spots(pools, offers, |pool, shape, at| pool.fits_beside(shape, at, lasts)).collect();
    found.sort_by_cached_key(|(pool, spot)| {
        let in_the_way = || pool.occupants.iter().filter(|other| other.placement.overlaps(&spot.placement));
        let has_newcomer = in_the_way().any(|other| other.since_usec > Some(asked_usec));
        (has_newcomer, in_the_way().any(|other| other.tenure == Tenure::OpenEnded), in_the_way().count())
    });
    found.into_iter().map(|(_, spot)| spot).collect()
}

fn spots<'p, 'a>(
    pools: &'p [Pool<'a>],
    offers: &'p [Offer],
    fits: impl Fn(&Pool<'a>, &Shape, Placement) -> bool + Copy,
) -> impl Iterator<Item = (&'p Pool<'a>, Spot)> {
    let offered = offers.iter().filter_map(|(position, profile)| Some((*position, pools.get(*position)?, profile)));
    offered.flat_map(move |(position, pool, profile)| {
        pool.places(profile).filter(move |(shape, at)| fits(pool, shape, *at)).map(move |(shape, placement)| {
            (pool, Spot { pool: position, profile: profile.clone(), profile_id: shape.id, placement })
        })
    })
}
