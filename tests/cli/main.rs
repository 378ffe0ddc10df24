//! The shipped `migctl`, on `--simulate` and through a real `migd` on the simulated library.

mod completion;
mod compute_profiles;
mod harness;
mod input;
mod jobs;
mod leases;
mod names;
mod output;
mod plan_all;
mod plan_settings;
mod refusals;
mod report;
mod selftest;
mod settings;
mod simulated;
mod slips;
mod small_changes;
mod spellings;
#[path = "../support/mod.rs"]
mod support;
mod top;
mod whole_gpus;
