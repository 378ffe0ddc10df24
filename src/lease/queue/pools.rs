//! The host's pools as the planner needs them: from the last reads, the saved choice and the ledger.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use super::claims::Claims;
use crate::model::{DeviceProfile, FreeDevices, Gpu, Mig, PlacedInstance, ProfileName, Share};
use crate::plan::{Occupant, Offers, Pool, Spot, Tenure};
use crate::store::{Choice, Device, LeaseRecord, Ledger, Spare, Stage};

/// Stands in for the profiles of a GPU that has no MIG.
static NO_MIG: LazyLock<Mig> = LazyLock::new(Mig::default);

/// The GPUs that have a pool, each with what is in it. Both lists are in PCI order.
pub struct Pools<'a> {
    pub gpus: Vec<PoolGpu<'a>>,
    pub pools: Vec<Pool<'a>>,
}

/// A GPU that has a pool.
pub struct PoolGpu<'a> {
    pub gpu: &'a Gpu,
    pub gives_instances: bool,
    pub gives_whole: bool,
    /// Whether it serves Slurm's jobs, and nobody else.
    pub serves_slurm: bool,
    /// Whether its mode is one that its pool may have.
    pub has_right_mode: bool,
    /// Whether its fixed instances are the saved ones too.
    pub is_as_saved: bool,
}

impl<'a> PoolGpu<'a> {
    /// `None` if the GPU has no pool.
    pub fn of(gpu: &'a Gpu, choice: &Choice, ledger: &Ledger) -> Option<Self> {
        let gives_instances = choice.decides(gpu).filter(|(_, want)| want.is_pool())?.1.enabled();
        let mig = mig_of(gpu);
        let has_right_mode = mig.enabled == gives_instances || (!mig.enabled && ledger.mig_off.contains(&gpu.address));
        let fixed = mig.instances.iter().filter(|it| it.lease.is_none()).map(|it| it.placed());
        let is_as_saved = has_right_mode && saved(gpu, choice).iter().map(PlacedInstance::unnamed).eq(fixed);
        Some(Self {
            gpu,
            gives_instances,
            gives_whole: !gives_instances || !mig.mode_needs_reset,
            serves_slurm: choice.serves_slurm(gpu),
            has_right_mode,
            is_as_saved,
        })
    }

    pub fn gives(&self, profile: &DeviceProfile) -> bool {
        if *profile == DeviceProfile::Whole { self.gives_whole } else { self.gives_instances }
    }

    /// Whether a device of this profile takes a change of mode, or all of the GPU.
    pub fn needs_idle_gpu(&self, profile: &DeviceProfile) -> bool {
        *profile == DeviceProfile::Whole || !mig_of(self.gpu).enabled
    }

    /// Whether its profiles are unknown. Drivers before R550 list none while MIG is off.
    pub fn lacks_profiles(&self) -> bool {
        self.gives_instances && mig_of(self.gpu).profiles.is_empty()
    }
}

impl<'a> Pools<'a> {
    pub fn new(
        gpus: &'a [Arc<Gpu>],
        choice: &Choice,
        ledger: &Ledger,
        of_lease: impl Fn(&LeaseRecord) -> Tenure,
        of_spare: impl Fn(&Spare) -> Tenure,
    ) -> Self {
        let gpus: Vec<PoolGpu> = gpus.iter().filter_map(|gpu| PoolGpu::of(gpu, choice, ledger)).collect();
        let pools = gpus.iter().map(|it| Pool::new(mig_of(it.gpu), fixed(mig_of(it.gpu), saved(it.gpu, choice))));
        let mut found = Self { pools: pools.collect(), gpus };
        for lease in &ledger.leases {
            let tenure = of_lease(lease);
            lease.devices.iter().for_each(|device| found.add(device, tenure, lease.serial));
        }
        ledger.spares.iter().for_each(|spare| found.add(&spare.device, of_spare(spare), 0));
        found
    }

