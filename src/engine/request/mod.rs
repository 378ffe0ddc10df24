//! Turns a request into a target and a plan for each GPU. Nothing here changes a GPU or a file.

pub mod add_remove;
pub mod choice;
pub mod host_plan;
pub mod layout_setting;
pub mod lookup;
pub mod name_rules;
pub mod name_sites;
pub mod named_change;
pub mod objections;
pub mod parked;
pub mod proposal;
pub mod renamed;
pub mod resolve;
pub mod selftest_targets;
pub mod services;
pub mod stops;
pub mod target;
pub mod undo;
