//! The hooks that give each Slurm job devices of its own. See docs/guides/slurm-jobs.md.

mod ending;
mod given;
mod prolog;
mod task;

pub use ending::{epilog, keep_sweeping};
pub use prolog::prolog;
pub use task::task_prolog;

use crate::model::{Fault, FaultKind};

/// A number that Slurm gives its hooks.
fn number_in(variable: &str) -> Result<u32, Fault> {
    std::env::var(variable).ok().and_then(|value| value.parse().ok()).ok_or_else(|| {
        let message = format!("{variable} is not set to a number; this command is for Slurm to run, as a hook");
        Fault::new(FaultKind::InvalidArgs, message)
    })
}
