//! The seam between migd and the GPUs.

mod answer;
mod driver;
pub mod nvml;
mod policy;
pub mod sim;

pub use driver::*;
