//! The operations that can be asked of the engine. Each takes the job lock and returns how it ended.

pub mod apply;
pub mod boot;
mod boot_setting;
pub mod edits;
pub mod maintenance;
mod open;
pub mod recover;
pub mod recovery_table;
pub mod repair;
pub mod selftest;
pub mod tend;
