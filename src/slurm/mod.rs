//! Keeps Slurm's list of this node's devices equal to its GPUs. See docs/guides/slurm.md.
//!
//! It runs in units of its own, because the daemon has no network and may not write Slurm's files.

mod allocation;
mod answers;
mod bystanders;
mod commands;
mod conf;
mod controller;
mod daemons;
mod drain;
mod dynamic;
pub mod jobs;
mod memory;
mod node;
mod refusal;
mod reload;
mod slurmd;
mod snapshot;
mod steps;
mod unsteered;
mod update;

pub use steps::{admit, answer, follow};
