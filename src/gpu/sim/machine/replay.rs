//! Builds the host in a report. Its tables and instances are taken as they are, whether or not the rules allow them.

use std::collections::BTreeSet;
use std::path::Path;

use super::boards::{BOARDS, Board, ComputeProfile, MAX_GPUS, Profile};
use super::gpu::{AMPERE, HOPPER};
use super::report::{self, Placement, damaged};
use super::{Compute, Gpu, Instance, Machine, Passthrough};

/// The longest list in a report. NVML's lists have no capacity, so a longer one would overrun a caller's array.
const MAX_LISTED: usize = 64;

impl Machine {
    pub(super) fn replay(&mut self, path: &Path) -> Result<(), String> {
        let read = report::read(path).and_then(|driver| {
            self.build(&driver)?;
            serde_json::to_string(&driver).map_err(damaged)
        });
        let text = read.map_err(|cause| format!("cannot replay {}: {cause}", path.display()))?;
        // FNV-1a. A stored machine is kept for as long as the report describes the same host.
        let hash = text
            .bytes()
            .fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
        self.boards = vec![format!("@{hash:016x}")];
        Ok(())
    }

    fn build(&mut self, driver: &report::Driver) -> Result<(), String> {
        let count = driver.gpus.len() + driver.lost.len();
        if count > MAX_GPUS {
            return Err(damaged(format!("it lists more than {MAX_GPUS} GPUs")));
        }
        let indexes: BTreeSet<u32> =
            driver.gpus.iter().map(|it| it.index).chain(driver.lost.iter().map(|it| it.index)).collect();
        if !indexes.into_iter().eq(0..count as u32) {
            return Err(damaged("its GPUs are not numbered from 0 without a gap"));
        }
        self.host.version.clone_from(&driver.driver_version);
        for reported in &driver.gpus {
            self.gpus.push(gpu(reported).map_err(|cause| format!("GPU {}: {cause}", reported.index))?);
        }
        for lost in &driver.lost {
            // No bus has this domain.
            let address = lost.address.clone().unwrap_or_else(|| format!("ffff:{:02x}:00.0", lost.index));
            self.gpus.push(Gpu { address, lost: true, ..Gpu::new(lost.index, &Board::default()) });
        }
        self.gpus.sort_by_key(|gpu| gpu.slot);
        match self.gpus.iter().find(|gpu| !is_address(&gpu.address)) {
            Some(gpu) => Err(damaged(format!("{:?} is not a PCI address", gpu.address))),
            None if !are_distinct(self.gpus.iter().map(|gpu| &gpu.address)) => {
                Err(damaged("two GPUs have one address"))
            }
            None => Ok(()),
        }
    }
}

fn gpu(reported: &report::Gpu) -> Result<Gpu, String> {
    let known =
        BOARDS.iter().find(|board| (board.device_id, board.memory_mib) == (reported.device_id, reported.memory_mib));
    let known = known.or_else(|| BOARDS.iter().find(|board| board.device_id == reported.device_id));
    let later = known.map_or(HOPPER, |board| board.architecture).max(HOPPER);
    let board = Board {
        name: reported.name.clone(),
        device_id: reported.device_id,
        memory_mib: reported.memory_mib,
        architecture: if reported.mig.as_ref().is_some_and(|mig| mig.mode_needs_reset) { AMPERE } else { later },
        ..Board::default()
    };
    let mut gpu = Gpu::new(reported.index, &board);
    gpu.address.clone_from(&reported.address);
    gpu.subsystem_id = reported.subsystem_id;
    gpu.minor = reported.minor.unwrap_or(gpu.minor);
    gpu.persistence = reported.persistence.unwrap_or(true);
    gpu.passthrough = reported.virtualized.then(Passthrough::default);
    // A report that is not `--full` has a label here, and the GPU keeps its made-up UUID.
    let is_uuid = |text: &&String| text.len() == gpu.uuid.len() && text.starts_with("GPU-");
    gpu.uuid = reported.uuid.as_ref().filter(is_uuid).unwrap_or(&gpu.uuid).clone();
    let Some(mig) = &reported.mig else { return Ok(gpu) };

    gpu.enabled = mig.enabled;
    gpu.pending = mig.pending;
    let table = match known.filter(|board| !board.profiles.is_empty()) {
        _ if !mig.profiles.is_empty() => mig.profiles.iter().map(profile).collect::<Result<_, _>>()?,
        Some(board) => board.profiles.clone(),
        None => return Err("its driver listed no profiles; turn MIG on, and write another report".to_owned()),
    };
    if table.len().max(mig.instances.len()) > MAX_LISTED {
        return Err(damaged(format!("it has more than {MAX_LISTED} profiles or instances")));
    }
    if !are_distinct(table.iter().map(|it| it.id)) || !are_distinct(mig.instances.iter().map(|it| it.id)) {
        return Err(damaged("two profiles or instances have one id"));
    }
    gpu.profiles = Some(table);
    mig.instances.iter().try_for_each(|instance| add_instance(&mut gpu, instance))?;
    gpu.instances.sort_by_key(|instance| instance.start);
    Ok(gpu)
}

