//! The host's pools as the planner needs them: from the inventory, the saved choice and the ledger.

use std::sync::Arc;

use crate::model::{Gpu, Mig, PciAddress, PlacedInstance, ProfileName};
use crate::plan::{Occupant, Pool, Spot, Tenure};
use crate::store::{Choice, LeaseRecord, Ledger};

/// A place that is kept for a waiting request.
pub type Reservation = (PciAddress, Occupant);

/// The GPUs that have a pool, each with what is in it. Both lists are in PCI order.
pub struct Pools<'a> {
    pub gpus: Vec<&'a Gpu>,
    pub pools: Vec<Pool<'a>>,
    /// Whether some GPU was not as the saved choice has it. Another read may show more room.
    pub is_doubtful: bool,
}

impl<'a> Pools<'a> {
    pub fn new(inventory: &'a [Arc<Gpu>], choice: &Choice, ledger: &Ledger, reserved: &[Reservation]) -> Self {
        let is_unseen = |address: &PciAddress| inventory.iter().all(|gpu| gpu.address != *address);
        let is_doubtful = inventory.is_empty() || choice.placements.keys().any(is_unseen);
        let mut found = Self { gpus: Vec::new(), pools: Vec::new(), is_doubtful };
        for (gpu, mig) in
            inventory.iter().filter(|gpu| choice.has_pool(gpu)).filter_map(|it| Some((it, it.mig.as_ref()?)))
        {
            let saved = choice.placements.get(&gpu.address).map_or(&[][..], Vec::as_slice);
            found.is_doubtful |=
                !mig.enabled || !saved.iter().map(PlacedInstance::unnamed).eq(mig.without_leases().placed());
            let mut occupants = fixed(mig, saved);
            occupants.extend(ledger.leases.iter().filter(|lease| lease.terms.address == gpu.address).map(leased));
            occupants.extend(reserved.iter().filter(|(at, _)| *at == gpu.address).map(|(_, kept)| kept.clone()));
            found.gpus.push(gpu);
            found.pools.push(Pool::new(mig, occupants));
        }
        found
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &'a Gpu, &Pool<'a>)> {
        self.gpus.iter().zip(&self.pools).enumerate().map(|(position, (gpu, pool))| (position, *gpu, pool))
    }

    pub fn reservation(&self, spot: Spot) -> Option<Reservation> {
        let occupant =
            Occupant { profile: spot.profile, placement: spot.placement, tenure: Tenure::Reserved, since_usec: None };
        Some((self.gpus.get(spot.pool)?.address, occupant))
    }
}

/// The instances that are no leases, and the places of the saved ones that have gone: a repair needs those.
fn fixed(mig: &Mig, saved: &[PlacedInstance]) -> Vec<Occupant> {
    let occupant = |profile: &ProfileName, placement| Occupant {
        profile: profile.clone(),
        placement,
        tenure: Tenure::Fixed,
        since_usec: None,
    };
    let present = mig.instances.iter().filter(|instance| instance.lease.is_none());
    let mut occupants: Vec<Occupant> = present.map(|it| occupant(&it.profile, it.placement)).collect();
    for instance in saved {
        let name = mig.renamed(&instance.profile).unwrap_or_else(|| instance.profile.clone());
        let places = mig.profiles.iter().filter(|offer| offer.name == name).flat_map(|offer| &offer.placements);
        let saved = places.filter(|at| at.start == instance.start).map(|at| occupant(&name, *at));
        let gone: Vec<Occupant> = saved.filter(|saved| !occupants.contains(saved)).collect();
        occupants.extend(gone);
    }
    occupants
}

fn leased(lease: &LeaseRecord) -> Occupant {
    let has_end = lease.process.is_some() || lease.terms.expires_usec.is_some();
    let tenure = if has_end { Tenure::Passing } else { Tenure::OpenEnded };
    Occupant {
        profile: lease.terms.profile.clone(),
        placement: lease.terms.placement,
        tenure,
        since_usec: Some(lease.terms.since_usec),
    }
}
