//! How an operation's work on the GPUs ended. Each operation returns one, and `finish` acts on it.

use crate::model::{Fault, JobReport, JobResult};

/// The result of a job's work, before its units are started again.
#[derive(Debug, Clone)]
#[must_use]
pub struct Outcome {
    pub result: JobResult,
    /// Whether a GPU or the saved choice differs from before the job.
    pub changed: bool,
    /// Why the target was not reached.
    pub error: Option<Fault>,
    /// Why the old layout was not reached either.
    pub rollback_error: Option<Fault>,
    pub ending: Ending,
}

/// What the end of a job must allow for, beyond its result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Plain,
    /// GPUs may have changed before this process took over, so the `refresh` units must run.
    Inherited,
    /// The same, for a target that has had its one reboot.
    AfterReboot,
    /// The daemon is stopping before the job could begin, so the next daemon must run it.
    Postponed,
}

impl Outcome {
    pub fn applied() -> Self {
        Self { result: JobResult::Applied, ..Self::unchanged(true) }
    }

    /// No GPU was changed. The saved choice may have been.
    pub fn unchanged(has_saved: bool) -> Self {
        let (result, ending) = (JobResult::Unchanged, Ending::Plain);
        Self { result, changed: has_saved, error: None, rollback_error: None, ending }
    }

    /// The job did not reach its target, and `error` says why.
    pub fn missed(result: JobResult, error: Fault) -> Self {
        Self { result, error: Some(error), ..Self::unchanged(false) }
    }

    /// The same outcome, or `degraded` if the GPUs could not be put back.
    pub fn unless_rollback_failed(self, rollback_error: Option<Fault>) -> Self {
        match Fault::combine(self.rollback_error.iter().chain(&rollback_error)) {
            None => self,
            rollback_error => Self { result: JobResult::Degraded, changed: true, rollback_error, ..self },
        }
    }

    pub fn write_to(self, report: &mut JobReport) {
        (report.result, report.changed) = (self.result, self.changed);
        (report.error, report.rollback_error) = (self.error, self.rollback_error);
    }
}
