//! What differs between the kinds of job. The rest of the engine asks this table, not the kind.

use crate::model::JobKind;
use crate::store::{FailureCause, JobState};

/// How a job goes from GPU to GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strategy {
    /// The first miss, or a cancel, ends the changes.
    AllOrNothing,
    /// One GPU's miss does not stop the others. Nor does a cancel: there is no good layout to go back to.
    EachGpu,
    /// The same within the one phase `roll-back`.
    RollBack,
}

/// What becomes of a job that is interrupted while it changes GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interrupted {
    /// It is undone, unless it has committed.
    RollBack,
    /// It is finished, since its target is the saved choice.
    Finish,
    /// A new boot job takes its place.
    BootAgain,
}

/// The rules of one kind of job.
#[derive(Debug, Clone, Copy)]
pub struct Rules {
    pub first_state: JobState,
    pub strategy: Strategy,
    pub interrupted: Interrupted,
    /// What a miss leaves the host as, where there is nothing to roll back to.
    pub failure: FailureCause,
    /// Whether the job verifies every managed GPU, and every unit is starting afresh. So its success clears a failure.
    pub is_fresh_start: bool,
}

pub fn rules(kind: JobKind) -> Rules {
    let requested = Rules {
        first_state: JobState::Preparing,
        strategy: Strategy::AllOrNothing,
        interrupted: Interrupted::RollBack,
        failure: FailureCause::Gpus,
        is_fresh_start: false,
    };
    match kind {
        JobKind::Boot => Rules {
            first_state: JobState::Changing,
            strategy: Strategy::EachGpu,
            interrupted: Interrupted::BootAgain,
            failure: FailureCause::Boot,
            is_fresh_start: true,
        },
        JobKind::Repair => Rules { strategy: Strategy::EachGpu, interrupted: Interrupted::Finish, ..requested },
        // A recovery goes by the rules of the job that it ends.
        _ => requested,
    }
}
