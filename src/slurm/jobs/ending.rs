//! Ends a job's leases: in its epilog, or else once the controller no longer has the job.

use std::time::{Duration, SystemTime};

use super::given::Given;
use super::variables::number_in;
use crate::api::Client;
use crate::model::{Fault, FaultKind, Lease};
use crate::slurm::controller::Controller;
use crate::slurm::memory::{Offer, Remembered};
use crate::terminal::reply::tell;
use crate::terminal::session::Session;

const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

/// Ends the job's leases. If that fails, the sweep ends them.
pub async fn epilog(session: &Session<'_>) -> Result<(), Fault> {
    let job = number_in("SLURM_JOB_ID")?;
    if Given::exists(job) { end(&*session.client().await?, job).await } else { Ok(()) }
}

/// Sweeps for as long as this node makes instances for jobs. It asks nobody while no job has any.
pub async fn keep_sweeping(session: &Session<'_>) {
    while let Some(offer) = Offer::load() {
        if !Given::jobs_before(SystemTime::now()).is_empty() {
            let swept = sweep(session, &offer.controller()).await;
            swept.err().into_iter().for_each(|fault| tell(&fault.message));
        }
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

/// Ends the leases of the jobs that the controller no longer has on this node, and returns those that it has.
pub async fn sweep(session: &Session<'_>, controller: &Controller<'_>) -> Result<Vec<u64>, Fault> {
    let asked = SystemTime::now();
    let running = controller.allocated_jobs().await?;
    for job in Given::jobs_before(asked).into_iter().filter(|job| !running.contains(&u64::from(*job))) {
        tell(&format!("Slurm no longer has job {job} on this node, so its leases end"));
        end(&*session.client().await?, job).await?;
    }
    Ok(running)
}

async fn end(client: &dyn Client, job: u32) -> Result<(), Fault> {
    release(client, job, &[]).await?;
    Given::forget(job);
    Ok(())
}

/// Releases a job's leases, except for those in `kept`. One that is busy ends when it falls idle.
pub async fn release(client: &dyn Client, job: u32, kept: &[u64]) -> Result<(), Fault> {
    let is_due = |lease: &Lease| lease.job == Some(job) && !kept.contains(&lease.id);
    let ids: Vec<String> =
        client.leases().await?.leases.into_iter().filter(is_due).map(|it| it.id.to_string()).collect();
    let answers = futures_util::future::join_all(ids.iter().map(|id| client.release(id, false))).await;
    let is_failure = |fault: &Fault| !matches!(fault.kind, FaultKind::InUse | FaultKind::NoLease);
    answers.into_iter().filter_map(Result::err).find(is_failure).map_or(Ok(()), Err)
}
