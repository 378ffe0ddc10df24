//! The tasks that run in the background for as long as the daemon does.

pub mod cdi_watch;
pub mod lease_worker;
pub mod metrics_watch;
pub mod notify;
pub mod supervise;
