//! Keeps a Slurm node true to its GPUs. See docs/slurm.md.
//!
//! It runs in units of its own, because the daemon has no network and may not write Slurm's files.

mod commands;
mod controller;
mod daemons;
mod devices;
mod drain;
mod files;
mod gres_conf;
mod memory;
mod node_line;
mod scene;
mod site;
mod slurmd;
mod steps;
mod survey;
mod syntax;
mod update;

pub use steps::{admit, answer, follow};
