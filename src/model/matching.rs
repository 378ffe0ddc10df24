//! Whether a name or a filter means a given GPU.

use super::{Device, Filter, Gpu};

impl Device {
    /// Whether this is a name of that GPU.
    pub fn matches(&self, gpu: &Gpu) -> bool {
        match self {
            Self::Index(index) => gpu.index == *index,
            Self::Address(address) => gpu.address == *address,
            Self::Uuid(uuid) => gpu.uuid.eq_ignore_ascii_case(uuid),
        }
    }
}

impl Filter {
    /// Whether that GPU is of this kind.
    pub fn matches(&self, gpu: &Gpu) -> bool {
        match self {
            Self::PciId { device, subsystem } => {
                gpu.device_id == *device && subsystem.is_none_or(|id| id == gpu.subsystem_id)
            }
            Self::Product(part) => has_words(&gpu.name.to_lowercase(), &part.to_lowercase()),
        }
    }
}

/// Whether a name has these words in order, with anything between them: `A100-80GB` is in `NVIDIA A100-SXM4-80GB`.
fn has_words(name: &str, words: &str) -> bool {
    words.split([' ', '-', '_']).try_fold(name, |rest, word| Some(rest.split_once(word)?.1)).is_some()
}
