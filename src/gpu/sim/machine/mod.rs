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
mod load;
mod quirks;
mod records;
mod replay;
mod report;
mod state;
mod steering;
mod store;
mod usage;

pub use boards::{BOARDS, Board, ComputeProfile, Profile};
pub use client::{Client, Failure};
pub use faults::{Call, Effect, Trap};
pub use gpu::{Compute, ComputeRule, Confidential, Gpu, Instance, Passthrough, Reset};
pub use host::{Delays, DriverState, Host, Permission, ProfileNames, User, UserKind};
pub use load::Load;
pub use quirks::Quirk;
pub use records::{Change, Counters, Record};
pub use report::{REPORT_FORMAT, REPORT_VERSION};
pub use state::Machine;
pub use store::Store;
