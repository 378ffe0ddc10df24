//! migd's simulated GPUs behind NVML's C interface. See `tests/nvml-sim/README.md`.
//!
//! Every export has the contract of its namesake in `nvml.h`: pointers are null, or valid for what it writes there.

#![allow(non_snake_case)]

#[macro_use]
mod abi;
mod caller;
pub mod caps;
mod counters;
mod device;
mod events;
mod instances;
#[path = "../../../src/gpu/sim/machine/mod.rs"]
pub mod machine;
mod mig_device;
pub mod module;
pub mod processes;
mod session;
mod topology;

pub use caller::{act_out, driver_root, is_root, state_path, store};
