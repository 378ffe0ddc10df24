//! The simulated machine in the model's terms. Each function gives `None` where a test has set unreadable text.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::machine::{self, BOARDS, Machine, Profile};
use crate::gpu::Measurements;
use crate::gpu::policy::{self, ComputeOffer};
use crate::model::{ComputeInstance, ComputeProfile, Figures, Gpu, GpuInstance, GpuProfile, Mig, Placement, Process};

pub fn gpu(machine: &Machine, gpu: &machine::Gpu, index: u32) -> Option<Gpu> {
    Some(Gpu {
        index,
        address: gpu.address.parse().ok()?,
        uuid: gpu.uuid.clone(),
        name: gpu.name.clone(),
        device_id: gpu.device_id,
        subsystem_id: gpu.subsystem_id,
        minor: Some(gpu.minor),
        memory_mib: gpu.memory_mib,
        persistence: Some(gpu.persistence),
        virtualized: gpu.passthrough.is_some(),
        mig: if gpu.has_mig() { Some(mig(machine, gpu)?) } else { None },
        users: users(machine, gpu, None),
        allocated_to: Vec::new(),
        instance_name: None,
        lease: None,
        is_off_for_leases: false,
    })
}

pub fn offers(machine: &Machine, profiles: Vec<machine::ComputeProfile>) -> Vec<ComputeOffer> {
    let offer = |machine::ComputeProfile { id, slices, max_instances, sms, placements }| {
        let listed: Vec<_> = if machine.host.lists_compute_placements() { placements } else { Vec::new() };
        let placements = listed.into_iter().map(placement).collect();
        ComputeOffer { id, profile: ComputeProfile { index: id, slices, max_instances, sms, placements } }
    };
    profiles.into_iter().map(offer).collect()
}

pub fn measurements(machine: &Machine, gpu: &machine::Gpu) -> Measurements {
    let measure = |id: Option<u32>| {
        let load = machine.load(gpu, id);
        let rate = |percent: u32| machine.can_sample(gpu, id).then_some(percent.into());
        let figures = Figures {
            memory_used_mib: (gpu.memory_mib > 0).then_some(load.memory_mib),
            sm_percent: rate(load.sm),
            tensor_percent: rate(load.tensor),
            bandwidth_percent: rate(load.bandwidth),
        };
        (id, figures)
    };
    let ids = gpu.instances.iter().filter(|instance| !instance.compute.is_empty()).map(|instance| Some(instance.id));
    ids.chain((!gpu.enabled).then_some(None)).collect::<BTreeSet<_>>().into_iter().map(measure).collect()
}

fn placement((start, size): (u32, u32)) -> Placement {
    Placement { start, size }
}

fn mig(machine: &Machine, gpu: &machine::Gpu) -> Option<Mig> {
    // Parsed once, because random histories read a GPU millions of times.
    static BUILT_IN: LazyLock<Vec<Option<Vec<GpuProfile>>>> =
        LazyLock::new(|| BOARDS.iter().map(|board| profiles(&board.profiles)).collect());
    let profiles = match machine.listed(gpu) {
        [] => Vec::new(),
        table if gpu.profiles.is_some() => profiles(table)?,
        _ => BUILT_IN.get(BOARDS.iter().position(|board| board.key == gpu.board)?)?.clone()?,
    };
    let instances = gpu.instances.iter().map(|it| instance(machine, gpu, it, &profiles)).collect::<Option<_>>()?;
    Some(Mig { enabled: gpu.enabled, pending: gpu.pending, mode_needs_reset: gpu.is_ampere(), profiles, instances })
}

fn profiles(table: &[Profile]) -> Option<Vec<GpuProfile>> {
    let convert = |profile: &Profile| {
        Some(GpuProfile {
            name: profile.name.parse().ok()?,
            id: profile.id,
            index: profile.index,
            max_instances: profile.max_instances,
            memory_mib: profile.memory_mib,
            sms: profile.sms,
            decoders: profile.decoders,
            encoders: profile.encoders,
            jpeg: profile.jpeg,
            ofa: profile.ofa,
            placements: profile.placements().map(placement).collect(),
        })
    };
    let mut profiles: Vec<GpuProfile> = table.iter().map(convert).collect::<Option<_>>()?;
    profiles.sort_by(|a, b| a.name.cmp(&b.name));
    Some(profiles)
}

fn instance(
    machine: &Machine,
    gpu: &machine::Gpu,
    instance: &machine::Instance,
    profiles: &[GpuProfile],
) -> Option<GpuInstance> {
    let profile = profiles.iter().find(|profile| profile.id == instance.profile_id)?;
    let offered = if profile.name.slices > 1 { gpu.compute_profiles(instance.id).ok()? } else { Vec::new() };
    let compute_profiles = policy::compute_profiles(&profile.name, &offers(machine, offered));
    let compute = instance.compute.iter().map(|compute| ComputeInstance {
        id: compute.id,
        profile_index: compute.profile_id,
        slices: compute.slices,
        sms: compute.sms,
        placement: policy::compute_placement(&compute_profiles, compute.placement.map(placement)),
        uuid: Some(gpu.mig_uuid(instance.id, compute.id)),
        cap_minor: machine::Gpu::cap_minor(gpu.minor, instance.id, Some(compute.id)),
        users: users(machine, gpu, Some((instance.id, compute.id))),
        allocated_to: Vec::new(),
    });
    Some(GpuInstance {
        lease: None,
        name: None,
        id: instance.id,
        profile: profile.name.clone(),
        profile_id: profile.id,
        placement: Placement { start: instance.start, size: instance.size },
        memory_mib: profile.memory_mib,
        cap_minor: machine::Gpu::cap_minor(gpu.minor, instance.id, None),
        compute: compute.collect(),
        compute_profiles,
    })
}

fn users(machine: &Machine, gpu: &machine::Gpu, on: Option<(u32, u32)>) -> Vec<Process> {
    let here = machine.users.iter().filter(|user| user.slot == gpu.slot && user.on == on && user.kind.is_listed());
    let mut pids: Vec<u32> = here.map(|user| user.pid).collect();
    pids.sort_unstable();
    pids.dedup();
    pids.into_iter().map(Process::new).collect()
}
