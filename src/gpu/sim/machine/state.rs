//! The whole machine, as it is stored.

use serde::{Deserialize, Serialize};

use super::code::{self, Code};
use super::{Call, Confidential, Counters, DriverState, Gpu, Host, Profile, Quirk, Record, Trap, User};

/// A simulated host: its driver, GPUs, processes and planted faults.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// Of the stored form.
    pub(super) version: u32,
    /// The boards that it was built with.
    pub boards: Vec<String>,
    pub boot_id: String,
    pub host: Host,
    /// When the driver began to load.
    pub driver_started: f64,
    /// In PCI order.
    pub gpus: Vec<Gpu>,
    pub users: Vec<User>,
    /// The leases of the open NVML sessions.
    pub sessions: Vec<u64>,
    pub faults: Vec<Trap>,
    /// The call that a fault has paused or hung.
    pub paused: Option<Call>,
    pub counters: Counters,
    /// A store on disk moves these to a file of their own.
    #[serde(skip)]
    pub log: Vec<Record>,
    /// The store's clock at the start of the current call, in seconds.
    #[serde(skip)]
    pub now: f64,
    /// How long the current call takes.
    #[serde(skip)]
    pub(super) delay: f64,
}

impl Machine {
    /// The version of its stored format.
    pub(super) const VERSION: u32 = 1;

    /// What `nvmlInit` would answer.
    pub fn driver_status(&self) -> Result<(), Code> {
        let late = self.host.driver_late > 0.0 && self.now < self.driver_started + self.host.driver_late;
        match self.host.driver {
            DriverState::Mismatch => Err(code::VERSION_MISMATCH),
            DriverState::Loaded if !late => Ok(()),
            _ => Err(code::DRIVER_NOT_LOADED),
        }
    }

    pub fn index_of(&self, slot: u32) -> Result<usize, Code> {
        self.gpus.iter().position(|gpu| gpu.slot == slot).ok_or(code::GPU_IS_LOST)
    }

    /// A GPU that can be reached.
    pub fn gpu(&self, slot: u32) -> Result<&Gpu, Code> {
        let gpu = self.gpus.iter().find(|gpu| gpu.slot == slot && !gpu.lost).ok_or(code::GPU_IS_LOST)?;
        if gpu.confidential == Confidential::Disabled { Err(code::RESET_REQUIRED) } else { Ok(gpu) }
    }

    /// Finds a GPU by its UUID, or by its PCI address with a domain of any width.
    pub fn find(&self, name: &str) -> Option<&Gpu> {
        let name = name.trim_start_matches('0');
        let is_named = |gpu: &&Gpu| gpu.uuid == name || gpu.address.trim_start_matches('0').eq_ignore_ascii_case(name);
        self.gpus.iter().find(is_named)
    }

    /// The profiles that the driver lists now.
    pub fn listed<'a>(&self, gpu: &'a Gpu) -> &'a [Profile] {
        let while_off = self.host.lists_profiles_while_off() && !gpu.has(Quirk::HidesProfilesWhileOff);
        if gpu.enabled || while_off { gpu.table() } else { &[] }
    }
}
