//! `add`, `remove` and `resize`: they change one MIG device, and leave every other where it is.

use super::named_change::{find, place_beside, saved_names, to_save};
use super::proposal::{Basis, Proposal, configured};
use super::target::{ProfileNames, Target, label};
use crate::model::{
    Binding, ComputeInstance, Counts, Fault, FaultKind, Gpu, GpuInstance, GpuRef, InstanceName, ListedInstance, Mig,
    NewDevice, PlacedInstance, ProfileName, Remedy, Request, Step, Want, join,
};
use crate::plan::{self, DeviceUse};
use crate::store::Choice;

/// The proposal that adds a device to the first of the request's GPUs that has room. One with MIG off comes last.
pub fn for_add(
    basis: Basis<'_>,
    request: &Request,
    device: &NewDevice,
    binding: Option<&Binding>,
) -> Result<Proposal, Fault> {
    if let NewDevice::Profile(profile) = device {
        plan::refuse_bare_number(profile, &selected(basis, request), DeviceUse::Create)?;
    }
    let mut gpus = candidates(basis, &request.gpus)?;
    gpus.sort_by_key(|(_, mig)| !mig.enabled);
    let mut unknown = Vec::new();
    for (gpu, mig) in &gpus {
        match add_to(basis, request, (gpu, mig), device, binding.map(|binding| binding.for_gpu(gpu.index))) {
            Ok(Some(proposal)) => return Ok(proposal),
            Ok(None) => {}
            Err(fault) => unknown.push(fault),
        }
    }
    Err(if unknown.len() == gpus.len() { unknown.swap_remove(0) } else { no_room(basis, &gpus, device) })
}

/// The proposal that adds a device to this GPU, or `None` if it has no room.
fn add_to(
    basis: Basis<'_>,
    request: &Request,
    (gpu, mig): (&Gpu, &Mig),
    device: &NewDevice,
    binding: Option<Binding>,
) -> Result<Option<Proposal>, Fault> {
    let profile = plan::profile_to_add(gpu, mig, device)?;
    let has_names = saved_names(basis, gpu)?.is_some() || gpu.names().next().is_some() || binding.is_some();
    let news = format!("{} added", binding.as_ref().map_or(profile.to_string(), |binding| binding.name.clone()));
    let target = if has_names {
        // It gets a GPU instance of its own, because one that is split anew would change a name's devices.
        let new = ListedInstance::of_device(&profile, binding);
        let alone = Want::listed([new.clone()]);
        place_beside(basis, gpu, mig.named(), new)
            .map(|instances| Some(instances.map_or(alone.clone(), |instances| alone.with_instances(instances))))
    } else {
        let want = Want::Devices(one_more(mig, &profile));
        let destroys = |step: &Step| matches!(step, Step::DestroyInstance { .. } | Step::DestroyCompute { .. });
        plan::plan_gpu(gpu, &basis.with_pool(gpu, want.clone()), &[]).map(|plan| match plan.provisional {
            true => Some(want),
            false => (!plan.steps.iter().any(destroys)).then(|| Want::Placed(plan.fixed_outcome())),
        })
    };
    match target {
        Err(fault) if fault.kind == FaultKind::DoesNotFit => Ok(None),
        target => target?.map(|target| propose(basis, request, gpu, target, &news)).transpose(),
    }
}

/// The proposal that gives a name's instance another profile.
pub fn for_resize(basis: Basis<'_>, request: &Request, name: &str, device: &NewDevice) -> Result<Proposal, Fault> {
    let (gpu, mig, old) = find(basis, name)?;
    if let NewDevice::Profile(profile) = device {
        plan::refuse_bare_number(profile, &[gpu], DeviceUse::Create)?;
    }
    let profile = plan::profile_to_add(gpu, mig, device)?;
    let mut others = mig.named();
    others.retain(|instance| instance.start != old.placement.start);
    let new = ListedInstance::of_device(&profile, Some(Binding::new(name)));
    match place_beside(basis, gpu, others, new) {
        Err(fault) if fault.kind == FaultKind::DoesNotFit => {
            let mut rest = mig.clone();
            rest.instances.retain(|instance| instance.id != old.id);
            let message = format!(
                "there is no room for {name} as {profile} beside the other instances of GPU {}. It can be {}. For a \
                 larger profile, remove or shrink another instance, or apply a layout, which may move instances",
                gpu.index,
                join(plan::room(&rest).keys(), ", ")
            );
            Err(Fault::new(FaultKind::DoesNotFit, message).on_gpu(gpu.address))
        }
        placed => propose(basis, request, gpu, Want::listed(placed?.unwrap_or_default()), &format!("{name} resized")),
    }
}