    fn add(&mut self, device: &Device, tenure: Tenure, serial: u64) {
        let position = self.gpus.iter().position(|it| it.gpu.address == device.address);
        if let Some(pool) = position.and_then(|position| self.pools.get_mut(position)) {
            pool.occupants.push(Occupant {
                profile: device.profile.clone(),
                placement: device.placement,
                tenure,
                serial,
            });
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &PoolGpu<'a>, &Pool<'a>)> {
        self.gpus.iter().zip(&self.pools).enumerate().map(|(position, (gpu, pool))| (position, gpu, pool))
    }

    /// Keeps these places from every later request.
    pub fn reserve(&mut self, spots: &[Spot]) {
        for spot in spots {
            self.pools.get_mut(spot.pool).into_iter().for_each(|it| it.occupants.push(spot.occupant(Tenure::Reserved)));
        }
    }

    pub fn share(&self, position: usize, profile: &DeviceProfile) -> Share {
        self.pools.get(position).map_or(Share::WHOLE_GPU, |pool| pool.share(profile))
    }

    /// The least share that would serve one device.
    pub fn least_share(&self, offers: &Offers) -> Share {
        offers.iter().map(|(at, profile)| self.share(*at, profile)).min_by_key(|it| it.parts()).unwrap_or_default()
    }

    /// The device that would be made at a place.
    pub fn device(&self, Spot { pool, profile, placement }: Spot) -> Option<Device> {
        let (gpu, share) = (self.gpus.get(pool)?.gpu, self.share(pool, &profile));
        Some(Device {
            address: gpu.address,
            gpu: gpu.index,
            profile,
            placement,
            share,
            stage: Stage::Absent,
            identity: None,
        })
    }

    /// How many devices of each profile fit in the pools that `counts`, once the occupants up to `gone` have left.
    pub fn room(&self, gone: Option<Tenure>, counts: impl Fn(&PoolGpu) -> bool) -> BTreeMap<DeviceProfile, u32> {
        let mut room = BTreeMap::new();
        for (_, gpu, pool) in self.iter().filter(|(_, gpu, _)| counts(gpu)) {
            for profile in pool.profiles().chain([DeviceProfile::Whole]).filter(|profile| gpu.gives(profile)) {
                *room.entry(profile.clone()).or_default() += pool.room(&profile, gone);
            }
        }
        room.retain(|_, count| *count > 0);
        room
    }
}

/// What the pools have free, for the list of leases. `None` if these GPUs have no pool for users.
pub fn free_devices(gpus: &[Arc<Gpu>], choice: &Choice, ledger: &Ledger, claims: &Claims) -> Option<Vec<FreeDevices>> {
    let pools = Pools::new(gpus, choice, ledger, |_| Tenure::Passing, |_| Tenure::Spare);
    let room =
        pools.room(Some(Tenure::Spare), |it| !it.serves_slurm && it.has_right_mode && !claims.closes(it.gpu, choice));
    pools
        .gpus
        .iter()
        .any(|it| !it.serves_slurm)
        .then(|| room.into_iter().map(|(profile, count)| FreeDevices { profile, count }).collect())
}

pub fn mig_of(gpu: &Gpu) -> &Mig {
    gpu.mig.as_ref().unwrap_or(&NO_MIG)
}

fn saved<'c>(gpu: &Gpu, choice: &'c Choice) -> &'c [PlacedInstance] {
    choice.placements.get(&gpu.address).map_or(&[], Vec::as_slice)
}

/// The instances that are no leases, and the places of the saved ones that have gone: a repair needs those.
fn fixed(mig: &Mig, saved: &[PlacedInstance]) -> Vec<Occupant> {
    let occupant = |profile: &ProfileName, placement| Occupant {
        profile: DeviceProfile::Instance(profile.clone()),
        placement,
        tenure: Tenure::Fixed,
        serial: 0,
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
