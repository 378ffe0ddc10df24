//! One GPU: its identity, its instances and the rules for placing them.

use serde::{Deserialize, Serialize};

use super::boards::{BOARDS, Board, Profile};
use super::code::{self, Code};

const AMPERE: u32 = 7;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gpu {
    /// Names the card for good, while its index moves with the cards before it.
    pub slot: u32,
    pub board: String,
    /// As `0000:07:00.0`.
    pub address: String,
    pub uuid: String,
    pub name: String,
    pub device_id: u32,
    pub subsystem_id: u32,
    pub minor: u32,
    pub memory_mib: u64,
    pub architecture: u32,
    pub persistence: bool,
    pub lost: bool,
    pub enabled: bool,
    pub pending: bool,
    pub passthrough: Option<Passthrough>,
    /// Replaces the board's table.
    pub profiles: Option<Vec<Profile>>,
    pub instances: Vec<Instance>,
}

/// How a GPU in a virtual machine treats a mode change that needs a reset.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Passthrough {
    /// The activation status of a mode change, which stays pending.
    pub activation: Code,
    pub reset: Reset,
    /// Whether a reboot makes the pending mode current.
    pub reboot_helps: bool,
}

impl Default for Passthrough {
    fn default() -> Self {
        Self { activation: code::RESET_REQUIRED, reset: Reset::Unsupported, reboot_helps: true }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reset {
    Works,
    Unsupported,
    /// Claims success and does nothing.
    Ignored,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instance {
    pub id: u32,
    pub profile: String,
    pub profile_id: u32,
    pub start: u32,
    pub size: u32,
    pub compute: Vec<Compute>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Compute {
    pub id: u32,
    pub profile_id: u32,
    pub slices: u32,
    pub sms: u32,
}

/// A compute instance profile. Its id equals its index, as in every known log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ComputeProfile {
    pub id: u32,
    pub slices: u32,
    pub max_instances: u32,
    pub sms: u32,
}

/// Shares the name `1c` with profile 0, and has more SMs.
const COMPUTE_1_SLICE_REV1: u32 = 7;
/// Shares the whole GPU's name with profile 4, and cannot be created.
const COMPUTE_7_SLICE_NVL: u32 = 8;

impl Gpu {
    pub fn new(slot: u32, board: &Board) -> Self {
        const BUSES: [u8; 8] = [0x07, 0x0f, 0x47, 0x4e, 0x87, 0x90, 0xb7, 0xbd];
        Self {
            slot,
            board: board.key.clone(),
            address: format!("{:04x}:{:02x}:00.0", slot / 8, BUSES[slot as usize % 8]),
            uuid: uuid("GPU", u64::from(board.device_id) << 32 | u64::from(slot)),
            name: board.name.clone(),
            device_id: board.device_id,
            subsystem_id: 0x1463_10DE,
            // Never the index, so that code which confuses the two fails.
            minor: slot ^ 1,
            memory_mib: board.memory_mib,
            architecture: board.architecture,
            persistence: true,
            lost: false,
            enabled: false,
            pending: false,
            passthrough: None,
            profiles: None,
            instances: Vec::new(),
        }
    }

    pub fn table(&self) -> &[Profile] {
        let built_in = || BOARDS.iter().find(|board| board.key == self.board).map(|board| &board.profiles[..]);
        self.profiles.as_deref().or_else(built_in).unwrap_or_default()
    }

    pub fn has_mig(&self) -> bool {
        !self.table().is_empty()
    }

    /// Ampere changes its mode by a reset, and keeps it over a reboot.
    pub fn is_ampere(&self) -> bool {
        self.architecture == AMPERE
    }

    pub fn profile(&self, id: u32) -> Result<&Profile, Code> {
        self.table().iter().find(|profile| profile.id == id).ok_or(code::INVALID_ARGUMENT)
    }

    pub fn instance(&self, id: u32) -> Result<&Instance, Code> {
        self.instances.iter().find(|instance| instance.id == id).ok_or(code::INVALID_ARGUMENT)
    }

    pub fn instance_at(&self, start: u32) -> Option<&Instance> {
        self.instances.iter().find(|instance| instance.start == start)
    }

    pub(super) fn instance_mut(&mut self, id: u32) -> Result<&mut Instance, Code> {
        self.instances.iter_mut().find(|instance| instance.id == id).ok_or(code::INVALID_ARGUMENT)
    }

    /// Depends on the ids alone, so an instance that is made again may get its old UUID.
    pub fn mig_uuid(&self, instance: u32, compute: u32) -> String {
        uuid("MIG", u64::from(self.slot) << 16 | u64::from(instance << 8 | compute))
    }

    /// The entry in the driver's fixed `mig-minors` table.
    pub fn cap_minor(minor: u32, instance: u32, compute: Option<u32>) -> Option<u32> {
        (minor < 32).then(|| 3 + minor * 135 + instance * 9 + compute.map_or(0, |id| id + 1))
    }

    /// Without a start, takes the first that is free.
    pub(super) fn create_instance(&mut self, profile_id: u32, start: Option<u32>) -> Result<u32, Code> {
        let profile = self.profile(profile_id)?;
        if start.is_some_and(|start| !profile.starts.contains(&start)) {
            return Err(code::INVALID_ARGUMENT);
        }
        let is_free =
            |at: &u32| self.instances.iter().all(|it| at + profile.size <= it.start || it.start + it.size <= *at);
        let start = profile.starts.iter().copied().filter(|at| start.is_none_or(|start| start == *at)).find(is_free);
        let start = start.filter(|_| self.has_resources(profile)).ok_or(code::INSUFFICIENT_RESOURCES)?;
        let id = self.free_id(profile.size).ok_or(code::INSUFFICIENT_RESOURCES)?;
        let instance =
            Instance { id, profile: profile.name.clone(), profile_id, start, size: profile.size, compute: Vec::new() };
        self.instances.push(instance);
        self.instances.sort_by_key(|instance| instance.start);
        Ok(id)
    }

    fn has_resources(&self, new: &Profile) -> bool {
        let held: Vec<&Profile> = self.instances.iter().filter_map(|it| self.profile(it.profile_id).ok()).collect();
        let whole = self.table().iter().max_by_key(|profile| profile.slices).unwrap_or(new);
        let resources: [fn(&Profile) -> u32; 5] = [|p| p.slices, |p| p.decoders, |p| p.encoders, |p| p.jpeg, |p| p.ofa];
        held.iter().filter(|profile| profile.id == new.id).count() < new.max_instances as usize
            && resources.iter().all(|of| held.iter().map(|profile| of(profile)).sum::<u32>() + of(new) <= of(whole))
    }

    /// Ids come in bands: 0 for the whole GPU, 1-2 for halves, 3-6 for quarters and 7-14 for eighths.
    fn free_id(&self, size: u32) -> Option<u32> {
        let axis = self.table().iter().map(|profile| profile.size).max()?;
        let parts = axis.checked_div(size)?.next_power_of_two().min(8);
        (parts - 1..2 * parts - 1).find(|id| self.instance(*id).is_err())
    }

    pub fn compute_profiles(&self, instance: u32) -> Result<Vec<ComputeProfile>, Code> {
        let parent = self.profile(self.instance(instance)?.profile_id)?;
        let single = || self.table().iter().filter(|profile| profile.slices == 1).map(|profile| profile.sms);
        let (lean, rich) = (single().min().unwrap_or(0), single().max().unwrap_or(0));
        let mut profiles = Vec::new();
        for (id, slices) in [(0, 1), (1, 2), (2, 3), (3, 4), (4, 7)] {
            if slices == parent.slices || 2 * slices <= parent.slices + 1 {
                let sms = if slices == parent.slices && slices > 1 { parent.sms } else { lean * slices };
                profiles.push(ComputeProfile { id, slices, max_instances: parent.slices / slices, sms });
            }
        }
        if parent.slices <= 2 && rich > lean && rich <= parent.sms {
            profiles.push(ComputeProfile { id: COMPUTE_1_SLICE_REV1, slices: 1, max_instances: 1, sms: rich });
        }
        if parent.slices == 7 && self.is_ampere() {
            profiles.push(ComputeProfile { id: COMPUTE_7_SLICE_NVL, slices: 7, max_instances: 1, sms: parent.sms });
        }
        Ok(profiles)
    }

    pub(super) fn create_compute(&mut self, instance: u32, profile_id: u32) -> Result<u32, Code> {
        let offered = self.compute_profiles(instance)?.into_iter().find(|profile| profile.id == profile_id);
        let ComputeProfile { slices, sms, .. } = offered.ok_or(code::INVALID_ARGUMENT)?;
        if profile_id == COMPUTE_7_SLICE_NVL {
            return Err(code::NOT_SUPPORTED);
        }
        let parent = self.profile(self.instance(instance)?.profile_id)?;
        let (all_slices, all_sms) = (parent.slices, parent.sms);
        let held = &mut self.instance_mut(instance)?.compute;
        let fits = held.iter().map(|it| it.slices).sum::<u32>() + slices <= all_slices
            && held.iter().map(|it| it.sms).sum::<u32>() + sms <= all_sms;
        let id = (0..8).find(|id| fits && held.iter().all(|it| it.id != *id)).ok_or(code::INSUFFICIENT_RESOURCES)?;
        held.push(Compute { id, profile_id, slices, sms });
        held.sort_by_key(|compute| compute.id);
        Ok(id)
    }
}

fn uuid(prefix: &str, seed: u64) -> String {
    let bits = (u128::from(seed) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
    let hex = format!("{bits:032x}");
    format!("{prefix}-{}-{}-5{}-{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[16..20], &hex[20..])
}
