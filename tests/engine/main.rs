//! The engine on simulated GPUs, with a model of a host and a disk that loses what was not synced.
//!
//! A test named `fN_` is field report N: a failure that users of other MIG tools have reported in public.

mod apply;
mod boot;
mod cancel;
mod cdi;
mod choice;
mod client_health;
mod clients;
mod crashes;
mod doctor;
mod drift;
mod field_reports;
mod formats;
mod hardware;
mod histories;
mod holders;
mod leases;
mod next_boot;
mod parked;
mod public_layouts;
mod readers;
mod reboot;
mod reboot_rule;
mod released;
mod services;
mod settings;
mod small_changes;
mod storage;
mod ways_out;
mod world;
