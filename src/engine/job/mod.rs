//! The steps that every job shares: stopping clients, changing GPUs, rolling back and finishing.

pub mod clients;
pub mod converge;
pub mod finish;
pub mod gpu_failures;
pub mod gpus;
pub mod naming;
pub mod outcome;
pub mod prepare;
pub mod reboot;
pub mod rollback;
pub mod schedulers;
pub mod service_progress;
pub mod services;
pub mod state;
pub mod step;
pub mod unattended;
