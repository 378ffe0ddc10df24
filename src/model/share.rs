//! How much of the pools a device, a lease or a user takes.

use std::iter::Sum;
use std::ops::Add;

use serde::{Deserialize, Serialize};

/// The compute slices of a GPU. Quotas count in these sevenths on every board.
const SEVENTHS: u32 = 7;

/// An amount of compute and of memory. Each is in parts of which a GPU has [`Share::PARTS_OF_A_GPU`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    compute: u32,
    memory: u32,
}

impl Share {
    /// Seven compute slices and every board's memory slices divide this evenly.
    pub const PARTS_OF_A_GPU: u32 = 840;
    pub const WHOLE_GPU: Self = Self { compute: Self::PARTS_OF_A_GPU, memory: Self::PARTS_OF_A_GPU };

    /// The share of an instance that has `memory_slices` of a GPU's `all_memory_slices`.
    pub fn of_instance(compute_slices: u32, memory_slices: u32, all_memory_slices: u32) -> Self {
        let parts = |some: u32, all: u32| some.min(all).saturating_mul(Self::PARTS_OF_A_GPU) / all.max(1);
        Self { compute: parts(compute_slices, SEVENTHS), memory: parts(memory_slices, all_memory_slices) }
    }

    /// The larger of compute and memory, since either keeps others off a GPU.
    pub fn parts(self) -> u32 {
        self.compute.max(self.memory)
    }

    /// The same in sevenths of a GPU, rounded down, so that a `4g` and a `3g` are 7.
    pub fn sevenths(self) -> u32 {
        self.parts() / (Self::PARTS_OF_A_GPU / SEVENTHS)
    }

    /// Whether a quota of this many sevenths, if there is one, allows it.
    pub fn is_within(self, quota: Option<u32>) -> bool {
        quota.is_none_or(|quota| self.sevenths() <= quota)
    }
}

impl Add for Share {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { compute: self.compute.saturating_add(other.compute), memory: self.memory.saturating_add(other.memory) }
    }
}

impl Sum for Share {
    fn sum<I: Iterator<Item = Self>>(shares: I) -> Self {
        shares.fold(Self::default(), Self::add)
    }
}
