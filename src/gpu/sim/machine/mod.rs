//! A host with NVIDIA GPUs that answers in NVML's return codes.
//!
//! `tests/nvml-sim` compiles this folder too, so it uses only std, serde and serde_json. It shares no code with the
//! planner, whose placements it judges.

mod boards;
mod changes;
mod client;
pub mod code;
mod compute;
mod faults;
mod gpu;
mod host;
mod quirks;
mod replay;
mod report;
mod steering;
mod store;

use serde::{Deserialize, Serialize};

pub use boards::{BOARDS, Board, ComputeProfile, Profile};
pub use changes::{Change, Counters, Record};
pub use client::{Client, Failure};
use code::Code;
pub use compute::{Compute, ComputeRule};
pub use faults::{Call, Effect, Trap};
pub use gpu::{Confidential, Gpu, Instance, Passthrough, Reset};
pub use host::{Delays, DriverState, Host, Permission, ProfileNames, User, UserKind};
pub use quirks::Quirk;
pub use report::{REPORT_FORMAT, REPORT_VERSION};
pub use store::Store;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// Of the stored form.
    version: u32,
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
    delay: f64,
}

impl Machine {
    /// Builds the GPUs of a spec such as `2xH100-80GB,A30-24GB`, with MIG off; or, given `@FILE`, the host in a report.
    pub fn new(spec: &str) -> Result<Self, String> {
        let mut machine = Self { version: 1, ..Self::default() };
        if let Some(file) = spec.strip_prefix('@') {
            return machine.replay(file.as_ref()).map(|()| machine);
        }
        machine.add_gpus(spec)?;
        machine.boards = machine.gpus.iter().map(|gpu| gpu.board.clone()).collect();
        Ok(machine)
    }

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