fn profile(reported: &report::Profile) -> Result<Profile, String> {
    let slices = reported.name.split_once('g').and_then(|(slices, _)| slices.parse::<u16>().ok());
    let slices =
        slices.filter(|slices| *slices > 0).ok_or_else(|| damaged(format!("{:?} is not a profile", reported.name)))?;
    if reported.placements.len() > MAX_LISTED {
        return Err(damaged(format!("{:?} has more than {MAX_LISTED} placements", reported.name)));
    }
    let sizes: Vec<u32> = reported.placements.iter().map(|at| at.size).collect();
    let size = sizes.first().copied().unwrap_or(1);
    Ok(Profile {
        name: reported.name.clone(),
        index: reported.index,
        id: reported.id,
        slices: slices.into(),
        // Some drivers misreport it on A30, so a plain profile fills its placements.
        max_instances: match reported.name.contains(['+', '-']) {
            true => reported.max_instances,
            false => reported.max_instances.max(sizes.len() as u32),
        },
        memory_mib: reported.memory_mib,
        sms: reported.sms,
        copy_engines: slices.into(),
        decoders: reported.decoders,
        encoders: reported.encoders,
        jpeg: reported.jpeg,
        ofa: reported.ofa,
        size,
        starts: reported.placements.iter().map(|at| at.start).collect(),
        sizes: if sizes.iter().all(|it| *it == size) { Vec::new() } else { sizes },
        compute: Vec::new(),
    })
}

/// Adds a reported instance, which also tells what compute profiles its kind offers.
fn add_instance(gpu: &mut Gpu, reported: &report::Instance) -> Result<(), String> {
    let Placement { start, size } = reported.placement;
    let parent = gpu.profile(reported.profile_id);
    let parent = parent.map_err(|_| damaged(format!("the instance at {start} is of no listed profile")))?;
    let longest =
        reported.compute_profiles.iter().map(|it| it.placements.len()).fold(reported.compute.len(), usize::max);
    if longest > MAX_LISTED || !are_distinct(reported.compute.iter().map(|it| it.id)) {
        return Err(damaged(format!("the instance at {start} has too many compute instances, or two with one id")));
    }
    let listed = reported.compute_profiles.iter().map(|it| ComputeProfile {
        id: it.index,
        slices: it.slices.into(),
        max_instances: it.max_instances,
        sms: it.sms,
        placements: it.placements.iter().map(|at| (at.start, at.size)).collect(),
    });
    let mut offered = if reported.compute_profiles.is_empty() { gpu.offered_in(parent) } else { listed.collect() };
    let compute = reported.compute.iter().map(|it| Compute {
        id: it.id.into(),
        profile_id: it.profile_index,
        slices: it.slices.into(),
        sms: it.sms,
        placement: it.placement.map(|at| (at.start, at.size)),
    });
    let compute: Vec<Compute> = compute.collect();
    for Compute { profile_id: id, slices, sms, .. } in compute.iter().cloned() {
        match offered.iter_mut().find(|it| it.id == id) {
            Some(known) => {
                known.slices = slices;
                known.sms = sms;
            }
            None => offered.push(ComputeProfile { id, slices, max_instances: 1, sms, placements: Vec::new() }),
        }
    }
    let (profile, profile_id) = (parent.name.clone(), parent.id);
    gpu.profiles.iter_mut().flatten().filter(|it| it.id == profile_id).for_each(|it| it.compute.clone_from(&offered));
    gpu.instances.push(Instance { id: reported.id.into(), profile, profile_id, start, size, compute, salt: 0 });
    Ok(())
}

fn are_distinct<T: Ord>(mut items: impl Iterator<Item = T>) -> bool {
    let mut seen = BTreeSet::new();
    items.all(|item| seen.insert(item))
}

fn is_address(text: &str) -> bool {
    let parts: Vec<&str> = text.split([':', '.']).collect();
    parts.len() == 4 && parts.iter().all(|part| u32::from_str_radix(part, 16).is_ok())
}
