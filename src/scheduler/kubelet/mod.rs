//! kubelet, as the daemon sees it. The node agent uses the same client.

mod checkpoint;
mod holders;
mod node;
pub mod pod_resources;
pub mod resources;

pub use node::Kubelet;
