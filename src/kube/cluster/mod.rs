//! What the agent reads and writes through the API server.

pub mod client;
pub mod cordon;
pub mod node;
pub mod observed;
pub mod own_node;
pub mod pause;
pub mod pod;
pub mod pods;
pub mod rollout;
