//! The task prolog, which Slurm runs as the job's user before each task, and whose output edits the task's environment.

use std::collections::BTreeMap;

use super::given::Given;
use super::prolog::TIMEOUT;
use super::variables::number_in;
use crate::backoff::Backoff;
use crate::model::{Fault, FaultKind, join, slurm_job_cgroup};
use crate::slurm::memory::{Offer, Remembered};
use crate::terminal::reply::tell;
use crate::terminal::session::Session;

const NO_PROLOG: &str =
    "Slurm did not run `migctl slurm prolog` for it; `migctl doctor` on this node says what to write";

/// Keeps the task off the devices of its user's other jobs, and returns its own as CUDA names them. `None` leaves the
/// task as Slurm has set it up.
pub async fn task_prolog(session: &Session<'_>) -> Result<Option<String>, Fault> {
    let Some(offer) = Offer::load() else { return Ok(None) };
    let job = number_in("SLURM_JOB_ID")?;
    if std::fs::read_to_string("/proc/self/cgroup").is_ok_and(|cgroups| slurm_job_cgroup(&cgroups).is_some()) {
        // A failure only warns, because the device filter still keeps other users out.
        let confined = async { session.client().await?.confine_to_job().await }.await;
        confined.unwrap_or_else(|fault| tell(&format!("this task can open the devices of your other jobs: {fault}")));
    }
    // Slurm sets this only for a task that has a GPU or a shard.
    let visible = list("CUDA_VISIBLE_DEVICES").len();
    let step = Vec::from_iter(list("SLURM_STEP_GPUS").iter().filter_map(|number| number.parse().ok()));
    if visible == 0 {
        return Ok(None);
    }
    let problem = match await_prolog(job).await {
        Some(Given { problem: Some(problem), .. }) => problem,
        Some(Given { uuids, .. }) => return Ok(Some(of_task(&uuids, visible, &step))),
        None if step.is_empty() && list("SLURM_JOB_GPUS").is_empty() => return Ok(None),
        None => NO_PROLOG.to_owned(),
    };
    Err(Fault::new(FaultKind::NoLease, format!("job {job} has no device on {}: {problem}", offer.node)))
}

/// What the prolog has given the job. One that has to wait goes on in the background, and Slurm starts the tasks meanwhile.
async fn await_prolog(job: u32) -> Option<Given> {
    let mut pauses = Backoff::new(2 * TIMEOUT);
    loop {
        let given = Given::load(job);
        match pauses.next_pause().filter(|_| given == Some(Given::unfinished())) {
            Some(pause) => tokio::time::sleep(pause).await,
            None => return given,
        }
    }
}

fn list(variable: &str) -> Vec<String> {
    let value = std::env::var(variable).unwrap_or_default();
    value.split(',').filter(|word| !["", "NoDevFiles"].contains(word)).map(str::to_owned).collect()
}

/// The UUIDs for a task that has `visible` of the job's GPUs. A batch script has them all, and may have inherited the
/// `step` numbers of the job that submitted it.
fn of_task(uuids: &BTreeMap<usize, Vec<String>>, visible: usize, step: &[usize]) -> String {
    let is_part = visible < uuids.len() && !step.is_empty() && step.iter().all(|index| uuids.contains_key(index));
    join(uuids.iter().filter(|(index, _)| !is_part || step.contains(index)).flat_map(|(_, uuids)| uuids), ",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_gets_its_part_and_a_batch_script_gets_all() {
        let uuids = [(0, vec!["a".to_owned()]), (2, vec!["b".to_owned(), "c".to_owned()])].into();
        assert_eq!(of_task(&uuids, 1, &[2]), "b,c");
        assert_eq!([of_task(&uuids, 2, &[]), of_task(&uuids, 2, &[2])], ["a,b,c"; 2]);
    }
}
