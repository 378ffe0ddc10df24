//! The programs that give this node's devices to work of their own: kubelet and Slurm.
//!
//! The engine knows them only through [`Scheduler`].

mod contract;
pub(crate) mod kubelet;
mod slurm;

use std::path::Path;

pub use contract::{Answer, Intent, Question, Scheduler, Site, SteeringUnits, Update};

/// Every scheduler that migd knows, on a host whose files are under `root`.
pub fn all(root: &Path) -> Vec<Box<dyn Scheduler>> {
    vec![Box::new(slurm::Slurm::under(root)), Box::new(kubelet::Kubelet::under(root))]
}
