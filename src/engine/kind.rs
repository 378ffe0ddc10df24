//! The rules that differ between the kinds of job. The rest of the engine reads these rules, and does not match on the
//! kind.

use crate::model::JobKind;
use crate::store::{FailureCause, JobState};

/// What a job does with the other GPUs when one fails.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strategy {
    /// The first GPU that fails, or a cancel, ends the changes.
    AllOrNothing,
    /// A GPU that fails does not stop the changes of the others. A cancel does not either, because there is no good
    /// layout to go back to.
    EachGpu,
    /// Like `EachGpu`, with all steps reported as the phase `roll-back`.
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
    /// The failure that is recorded if a GPU fails and there is nothing to roll back to.
    pub failure: FailureCause,
    /// Whether the job verifies every managed GPU while all units start afresh. The success of such a job clears an
    /// earlier failure.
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
        // A recovery uses the rules of the interrupted job, so it has none of its own.
        _ => requested,
    }
}
