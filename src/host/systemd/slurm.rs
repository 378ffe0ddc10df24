//! Puts a question to Slurm through a unit, and reads what that leaves.

use super::jobs;
use super::manager::Manager;
use super::names::GATE_UNIT;
use crate::host::{UnitWait, Verb};
use crate::model::{Fault, FaultKind, SlurmAnswer, SlurmQuestion};

pub async fn ask(manager: &Manager, question: SlurmQuestion, wait: &UnitWait<'_>) -> Result<SlurmAnswer, Fault> {
    if question == SlurmQuestion::Update && manager.gate_is_closed().await? {
        return Err(Fault::new(FaultKind::Busy, format!("slurmd cannot start until {GATE_UNIT} has ended")));
    }
    // Readers share a run. A job must not take the answer of one that began before it asked.
    let verb = if question == SlurmQuestion::Read { Verb::Start } else { Verb::Restart };
    let unit = question.unit();
    if let Some(fault) = Fault::combine(&jobs::run_batch(manager, verb, std::slice::from_ref(&unit), Some(wait)).await?)
    {
        return Err(fault.within("Slurm has not answered"));
    }
    let path = question.answer_file();
    let answer = std::fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
    answer.map_err(|error| {
        Fault::new(FaultKind::Storage, format!("cannot read {}: {error}; see `journalctl -u {unit}`", path.display()))
    })?
}
