//! What the agent learns on its own machine: from the daemon, from kubelet and from the layout files.

pub mod advertised;
pub mod allocations;
pub mod daemon;
pub mod files;
pub mod proposal;
pub mod target;
