//! The least memory that an instance must have: `20gb`, `20Gi`, `20480M`.

use std::fmt;

use super::{ParseError, ProfileName};

const MIB_PER_GIB: u32 = 1024;
/// The most compute slices of any profile in NVML's header.
const MOST_SLICES: u32 = 8;

/// A size that stands for the smallest plain profile with that much memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MemorySize {
    /// The GB in a profile's name. Names are rounded up: an H200's `1g.18gb` has 16 GiB.
    NominalGb(u32),
    /// The memory that the driver reports.
    RealMib(u32),
}

impl MemorySize {
    /// Reads a number with a unit, in any case. `M` and `MB` count as MiB, which is Slurm's meaning and the larger one.
    /// It gives `None` for text that is no size, and an error for `20G`, which could be either kind.
    pub(super) fn parse(text: &str) -> Option<Result<Self, ParseError>> {
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = lower.split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let number: f64 = number.parse().ok()?;
        let rounded_up = |amount: f64| u32::try_from(amount.ceil() as u64).ok().filter(|amount| *amount > 0);
        let size = match unit.trim_start() {
            "g" if number > MOST_SLICES.into() => {
                let both =
                    format!("{number}gb for a profile with that size in its name, or {number}GiB for real memory");
                return Some(Err(ParseError::new(text, format!("a profile or a size; write {both}"))));
            }
            "gb" => rounded_up(number).map(Self::NominalGb),
            "gi" | "gib" => rounded_up(number * f64::from(MIB_PER_GIB)).map(Self::RealMib),
            "m" | "mb" | "mi" | "mib" => rounded_up(number).map(Self::RealMib),
            _ => None,
        };
        size.map(Ok)
    }

    /// Whether a profile of this name and memory is large enough.
    pub fn fits_in(self, name: &ProfileName, memory_mib: u64) -> bool {
        match self {
            Self::NominalGb(size) => name.memory_gb >= Some(size),
            Self::RealMib(size) => memory_mib >= size.into(),
        }
    }
}

impl fmt::Display for MemorySize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NominalGb(size) => write!(f, "{size}gb"),
            Self::RealMib(size) if size % MIB_PER_GIB == 0 => write!(f, "{}GiB", size / MIB_PER_GIB),
            Self::RealMib(size) => write!(f, "{size}MiB"),
        }
    }
}
