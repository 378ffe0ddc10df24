//! What the filter's map holds: an entry for each leased device, each admitted container and each task of a Slurm job.

use std::ops::RangeInclusive;

use super::sys::{Key, VALUE_WORDS, Value};

/// A device's value is its lease's id, the id of that lease's Slurm job or 0, and then the first and the last uid of
/// each range that may open it. A confined cgroup's value has only the job.
const FIRST_RANGE: usize = 3;
/// Where in a value the job is, in bytes.
pub const JOB_OFFSET: i16 = 8;

/// A character device, numbered as inside the kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device(pub(super) u32);

impl Device {
    pub(super) const MINOR_BITS: u32 = 20;

    pub fn new(major: u32, minor: u32) -> Self {
        Self(major << Self::MINOR_BITS | minor)
    }

    pub fn major(self) -> u32 {
        self.0 >> Self::MINOR_BITS
    }

    pub fn minor(self) -> u32 {
        self.0 & ((1 << Self::MINOR_BITS) - 1)
    }
}

/// The meaning of a key. No cgroup and no lease has the id 0, which tells them apart.
#[derive(Clone, Copy)]
pub enum Entry {
    Leased(Device),
    Admitted { cgroup: u64, lease: u64 },
    Confined { cgroup: u64 },
}

impl Entry {
    pub fn of(key: Key) -> Self {
        match key {
            [0, device] => Self::Leased(Device(device as u32)),
            [cgroup, 0] => Self::Confined { cgroup },
            [cgroup, lease] => Self::Admitted { cgroup, lease },
        }
    }

    pub fn key(self) -> Key {
        match self {
            Self::Leased(device) => [0, device.0.into()],
            Self::Admitted { cgroup, lease } => [cgroup, lease],
            Self::Confined { cgroup } => [cgroup, 0],
        }
    }
}

/// The value of a leased device. Ranges past the sixteenth are left out, and a free slot stands for root.
pub fn value(lease: u64, job: Option<u32>, uids: &[RangeInclusive<u32>]) -> Value {
    let (mut value, [a, b, c, d, e, f, g, h]) = ([0; VALUE_WORDS], lease.to_ne_bytes());
    let id = [[a, b, c, d], [e, f, g, h]].map(u32::from_ne_bytes);
    let words =
        id.into_iter().chain([job.unwrap_or(0)]).chain(uids.iter().flat_map(|range| [*range.start(), *range.end()]));
    value.iter_mut().zip(words).for_each(|(slot, word)| *slot = word);
    value
}

/// Where in a value each range begins, in bytes.
pub fn range_offsets() -> impl Iterator<Item = i16> {
    (FIRST_RANGE..VALUE_WORDS).step_by(2).map(|word| 4 * word as i16)
}
