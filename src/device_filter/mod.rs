//! The cgroup-device filter that keeps leases private. docs/reference/privacy.md says what it promises.
//!
//! It is one BPF program on the root cgroup, with one map. The kernel holds both, so no file records them, and they
//! stay in force while no migd runs.

mod container;
mod entries;
mod error;
mod install;
mod probe;
mod program;
mod root;
mod slurm_job;
mod sys;

pub use container::admit;
pub use entries::Device;
pub use error::FilterError;
pub use install::{LeaseRule, Rules, install, remove};
pub use probe::{is_attached, open_to_strangers};
pub use slurm_job::confine;