/// The proposal that removes a device, and its GPU instance with it unless that holds others. Of several that
/// match, it takes an idle one if there is any: on the first GPU, at the last place.
pub fn for_remove(basis: Basis<'_>, request: &Request, name: &InstanceName) -> Result<Proposal, Fault> {
    if let InstanceName::Profile(profile) = name {
        plan::refuse_bare_number(profile, &selected(basis, request), DeviceUse::Remove)?;
    }
    if let InstanceName::Name(name) = name {
        let (gpu, mig, at) = find(basis, name)?;
        if !GpuRef::selects(&request.gpus, gpu) {
            return Err(Fault::new(FaultKind::InvalidArgs, format!("{name} is on GPU {}; leave out --gpu", gpu.index)));
        }
        return propose(basis, request, gpu, without(mig, at), &format!("{name} removed"));
    }
    let mut named = request.gpus.clone();
    if let (InstanceName::Uuid(_), []) = (name, &named[..]) {
        let holds = |gpu: &&Gpu| gpu.mig.iter().flat_map(devices).any(|(at, device)| matches(name, at, device));
        named.extend(basis.observation.gpus.iter().filter(holds).map(|gpu| GpuRef::Address(gpu.address)));
    }
    let gpus = candidates(basis, &named)?;
    let all = gpus.iter().flat_map(|(gpu, mig)| devices(mig).rev().map(move |(at, device)| (*gpu, *mig, at, device)));
    let found = all
        .filter(|(.., at, device)| matches(name, at, device))
        .min_by_key(|(.., at, device)| (at.lease.is_some(), at.name.is_some(), at.profile.memory_gb, device.is_held()));
    let bare = gpus.iter().find_map(|(gpu, mig)| {
        let is_meant =
            |at: &&GpuInstance| matches!(name, InstanceName::Profile(it) if it.may_mean(&at.profile, at.profile_id));
        Some((*gpu, *mig, bare_instances(mig).find(is_meant)?))
    });
    if let Some((gpu, mig, at)) = bare.filter(|_| found.is_none()) {
        return propose(basis, request, gpu, without(mig, at), &format!("{} removed", at.profile));
    }
    let Some((gpu, mig, at, device)) = found else {
        let holds = gpus.iter().map(|(gpu, mig)| format!("GPU {} has {}", gpu.index, spell(&mig.devices())));
        let message = format!("there is no {name} to remove: {}", join(holds, "; "));
        return Err(Fault::new(FaultKind::InvalidArgs, message).advise(Remedy::ListGpus));
    };
    if let Some(lease) = &at.lease {
        let fault = Fault::new(FaultKind::InUse, format!("{name} belongs to {lease}")).on_gpu(gpu.address);
        return Err(fault.advise(Remedy::Release { leases: vec![lease.id] }));
    }
    if let (Some(own), InstanceName::Profile(_)) = (&at.name, name) {
        let message = format!("every {name} there has a name; remove one by its name: `migctl remove {own}`");
        return Err(Fault::new(FaultKind::InvalidArgs, message).on_gpu(gpu.address));
    }
    let mut instances = mig.named();
    instances.retain_mut(|instance| {
        if instance.start != at.placement.start {
            return true;
        }
        let Some(own) = instance.compute.iter().position(|width| *width == device.slices) else { return true };
        instance.compute.remove(own);
        !instance.compute.is_empty()
    });
    let profile = at.profile.with_compute(device.slices);
    let mut proposal = propose(basis, request, gpu, Want::listed(instances), &format!("{profile} removed"))?;
    // A layout cannot tell equal devices of one GPU instance apart, and the planner keeps the busy ones.
    let twins = at.compute.iter().filter(|other| other.slices == device.slices && other.id != device.id);
    if matches!(name, InstanceName::Uuid(_)) {
        proposal.spared =
            twins.filter_map(|twin| Some((twin.uuid.clone()?, "a device that stays".to_owned()))).collect();
    }
    let holders = join(gpu.holdings_of(at, device).map(|held| held.holder).filter(|it| it.service().is_none()), ", ");
    if !proposal.spared.is_empty() && !holders.is_empty() {
        let fault = Fault::new(FaultKind::InUse, format!("{name} is in use by {holders}; let that end"));
        return Err(fault.advise(Remedy::ListProcesses).on_gpu(gpu.address));
    }
    Ok(proposal)
}

/// The fixed instances of a GPU, less one.
fn without(mig: &Mig, gone: &GpuInstance) -> Want {
    Want::listed(mig.named().into_iter().filter(|instance| instance.start != gone.placement.start))
}

