//! One GPU: its identity, its instances and the rules for placing them.

use serde::{Deserialize, Serialize};

use super::boards::{BOARDS, Board, Profile, overlap};
use super::code::{self, Code};
use super::quirks::Quirk;

pub const AMPERE: u32 = 7;
/// The bound that all ids lie below, so that a handle can hold them.
pub const MAX_ID: u32 = 0xff;
pub const HOPPER: u32 = 9;

/// A simulated card.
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
    /// Replaces the architecture's rule.
    #[serde(default)]
    pub compute_rule: Option<ComputeRule>,
    #[serde(default)]
    pub confidential: Confidential,
    #[serde(default)]
    pub quirks: Vec<Quirk>,
}

/// Confidential computing, in which a GPU without persistence serves one client and then needs a reset.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Confidential {
    #[default]
    Off,
    On,
    /// It has had its client.
    Used,
    /// That client has gone.
    Disabled,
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

/// What a reset does to a GPU in a virtual machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reset {
    Works,
    Unsupported,
    /// Claims success and does nothing.
    Ignored,
}

/// A GPU instance.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instance {
    pub id: u32,
    pub profile: String,
    pub profile_id: u32,
    pub start: u32,
    pub size: u32,
    pub compute: Vec<Compute>,
    /// Goes into its UUIDs. 0 unless a quirk makes them random.
    #[serde(default)]
    pub salt: u32,
}

/// A compute instance.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Compute {
    pub id: u32,
    pub profile_id: u32,
    pub slices: u32,
    pub sms: u32,
    /// Its start and size; `None` where places do not matter.
    #[serde(default)]
    pub placement: Option<(u32, u32)>,
}

/// Where a compute instance may lie. The first two follow `kmigmgrComputeProfileGetCapacity` in the kernel module.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ComputeRule {
    /// Any run of slices, as on Ampere.
    Contiguous,
    /// A 2c takes an aligned pair, and a 3c or a 4c a half.
    Aligned,
    /// Slices are only counted, and the driver lists no places.
    Counted,
}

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
            compute_rule: None,
            confidential: Confidential::Off,
            quirks: Vec::new(),
        }
    }

    pub fn table(&self) -> &[Profile] {
        let built_in = || BOARDS.iter().find(|board| board.key == self.board).map(|board| &board.profiles[..]);
        self.profiles.as_deref().or_else(built_in).unwrap_or_default()
    }

    pub fn has_mig(&self) -> bool {
        !self.table().is_empty()
    }

    /// Whether it is an Ampere GPU, which changes its mode by a reset, and keeps it over a reboot.
    pub fn is_ampere(&self) -> bool {
        self.architecture == AMPERE
    }

    pub fn has(&self, quirk: Quirk) -> bool {
        self.quirks.contains(&quirk)
    }

    /// What a reset or a restart of the driver does beside the mode.
    pub(super) fn wipe(&mut self) {
        self.instances.clear();
        if self.confidential != Confidential::Off {
            self.confidential = Confidential::On;
        }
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

    /// A MIG device's UUID. It depends on the ids alone, so an instance that is made again may get its old UUID.
    pub fn mig_uuid(&self, instance: u32, compute: u32) -> String {
        let salt = self.instance(instance).map_or(0, |it| it.salt);
        uuid("MIG", u64::from(salt) << 32 | u64::from(self.slot) << 16 | u64::from(instance << 8 | compute))
    }

    /// The entry in the driver's fixed `mig-minors` table.
    pub fn cap_minor(minor: u32, instance: u32, compute: Option<u32>) -> Option<u32> {
        (minor < 32 && instance < 15 && compute.is_none_or(|id| id < 8))
            .then(|| 3 + minor * 135 + instance * 9 + compute.map_or(0, |id| id + 1))
    }

    /// Makes a GPU instance, and gives its id. Without a start, it takes the first that is free.
    pub(super) fn create_instance(&mut self, profile_id: u32, start: Option<u32>) -> Result<u32, Code> {
        let profile = self.profile(profile_id)?;
        let mut offered: Vec<(u32, u32)> = profile.placements().collect();
        if self.has(Quirk::RefusesLastPlacement) && offered.len() > 1 {
            offered.pop();
        }
        if let Some(start) = start
            && !self.has(Quirk::IgnoresPlacement)
        {
            offered.extend(self.has(Quirk::TakesAnyStart).then_some((start, profile.size)));
            offered.retain(|at| at.0 == start);
            offered.first().ok_or(code::INVALID_ARGUMENT)?;
        }
        let is_free = |at: &(u32, u32)| {
            self.has(Quirk::AllowsOverlap) || self.instances.iter().all(|it| !overlap(*at, (it.start, it.size)))
        };
        if !self.has_resources(profile) {
            return Err(code::INSUFFICIENT_RESOURCES);
        }
        let (start, size) = offered.into_iter().find(is_free).ok_or(code::INSUFFICIENT_RESOURCES)?;
        let id = self.free_id(size).ok_or(code::INSUFFICIENT_RESOURCES)?;
        let instance =
            Instance { id, profile: profile.name.clone(), profile_id, start, size, compute: Vec::new(), salt: 0 };
        self.instances.push(instance);
        self.instances.sort_by_key(|instance| instance.start);
        Ok(id)
    }

    fn has_resources(&self, new: &Profile) -> bool {
        let held: Vec<&Profile> = self.instances.iter().filter_map(|it| self.profile(it.profile_id).ok()).collect();
        let resources: [fn(&Profile) -> u32; 5] = [|p| p.slices, |p| p.decoders, |p| p.encoders, |p| p.jpeg, |p| p.ofa];
        let has_enough = |of: &fn(&Profile) -> u32| {
            let wanted: u64 = held.iter().chain([&new]).map(|profile| u64::from(of(profile))).sum();
            self.table().iter().any(|profile| wanted <= of(profile).into())
        };
        let below_limit = held.iter().filter(|profile| profile.id == new.id).count() < new.max_instances as usize;
        let mixes = !self.has(Quirk::RefusesMixing) || held.iter().all(|profile| profile.id == new.id);
        self.has(Quirk::IgnoresLimits) || (below_limit && mixes && resources.iter().all(has_enough))
    }

    /// The id for a new GPU instance. Ids come in bands: 0 for the whole GPU, 1-2 for halves, 3-6 for quarters and 7-14
    /// for eighths. A board of another shape takes any id once a band is full.
    fn free_id(&self, size: u32) -> Option<u32> {
        let axis = self.table().iter().map(|profile| profile.size).max()?;
        let parts = axis.checked_div(size).unwrap_or(8).min(8).next_power_of_two();
        (parts - 1..2 * parts - 1).chain(0..MAX_ID).find(|id| self.instance(*id).is_err())
    }
}

fn uuid(prefix: &str, seed: u64) -> String {
    let bits = (u128::from(seed) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
    let hex = format!("{bits:032x}");
    format!("{prefix}-{}-{}-5{}-{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[16..20], &hex[20..])
}
