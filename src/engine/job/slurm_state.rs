//! The part of a job that its calls to Slurm keep.

use std::time::Instant;

use crate::model::SlurmAnswer;

/// What a job knows of Slurm, and has asked of it.
#[derive(Default)]
pub struct SlurmState {
    pub answer: SlurmAnswer,
    /// When the job drained the node, and when it last asked.
    pub drained: Option<(Instant, Instant)>,
    /// Slurm has refused the job, and so is not asked again at its end.
    pub has_refused: bool,
}
