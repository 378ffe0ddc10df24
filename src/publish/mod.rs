//! The host's state in other programs' formats. Pure: text comes out, and nothing is written.

mod devices;
mod features;
mod gres;
mod lease;
mod metrics;
pub mod prometheus;

pub use devices::{UsableDevice, usable_devices};
pub use features::node_features;
pub use gres::Gres;
pub use lease::{CommonEdits, DeviceNode, cdi_spec, environment_file, lease_variables};
pub use metrics::metrics;
