//! The seam between migd and the GPUs.

mod driver;

pub use driver::*;
