//! What `plan` and `doctor` ask of Slurm.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::engine::context::Context;
use crate::host::UnitWait;
use crate::model::{Blocker, Fault, Finding, Settings, SlurmAnswer, SlurmQuestion, join};

/// How long `plan` and `doctor` wait. Slurm's commands give up on a controller that refuses them in less.
const READ_TIMEOUT: Duration = Duration::from_secs(15);

/// How the node stands. It changes nothing.
pub fn read(context: &Context) -> Result<SlurmAnswer, Fault> {
    context.host.ask_slurm(SlurmQuestion::Read, &UnitWait { timeout: READ_TIMEOUT, serial: false, cancel: None })
}

/// A plan's warning of the jobs that the change leaves running, and that Slurm may yet make the node wait for.
pub fn bystander_warning(allocated: &BTreeMap<String, String>, blockers: &[Blocker]) -> Option<String> {
    let names: BTreeSet<&String> = allocated.values().filter(|name| !blocks(name, blockers)).collect();
    (!names.is_empty()).then(|| {
        let names = join(names, ", ");
        format!("an apply does not wait for {names}, but the node may stay drained while any job has a GPU")
    })
}

pub fn findings(context: &Context, settings: &Settings) -> Vec<Finding> {
    match settings.slurm.enabled.then(|| read(context)) {
        None => Vec::new(),
        Some(Ok(answer)) => answer.findings,
        Some(Err(fault)) => vec![Finding::error("slurm", fault.message, "mend that, or every change is refused")],
    }
}

pub fn blocks(name: &str, blockers: &[Blocker]) -> bool {
    blockers.iter().any(|blocker| blocker.process.holder.as_deref() == Some(name))
}
