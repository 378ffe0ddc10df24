//! The seam between migd and the GPUs.

mod answer;
mod driver;
mod policy;
pub mod sim;

pub use driver::*;
