//! `migctl doctor`: what would go wrong at the next apply or boot, and how to prevent it.

mod host;
mod layout;
mod leases;
mod mig_support;
mod privacy;
mod schedulers;
mod services;
mod settings;

pub use host::doctor;
