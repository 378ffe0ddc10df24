//! The hooks that give each Slurm job devices of its own. See docs/guides/slurm-jobs.md.

mod ending;
mod given;
mod prolog;
mod task;
mod variables;

pub use ending::{epilog, keep_sweeping};
pub use prolog::prolog;
pub use task::task_prolog;
