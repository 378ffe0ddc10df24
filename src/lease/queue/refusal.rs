//! Which pools could serve a request, and what would work where none does.

use std::collections::BTreeMap;

use super::pools::{PoolGpu, Pools};
use crate::model::{DeviceProfile, Fault, FaultKind, Gpu, GpuRef, LeaseProfile, Remedy, Share, join};
use crate::plan::{self, DeviceUse, Offers, Tenure, refuse_bare_number};
use crate::store::Waiter;

/// The last tenure that leaves a pool by itself, in time.
const EVERY_LEASE: Tenure = Tenure::Reserved;

pub fn no_pool() -> Fault {
    let message = "this host has no pool to lease from; an administrator makes one with `migctl apply all-on-demand`";
    Fault::new(FaultKind::NoPool, message)
}

pub fn removed(by: &str) -> Fault {
    let message = format!("{} has removed this request from the queue; ask again to join it anew", by.escape_debug());
    Fault::new(FaultKind::Cancelled, message)
}

/// For each device of a request, the pools that could hold it if every lease ended. The error says why the request
/// could never be served.
pub fn offers(pools: &mut Pools<'_>, request: &Waiter) -> Result<Vec<Offers>, Fault> {
    if pools.gpus.is_empty() {
        return Err(no_pool());
    }
    if let Some(device) = request.gpus.iter().find(|device| !pools.gpus.iter().any(|it| device.matches(it.gpu))) {
        let pooled = join(pools.gpus.iter().map(|it| it.gpu.index), ",");
        let message = format!("there is no pool on GPU {device}; leave out --gpu, or choose from --gpu {pooled}");
        return Err(Fault::new(FaultKind::NoPool, message));
    }
    if !pools.gpus.iter().any(|it| may_use(request, it)) {
        let message = match request.job {
            Some(_) => "no such pool serves Slurm's jobs; add `slurm-shard: 1g` or another size to its layout",
            None => "only Slurm gives out these GPUs; ask it, as in `srun --gres=shard:1 COMMAND`",
        };
        return Err(Fault::new(FaultKind::NoPool, message));
    }
    let mut all = Vec::new();
    for alike in request.demand.devices().chunk_by(LeaseProfile::eq) {
        let Some(wanted) = alike.first() else { continue };
        all.extend(std::iter::repeat_n(offers_of(pools, wanted, request)?, alike.len()));
    }
    if all.len() > 1 && plan::place_after(&mut pools.pools, &all, EVERY_LEASE, u64::MAX).is_none() {
        let room = pools.room(Some(EVERY_LEASE), |it| may_use(request, it));
        let most = join(room.iter().map(|(profile, count)| format!("{profile}:{count}")), ", ");
        let message = format!("the pools cannot hold {} even when they are empty", request.demand);
        return Err(Fault::new(FaultKind::DoesNotFit, message).and(format!("The most of one profile is {most}")));
    }
    Ok(all)
}

fn offers_of(pools: &Pools<'_>, wanted: &LeaseProfile, request: &Waiter) -> Result<Offers, Fault> {
    if let LeaseProfile::Named(profile) = wanted {
        refuse_bare_number(profile, &Vec::from_iter(pools.gpus.iter().map(|it| it.gpu)), DeviceUse::Lease)?;
    }
    let is_whole = *wanted == LeaseProfile::Whole;
    let (mut offers, mut cause) = (Vec::new(), None);
    let named = pools.iter().filter(|(_, it, _)| may_use(request, it));
    for (position, PoolGpu { gpu, .. }, pool) in
        named.filter(|(_, it, _)| if is_whole { it.gives_whole } else { it.gives_instances })
    {
        match pool.profile(wanted) {
            Ok(profile) if pool.room(&profile, Some(EVERY_LEASE)) > 0 => offers.push((position, profile)),
            Ok(_) => cause = Some("it does not fit beside the instances that are not leased".to_owned()),
            Err(fault) => _ = cause.get_or_insert(format!("GPU {} ({}): {fault}", gpu.index, gpu.name)),
        }
    }
    if !offers.is_empty() {
        return Ok(offers);
    }
    let cause = cause.unwrap_or_else(|| match is_whole {
        true => "these GPUs need a reset to turn MIG off; ask for the largest instance, such as 7g, or have an \
                 administrator make a pool of whole GPUs with `on-demand: true` and `mig-enabled: false`"
            .to_owned(),
        false => "these pools have MIG off, and give only whole GPUs".to_owned(),
    });
    let advice = match spell(&pools.room(Some(EVERY_LEASE), |it| may_use(request, it))) {
        Some(possible) => format!("A lease can be {possible}"),
        None => "Those leave no room at all; apply a layout with fewer of them".to_owned(),
    };
    Err(Fault::new(FaultKind::DoesNotFit, format!("no pool can hold {wanted}: {cause}")).and(advice))
}

