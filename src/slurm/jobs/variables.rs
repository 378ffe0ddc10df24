//! The variables that Slurm gives its hooks.

use crate::model::{Fault, FaultKind};

pub fn number_in(variable: &str) -> Result<u32, Fault> {
    std::env::var(variable).ok().and_then(|value| value.parse().ok()).ok_or_else(|| {
        let message = format!("{variable} is not set to a number; this command is for Slurm to run, as a hook");
        Fault::new(FaultKind::InvalidArgs, message)
    })
}