/// The request's GPUs, whether or not they are migd's to change.
fn selected<'a>(basis: Basis<'a>, request: &Request) -> Vec<&'a Gpu> {
    basis.observation.gpus.iter().filter(|gpu| GpuRef::selects(&request.gpus, gpu)).collect()
}

/// The named GPUs. With none named, those that have MIG on or an idle MIG pool, and are migd's to change.
/// There is at least one.
fn candidates<'a>(basis: Basis<'a>, named: &[GpuRef]) -> Result<Vec<(&'a Gpu, &'a Mig)>, Fault> {
    let Basis { saved, observation, .. } = basis;
    let want = |gpu: &Gpu| basis.saved_want(gpu);
    let refuse = |message: String| Fault::new(FaultKind::InvalidArgs, message).advise(Remedy::ListGpus);
    let find = |device: &GpuRef| {
        let gpu = observation.gpus.iter().find(|gpu| device.matches(gpu));
        let gpu = gpu.ok_or_else(|| refuse(format!("there is no GPU {device} that can be read")))?;
        let place = label(observation, gpu.address);
        if want(gpu) == Some(&Want::Keep) {
            return Err(refuse(format!("{place} is saved with `keep`, so another tool manages its instances")));
        }
        if want(gpu).is_some_and(Want::is_whole_pool) {
            return Err(refuse(format!("{place} is in a pool of whole GPUs; apply a layout to give it instances")));
        }
        if let Some(lease) = &gpu.lease {
            let fault = Fault::new(FaultKind::InUse, format!("all of {place} belongs to {lease}")).on_gpu(gpu.address);
            return Err(fault.advise(Remedy::Release { leases: vec![lease.id] }));
        }
        let lacks_mig = || match gpu.mig_prerequisite() {
            Some(advice) => Fault::new(FaultKind::InvalidArgs, format!("{place} does not support MIG; {advice}")),
            None => refuse(format!("{place} does not support MIG")),
        };
        Ok((gpu, gpu.mig.as_ref().ok_or_else(lacks_mig)?))
    };
    if !named.is_empty() {
        return named.iter().map(find).collect();
    }
    let is_own = |gpu: &Gpu| want(gpu).map_or(saved.is_none(), |want| *want != Want::Keep);
    let with_mig = observation.gpus.iter().filter_map(|gpu| Some((gpu, gpu.mig.as_ref()?)));
    let is_idle_pool = |gpu: &Gpu| gpu.is_off_for_leases && gpu.lease.is_none();
    let gpus: Vec<_> = with_mig.filter(|(gpu, mig)| (mig.enabled || is_idle_pool(gpu)) && is_own(gpu)).collect();
    if gpus.is_empty() {
        return Err(refuse("no GPU that migd manages has MIG on; name one with --gpu".to_owned()));
    }
    Ok(gpus)
}

fn devices(mig: &Mig) -> impl DoubleEndedIterator<Item = (&GpuInstance, &ComputeInstance)> {
    mig.instances.iter().flat_map(|instance| instance.compute.iter().map(move |device| (instance, device)))
}

/// The GPU instances that hold no device, and are no lease's.
fn bare_instances(mig: &Mig) -> impl Iterator<Item = &GpuInstance> {
    mig.instances.iter().filter(|instance| instance.compute.is_empty() && instance.lease.is_none())
}

fn matches(name: &InstanceName, at: &GpuInstance, device: &ComputeInstance) -> bool {
    match name {
        InstanceName::Uuid(uuid) => device.uuid.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(uuid)),
        InstanceName::Name(name) => at.name.as_ref() == Some(name),
        InstanceName::Profile(profile) => {
            profile.may_mean(&at.profile, at.profile_id)
                && profile.inside(&at.profile) == at.profile.with_compute(device.slices)
        }
    }
}

/// The fixed devices of a GPU, with one more of a profile.
fn one_more(mig: &Mig, profile: &ProfileName) -> Counts {
    let mut counts = mig.without_leases().devices();
    *counts.entry(profile.clone()).or_default() += 1;
    counts
}