/// What a request that may not wait any longer could do.
pub fn wait_advice(request: &Waiter) -> &'static str {
    match request.until_usec.is_none_or(|until| until > request.since_usec) {
        true => "use a longer --wait, or --wait forever",
        false => "use --wait 10m, or --wait forever, to queue",
    }
}

pub fn claimed(request: &Waiter, gpus: &[u32], is_maintenance: bool) -> Fault {
    let gpus = join(gpus, ",");
    let cause =
        if is_maintenance { format!("GPU {gpus} is in maintenance") } else { format!("a job is changing GPU {gpus}") };
    Fault::new(FaultKind::Busy, format!("{cause}; {}", wait_advice(request)))
}

pub fn wrong_mode(gpu: &PoolGpu) -> Fault {
    let mode = if gpu.gives_instances { "off" } else { "on" };
    Fault::new(FaultKind::NoRoom, format!("MIG is {mode} on GPU {}", gpu.gpu.index)).advise(Remedy::Reapply)
}

/// The refusal of a request that found no room. `ahead` counts the requests that wait already.
pub fn no_room(pools: &Pools<'_>, request: &Waiter, ahead: usize, is_open: impl Fn(&PoolGpu) -> bool) -> Fault {
    let queue = match ahead {
        0 => String::new(),
        1 => ", and one other request waits".to_owned(),
        _ => format!(", and {ahead} other requests wait"),
    };
    let message = format!("there is no room for {} now{queue}; {}", request.demand, wait_advice(request));
    let fault = Fault::new(FaultKind::NoRoom, message);
    let fault = match spell(&pools.room(None, |it| is_open(it) && may_use(request, it))) {
        Some(fitting) => fault.and(format!("What fits now: {fitting}")),
        None => fault.and("Nothing fits there now; `migctl leases` shows who holds what"),
    };
    let [wanted] = request.demand.devices() else { return fault };
    let others = pools.iter().filter(|(_, it, pool)| {
        let has_room = pool.profile(wanted).is_ok_and(|profile| it.gives(&profile) && pool.room(&profile, None) > 0);
        has_room && is_open(it) && is_for(request, it) && !may_use(request, it)
    });
    match join(others.map(|(_, it, _)| it.gpu.index), ",").as_str() {
        "" => fault,
        roomy => fault.and(format!("It would fit with `--gpu {roomy}`")),
    }
}

/// The refusal of a request that takes `needed`, by a user who holds `held` and may hold `limit` sevenths of a GPU.
pub fn over_quota(request: &Waiter, needed: Share, held: Share, limit: u32) -> Fault {
    let (demand, user) = (&request.demand, request.owner.user.escape_debug());
    let quota = format!("the quota of {limit} slices (leases.max-slices-per-user), where a GPU has 7");
    let message = match needed.sevenths() {
        slices if slices > limit => {
            format!(
                "{demand} takes {slices} slices, and is over {quota}; ask for less, or ask an administrator for more"
            )
        }
        _ => format!(
            "{user} holds {}, and with {demand} would hold {}, which is over {quota}; release a lease, or {}",
            held.sevenths(),
            (held + needed).sevenths(),
            wait_advice(request),
        ),
    };
    Fault::new(FaultKind::OverQuota, message)
}

/// Whether a pool is of the kind that serves this request.
fn is_for(request: &Waiter, pool: &PoolGpu) -> bool {
    pool.serves_slurm == request.job.is_some()
}

fn may_use(request: &Waiter, pool: &PoolGpu) -> bool {
    is_for(request, pool) && is_named(&request.gpus, pool.gpu)
}

pub fn is_named(gpus: &[GpuRef], gpu: &Gpu) -> bool {
    gpus.is_empty() || gpus.iter().any(|device| device.matches(gpu))
}

fn spell(room: &BTreeMap<DeviceProfile, u32>) -> Option<String> {
    (!room.is_empty()).then(|| join(room.keys(), ", "))
}
