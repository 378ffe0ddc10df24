//! Whether a name, a filter or a kind of card means a given GPU.

use super::{Fault, FaultKind, Filter, Gpu, GpuRef, LostGpu, PciAddress, Remedy};

impl GpuRef {
    /// Whether this is a name of that GPU.
    pub fn matches(&self, gpu: &Gpu) -> bool {
        self.is_one_of(gpu.index, gpu.address, &gpu.uuid)
    }

    pub(super) fn is_one_of(&self, index: u32, address: PciAddress, uuid: &str) -> bool {
        match self {
            Self::Index(own) => *own == index,
            Self::Address(own) => *own == address,
            Self::Uuid(own) => own.eq_ignore_ascii_case(uuid),
        }
    }

    /// Whether this is a name of a GPU that cannot be read.
    pub fn matches_lost(&self, gpu: &LostGpu) -> bool {
        *self == Self::Index(gpu.index) || gpu.address.is_some_and(|address| *self == Self::Address(address))
    }

    /// Whether a `--gpu` list takes this GPU in. An empty one takes all.
    pub fn selects(only: &[Self], gpu: &Gpu) -> bool {
        only.is_empty() || only.iter().any(|device| device.matches(gpu))
    }

    /// Refuses a `--gpu` list that names a GPU for which `is_known` fails, and says if that one is lost.
    pub fn require_readable(only: &[Self], is_known: impl Fn(&Self) -> bool, lost: &[LostGpu]) -> Result<(), Fault> {
        let Some(device) = only.iter().find(|device| !is_known(device)) else { return Ok(()) };
        Err(match lost.iter().find(|gpu| device.matches_lost(gpu)) {
            Some(gpu) => Fault::new(FaultKind::InvalidArgs, gpu.to_string()),
            None => {
                Fault::new(FaultKind::InvalidArgs, format!("this host has no GPU {device}")).advise(Remedy::ListGpus)
            }
        })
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

impl Gpu {
    /// What would give this GPU MIG, if it is a workstation card whose firmware rules that out.
    pub fn mig_prerequisite(&self) -> Option<&'static str> {
        let is_workstation_card = has_words(&self.name.to_lowercase(), "rtx pro 6000 blackwell workstation");
        (is_workstation_card && self.mig.is_none()).then_some(
            "update the workstation card's vBIOS, and set its display mode to compute with NVIDIA's Display Mode Selector, \
             which turns its display outputs off",
        )
    }
}

/// Whether a name has these words in order, with anything between them: `A100-80GB` is in `NVIDIA A100-SXM4-80GB`.
fn has_words(name: &str, words: &str) -> bool {
    let mut words = words.split([' ', '-', '_']).filter(|word| !word.is_empty());
    words.try_fold(0, |from, word| end_of_word(name, from, word)).is_some()
}

/// Where a word next ends in a name. It may not begin or end inside a run of letters or a number, because `H20`, `H200`
/// and `GH200` are three different GPUs.
fn end_of_word(name: &str, from: usize, word: &str) -> Option<usize> {
    let is_edge = |at: usize| match (name[..at].chars().next_back(), name[at..].chars().next()) {
        (Some(a), Some(b)) => !(a.is_alphabetic() && b.is_alphabetic() || a.is_numeric() && b.is_numeric()),
        _ => true,
    };
    let mut spans = name[from..].match_indices(word).map(|(at, _)| (from + at, from + at + word.len()));
    spans.find(|(start, end)| is_edge(*start) && is_edge(*end)).map(|(_, end)| end)
}