/// Takes `gpu` to `target`, and saves what it then holds, under the name of that inline layout.
fn propose(basis: Basis<'_>, request: &Request, gpu: &Gpu, mut target: Want, news: &str) -> Result<Proposal, Fault> {
    if basis.saved.is_some_and(|saved| saved.serves_slurm(gpu)) {
        let message =
            format!("GPU {} is split for Slurm's jobs; apply a layout without `slurm-shard` first", gpu.index);
        return Err(Fault::new(FaultKind::InvalidArgs, message));
    }
    let named = saved_names(basis, gpu)?;
    let (instances, mut counts) = match &target {
        Want::Placed(instances) => (instances.clone(), Counts::new()),
        Want::Listed(instances) => (instances.iter().map(|it| it.at(it.start.unwrap_or(0))).collect(), Counts::new()),
        Want::Devices(counts) => (Vec::new(), counts.clone()),
        _ => Default::default(),
    };
    for PlacedInstance { profile, compute, .. } in &instances {
        compute.iter().for_each(|width| *counts.entry(profile.with_compute(*width)).or_default() += 1);
    }
    let mut layout = spell(&counts);
    if let (Want::Listed(listed), Some(named)) = (&target, named) {
        target = named.fixed().with_instances(listed.clone());
    }
    // Counts outlive a swap of the card, but cannot say that a GPU instance is bare.
    let want = match instances.iter().any(|instance| instance.compute.is_empty()) {
        _ if target.has_names() => target.with_instances(to_save(&instances, named)),
        true => target.clone(),
        false => Want::Devices(counts),
    };
    let want = basis.with_pool(gpu, want);
    if want.is_pool() {
        layout += " and a pool";
    }
    let saved = basis.saved.cloned().unwrap_or_default();
    let drift = saved.differences(gpu);
    let mut warnings = Vec::new();
    if request.persist && !drift.is_empty() {
        let place = label(basis.observation, gpu.address);
        warnings.push(format!(
            "{place} differed from its saved layout ({}); migd saves what it holds now",
            drift.join("; ")
        ));
    }
    let mut choice = Choice { configured: configured(basis), ..saved.with_gpu(gpu, &layout, &want) };
    choice.placements.insert(gpu.address, instances);
    let target = basis.with_pool(gpu, target);
    Ok(Proposal {
        name: format!("{layout} ({news})"),
        wants: [(gpu.address, target.clone())].into(),
        targets: [(gpu.address, Target { want: target, hints: Vec::new(), profile_names: ProfileNames::Exact })].into(),
        choice: request.persist.then_some(choice),
        warnings,
        ..Proposal::default()
    })
}

/// Says what would fit on these GPUs, and where else the device would.
fn no_room(basis: Basis<'_>, gpus: &[(&Gpu, &Mig)], device: &NewDevice) -> Fault {
    let mut message = format!("there is no room for {device} beside the instances that exist");
    for (gpu, mig) in gpus {
        let room = plan::room(mig);
        let fitting = join(room.iter().map(|(profile, count)| format!("{count} x {profile}")), ", or ");
        let room = if room.is_empty() { "is full".to_owned() } else { format!("has room for {fitting}") };
        message += &format!("\n  GPU {} {room}", gpu.index);
        let Ok(profile) = plan::profile_to_add(gpu, mig, device) else { continue };
        let counts = one_more(mig, &profile);
        if let Some(GpuInstance { profile: bare, .. }) = bare_instances(mig).next() {
            let remedy = Remedy::Remove { profile: bare.clone() };
            message += &format!(", but its {bare} has no compute instance; first {remedy}");
        } else if mig.leases().next().is_some() {
            message += &format!("; some of it is leased, and {}", Remedy::ListLeases);
        } else if gpu.names().next().is_some() {
            message += "; a layout that lists all the names can make room by moving instances";
        } else if !basis.has_pool(gpu) && plan::plan_gpu(gpu, &Want::Devices(counts.clone()), &[]).is_ok() {
            let remedy = Remedy::Apply { layout: spell(&counts), gpu: gpu.index };
            message += &format!("; to make room by moving instances, {remedy}");
        } else {
            message += "; make room with `migctl remove`";
        }
    }
    let has_room = |gpu: &Gpu, mig: &Mig| {
        let own = plan::profile_to_add(gpu, mig, device).ok().and_then(|profile| mig.resolve(&profile));
        own.is_some_and(|own| plan::room(mig).contains_key(&own.gpu_instance()))
    };
    let others = candidates(basis, &[]).unwrap_or_default().into_iter().filter(|other| !gpus.contains(other));
    let others = others.filter(|(gpu, _)| !basis.saved.is_some_and(|saved| saved.serves_slurm(gpu)));
    let roomy: Vec<u32> = others.filter(|(gpu, mig)| has_room(gpu, mig)).map(|(gpu, _)| gpu.index).collect();
    if !roomy.is_empty() {
        message += &format!("\n  It would fit with `--gpu {}`", join(roomy, ","));
    }
    Fault::new(FaultKind::DoesNotFit, message)
}

/// Devices as an inline layout, the largest first.
fn spell(devices: &Counts) -> String {
    if devices.is_empty() { "no instances".to_owned() } else { plan::spell(devices) }
}
