//! What a GPU with `slurm-shard` can be split into.

use super::board::Board;
use super::names;
use crate::model::{DeviceProfile, Fault, Gpu, Mig, ProfileName};

/// The two ways in which Slurm may give a GPU out.
pub struct Split {
    /// The instance that a shard stands for, by its full name, and how many fit.
    pub profile: ProfileName,
    pub count: u32,
    /// All of it: with MIG off, or as the largest instance where a change of mode takes a reset.
    pub whole: DeviceProfile,
}

/// How a GPU is offered to Slurm, or why it has no profile for `shard`.
pub fn split(gpu: &Gpu, shard: &ProfileName) -> Result<Split, Fault> {
    let no_mig = Mig::default();
    let mig = gpu.mig.as_ref().unwrap_or(&no_mig);
    let board = Board::new(mig);
    let fill = names::fill(&board, shard).map_err(|fault| fault.within("slurm-shard"))?;
    let (profile, count) = fill.into_iter().next().unwrap_or((shard.clone(), 0));
    let plain = board.shapes.iter().map(|shape| shape.name).filter(|name| name.suffix.is_empty());
    let largest = plain.max_by_key(|name| name.slices).filter(|_| mig.mode_needs_reset);
    Ok(Split { profile, count, whole: largest.cloned().map_or(DeviceProfile::Whole, DeviceProfile::Instance) })
}
