//! What can be read without the job lock: the status, usage figures, plans and `doctor`.

pub mod doctor;
mod files;
pub mod health;
pub mod leases;
pub mod names;
pub mod plan_each;
pub mod preview;
pub mod publisher;
pub mod status;
pub mod usage;
