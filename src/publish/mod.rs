//! The host's state in other programs' formats. Pure: text comes out, and nothing is written.

mod devices;
mod features;
mod gres;
mod metrics;
mod named_devices;
pub mod prometheus;

pub use devices::{UsableDevice, usable_devices};
pub use features::node_features;
pub use gres::Gres;
pub use metrics::{Jobs, metrics};
pub use named_devices::{CdiSpec, DeviceNode, NamedDevices, environment_file};
