//! Profiles, layouts, GPU state and outcomes: plain data, with no I/O.

mod access;
mod address;
mod caller;
mod duration;
mod fault;
mod finding;
mod grant;
mod hardware;
mod holder;
mod host_state;
mod instances;
mod job;
mod layout;
mod lease;
mod matching;
mod memory_size;
mod names;
mod pci_address;
mod plan;
mod process;
mod profile_name;
mod remedy;
mod request;
mod selftest;
mod settings;
mod slurm;
mod small_change;
mod status;
mod text;
mod usage;
mod words;

pub use access::*;
pub use address::*;
pub use caller::*;
pub use duration::parse_duration;
pub use fault::*;
pub use finding::*;
pub use grant::Grant;
pub use hardware::*;
pub use holder::*;
pub use host_state::*;
pub use instances::*;
pub use job::*;
pub use layout::*;
pub use lease::*;
pub use memory_size::MemorySize;
pub use names::*;
pub use pci_address::PciAddress;
pub use plan::*;
pub use process::*;
pub use profile_name::*;
pub use remedy::*;
pub use request::*;
pub use selftest::*;
pub use settings::*;
pub use slurm::*;
pub use small_change::*;
pub use status::*;
pub(crate) use text::{digest, is_unprintable, join, printable, printable_lines};
pub use usage::*;
pub use words::ParseError;
use words::known_items;
pub(crate) use words::parse_boolean;

/// The most GPUs that one host, or one list of devices, may have.
pub const MAX_GPUS: usize = 256;

/// The largest layout file, in bytes.
pub const MAX_DOCUMENT_BYTES: usize = 1 << 20;
