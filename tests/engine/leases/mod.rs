//! Leases: their terms, their queue, jobs beside them, and a fault at every step.

mod devices;
mod faults;
mod held;
mod jobs;
mod queue;
mod shares;
mod terms;
mod trouble;
mod whole_gpus;

use migd::model::Request;

use crate::world::{World, from_file};

fn pool(spec: &str) -> World {
    World::with(spec, "all-on-demand")
}

fn pool_beside(devices: &str) -> Request {
    from_file(&format!("{{devices: all, mig-enabled: true, on-demand: true, mig-devices: {devices}}}"))
}
