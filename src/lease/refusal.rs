//! Which pools could serve a request, and what would work where none does.

use std::collections::BTreeSet;

use super::pools::Pools;
use super::site::Claimed;
use crate::model::{Fault, FaultKind, Gpu, GpuRef, LeaseProfile, ProfileName, Remedy, join};
use crate::plan::{DeviceUse, Offer, Pool, refuse_bare_number};
use crate::store::Waiter;

pub fn no_pool() -> Fault {
    let message = "this host has no pool to lease from; an administrator makes one with `migctl apply all-on-demand`";
    Fault::new(FaultKind::NoPool, message)
}

/// The pools that could hold a request if every lease ended. The error says why none ever could.
pub fn offers(pools: &Pools<'_>, request: &Waiter) -> Result<Vec<Offer>, Fault> {
    let Waiter { profile: wanted, gpus, .. } = request;
    if pools.gpus.is_empty() {
        return Err(no_pool());
    }
    if let LeaseProfile::Named(profile) = wanted {
        refuse_bare_number(profile, &pools.gpus, DeviceUse::Create)?;
    }
    if let Some(device) = gpus.iter().find(|device| !pools.gpus.iter().any(|gpu| device.matches(gpu))) {
        let pooled = join(pools.gpus.iter().map(|gpu| gpu.index), ",");
        let message = format!("there is no pool on GPU {device}; leave out --gpu, or choose from --gpu {pooled}");
        return Err(Fault::new(FaultKind::NoPool, message));
    }
    let named = || pools.iter().filter(|(_, gpu, _)| is_named(gpus, gpu));
    if let Some((_, gpu, _)) = named().next().filter(|_| !named().any(|(_, gpu, _)| has_mig_on(gpu))) {
        return Err(Fault::new(FaultKind::NoRoom, format!("MIG is off on GPU {}", gpu.index)).advise(Remedy::Reapply));
    }
    let (mut offers, mut refusal, mut is_offered) = (Vec::new(), None, false);
    for (position, gpu, pool) in named().filter(|(_, gpu, _)| has_mig_on(gpu)) {
        match pool.profile(wanted) {
            Ok(profile) if pool.possible().contains(&profile) => offers.push((position, profile)),
            Ok(_) => is_offered = true,
            Err(fault) => _ = refusal.get_or_insert(fault.within(format_args!("GPU {} ({})", gpu.index, gpu.name))),
        }
    }
    if !offers.is_empty() {
        return Ok(offers);
    }
    let cause = match refusal.filter(|_| !is_offered) {
        Some(fault) => fault.message,
        None => "it does not fit beside the instances that are not leased".to_owned(),
    };
    let advice = match spell(named().flat_map(|(.., pool)| pool.possible())) {
        Some(possible) => format!("A lease can be {possible}"),
        None => "Those leave no room at all; apply a layout with fewer of them".to_owned(),
    };
    Err(Fault::new(FaultKind::DoesNotFit, format!("no pool can hold {wanted}: {cause}")).and(advice))
}

/// The refusal of a request that has to wait and may not. `ahead` counts the requests that wait already.
pub fn no_room(pools: &Pools<'_>, offers: &[Offer], claimed: &Claimed, request: &Waiter, ahead: usize) -> Fault {
    let has_waited = request.until_usec > request.since_usec;
    let wait = if has_waited { "a longer --wait would wait on" } else { "--wait 10m would wait for it" };
    let is_claimed = |(position, _): &Offer| pools.gpus.get(*position).is_some_and(|gpu| claimed.contains(gpu.address));
    if offers.iter().all(is_claimed) {
        return Fault::new(
            FaultKind::Busy,
            format!("a job or maintenance has the GPUs that could hold {}; {wait}", request.profile),
        );
    }
    let open = pools.iter().filter(|(_, gpu, _)| is_named(&request.gpus, gpu) && has_mig_on(gpu));
    let fitting =
        spell(open.filter(|(_, gpu, _)| !claimed.contains(gpu.address)).flat_map(|(.., pool)| pool.fitting()));
    let queue = match ahead {
        0 => String::new(),
        1 => ", and one request waits ahead of this".to_owned(),
        _ => format!(", and {ahead} requests wait ahead of this"),
    };
    let fault = Fault::new(FaultKind::NoRoom, format!("there is no room for {} now{queue}; {wait}", request.profile));
    let fault = match fitting {
        Some(fitting) => fault.and(format!("What fits now: {fitting}")),
        None => fault.and("Nothing fits there now; `migctl leases` shows who holds what"),
    };
    let has_room = |pool: &Pool| pool.profile(&request.profile).is_ok_and(|it| pool.fitting().contains(&it));
    let others =
        pools.iter().filter(|(_, gpu, pool)| !is_named(&request.gpus, gpu) && has_mig_on(gpu) && has_room(pool));
    match join(others.map(|(_, gpu, _)| gpu.index), ",").as_str() {
        "" => fault,
        roomy => fault.and(format!("It would fit with `--gpu {roomy}`")),
    }
}

pub fn over_quota(request: &Waiter, needed: u32, used: u32, limit: u32) -> Fault {
    let advice = match limit.saturating_sub(used) {
        0 => "release a lease first".to_owned(),
        left => format!("up to {left}g would fit"),
    };
    let Waiter { profile, user, .. } = request;
    let message = format!(
        "{profile} is over the quota: it takes {needed} of a user's {limit} compute slices \
         (leases.max-slices-per-user), and {user} holds or waits for {used}; {advice}"
    );
    Fault::new(FaultKind::OverQuota, message)
}

fn is_named(gpus: &[GpuRef], gpu: &Gpu) -> bool {
    gpus.is_empty() || gpus.iter().any(|device| device.matches(gpu))
}

fn has_mig_on(gpu: &Gpu) -> bool {
    gpu.mig.as_ref().is_some_and(|mig| mig.enabled)
}

fn spell(profiles: impl Iterator<Item = ProfileName>) -> Option<String> {
    let profiles: BTreeSet<ProfileName> = profiles.collect();
    (!profiles.is_empty()).then(|| join(profiles, ", "))
}
