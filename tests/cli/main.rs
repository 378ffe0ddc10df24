//! The shipped `migctl`, on `--simulate` and through a real `migd` on the simulated library.

mod harness;
mod input;
mod jobs;
mod leases;
mod output;
mod refusals;
mod report;
mod selftest;
mod simulated;
mod small_changes;
#[path = "../support/mod.rs"]
mod support;
mod top;
