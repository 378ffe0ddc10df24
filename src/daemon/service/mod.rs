//! Runs the blocking engine for async callers, and holds the state that they share.

pub mod followed_label;
pub mod handle;
pub mod lease_watch;
pub mod limits;
pub mod queries;
pub mod requests;
pub mod snapshot;
pub mod usage;
pub mod view;
pub mod wakeup;
