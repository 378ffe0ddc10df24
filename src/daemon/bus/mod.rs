//! The D-Bus objects, and the checks of who may call them.

pub mod access;
pub mod departure;
pub mod interface;
pub mod job_interface;
pub mod lease_calls;
pub mod logging;
pub mod peer_socket;
pub mod serve;
pub mod signals;
