//! The code behind `migd`, `migctl` and `mig-node-agent`.
//!
//! The stable interfaces are D-Bus, the command line and the files. Nothing here is a public Rust API: a module is
//! `pub` only where a binary or a test needs it.

mod api;
#[doc(hidden)]
pub mod app;
mod backoff;
mod cli;
#[doc(hidden)]
pub mod config;
mod daemon;
mod device_files;
mod device_filter;
#[doc(hidden)]
pub mod engine;
#[doc(hidden)]
pub mod gpu;
#[doc(hidden)]
pub mod host;
#[cfg(feature = "kubernetes")]
mod kube;
#[doc(hidden)]
pub mod lease;
mod log_escaping;
mod mig_parted;
#[doc(hidden)]
pub mod model;
#[doc(hidden)]
pub mod plan;
mod publish;
mod report;
#[doc(hidden)]
pub mod scheduler;
#[doc(hidden)]
pub mod selftest;
mod slurm;
#[doc(hidden)]
pub mod store;
mod terminal;
