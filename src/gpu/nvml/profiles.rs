//! The profiles that a GPU offers, and their names.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::ffi::{Device, Instance, ProfileInfo};
use crate::gpu::answer::Code;
use crate::gpu::policy::ComputeOffer;
use crate::model::{GpuProfile, PciAddress, ProfileName};

/// How many profile indexes are tried, which is well past the last index of today's header. Drivers differ in how they
/// mark the end, so all are tried.
const GPU_PROFILE_INDEXES: u32 = 64;
const COMPUTE_PROFILE_INDEXES: u32 = 16;

/// What a session has learnt of one GPU. NVML promises that it holds while the mode stays the same.
pub struct Offers {
    enabled: bool,
    pub profiles: Vec<GpuProfile>,
    pub compute: ComputeOffers,
}

/// The profiles of each GPU that a session has read.
#[derive(Default)]
pub struct Catalogue(HashMap<PciAddress, Offers>);

impl Catalogue {
    pub fn offers(&mut self, address: PciAddress, device: Device, enabled: bool) -> Result<&mut Offers, Code> {
        Ok(match self.0.entry(address) {
            Entry::Occupied(entry) if entry.get().enabled == enabled => entry.into_mut(),
            entry => {
                let offers = Offers { enabled, profiles: read(device, enabled)?, compute: ComputeOffers::default() };
                entry.insert_entry(offers).into_mut()
            }
        })
    }
}

/// The compute profiles that were read, by GPU instance profile id and start: which compute slices are fused off may
/// differ along the GPU. An instance of one slice has none to lose, so those of a profile share one read.
#[derive(Default)]
pub struct ComputeOffers(HashMap<(u32, Option<u32>), Vec<ComputeOffer>>);

impl ComputeOffers {
    pub fn of(&mut self, profile: &GpuProfile, instance: &Instance) -> Result<&[ComputeOffer], Code> {
        let start = (profile.name.slices > 1).then_some(instance.placement.start);
        Ok(match self.0.entry((profile.id, start)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let offers = (0..COMPUTE_PROFILE_INDEXES).map(|index| offered(instance.compute_offer(index)));
                let offers: Vec<_> = offers.filter_map(Result::transpose).collect::<Result<_, _>>()?;
                // Every instance offers something, so this one has just been destroyed.
                if offers.is_empty() {
                    return Err(Code::NOT_FOUND);
                }
                entry.insert(offers)
            }
        })
    }
}

/// An answer, or `None` where the driver does not offer the thing.
pub fn offered<T>(answer: Result<T, Code>) -> Result<Option<T>, Code> {
    match answer {
        Err(code) if code.is_unoffered() => Ok(None),
        answer => answer.map(Some),
    }
}

fn read(device: Device, enabled: bool) -> Result<Vec<GpuProfile>, Code> {
    let total_mib = offered(device.memory_mib())?.unwrap_or(0);
    let mut profiles = Vec::new();
    for index in 0..GPU_PROFILE_INDEXES {
        let (info, name) = match offered(device.named_profile(index))? {
            Some((info, name)) => (info, name.parse().ok()),
            None => match offered(device.profile(index))? {
                Some(info) => (info, None),
                None => continue,
            },
        };
        let placements = match device.placements(info.id) {
            // Nothing can be planned without them, so this counts as a driver that lists no profiles yet.
            Err(code) if code.is_unoffered() && !enabled => return Ok(Vec::new()),
            placements => placements?,
        };
        profiles.push(GpuProfile {
            name: name.unwrap_or_else(|| derive_name(&info, index, total_mib)),
            id: info.id,
            index,
            max_instances: info.instanceCount,
            memory_mib: info.memorySizeMB,
            sms: info.multiprocessorCount,
            decoders: info.decoderCount,
            encoders: info.encoderCount,
            jpeg: info.jpegCount,
            ofa: info.ofaCount,
            placements,
        });
    }
    profiles.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(profiles)
}

/// The name of a profile for which the driver gives none, by the driver's own rule: the share of memory in eighths,
/// times the total in GiB, both rounded up.
fn derive_name(info: &ProfileInfo, index: u32, total_mib: u64) -> ProfileName {
    let eighths = info.memorySizeMB.saturating_mul(8).div_ceil(total_mib.max(1));
    let memory_gb = eighths.saturating_mul(total_mib.div_ceil(1024)).saturating_add(4) / 8;
    let suffix = match index {
        0..=6 | 9 => String::new(),
        7 | 8 => "+me".to_owned(),
        10..=12 | 17 => "+gfx".to_owned(),
        13 | 14 => "-me".to_owned(),
        15 | 16 => "+me.all".to_owned(),
        // A newer kind must neither be hidden nor be taken for the plain profile.
        _ => format!("+index{index}"),
    };
    let memory_gb = u32::try_from(memory_gb).ok().filter(|size| *size > 0 || info.memorySizeMB == 0);
    ProfileName { memory_gb, suffix, ..ProfileName::plain(info.sliceCount) }
}
