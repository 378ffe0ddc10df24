//! Leases: their terms, their queue, jobs beside them, and a fault at every step.

mod faults;
mod held;
mod jobs;
mod queue;
mod terms;

use crate::world::World;

fn pool(spec: &str) -> World {
    World::with(spec, "all-on-demand")
}
