//! The planner, judged by a brute force and by the simulator. Neither shares code with it.

mod brute_force;
mod compute;
mod generated;
mod leases;
mod named;
mod odd_data;
mod proof;
mod refusals;
mod selection;
mod steps;
mod support;
mod verifier;
