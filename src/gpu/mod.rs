//! The seam between migd and the GPUs.

mod answer;
mod driver;
mod lazy_session;
pub mod nvml;
mod policy;
pub mod sim;

pub use driver::*;
pub use lazy_session::LazySession;
