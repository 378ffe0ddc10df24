//! The jobs that run on through a change, and for which the node has to stay drained.

use std::time::{Duration, Instant};

use super::conf::devices::{Device, gpu_node};
use super::controller::{Jobs, name_jobs};
use super::memory::Start;
use super::node::Node;
use super::slurmd;
use super::snapshot::NodeSnapshot;
use crate::model::Fault;

/// The pause before a slurmd that gave no numbering is asked again.
const NUMBERING_RETRY: Duration = Duration::from_secs(60);

/// How a new slurmd would number the devices, once that has been asked.
#[derive(Default)]
pub struct NextNumbering {
    files: Option<Vec<String>>,
    asked: Option<Instant>,
}

/// Names the jobs that have to end before Slurm hears of the new devices, and says why.
pub async fn awaited(
    snapshot: &NodeSnapshot,
    node: &Node,
    jobs: &Jobs,
    next: &mut NextNumbering,
) -> Result<Option<String>, Fault> {
    let waiting = |ids: &[u64], why| Some(format!("waiting for {} to end, because {why}", name_jobs(ids)));
    if let Some(ids) = harmed(snapshot, node, jobs, next).await? {
        return Ok(waiting(&ids, "Slurm cannot take the new GRES until then"));
    }
    if snapshot.loses_shards(node)
        && slurmd::recounts_old_shards(&snapshot.conf).await?
        && let Some(id) = snapshot.controller().last_job_with_shards().await?
    {
        return Ok(Some(format!(
            "waiting for the controller to forget job {id}, MinJobAge after its end, because it can crash if the \
             shards of a job that it remembers change"
        )));
    }
    let ids = unconstrained(snapshot, node, jobs).await;
    Ok(waiting(&ids, "ConstrainDevices would not deny a running job the new devices").filter(|_| !ids.is_empty()))
}

/// The jobs that Slurm would kill, or lose track of, if it heard of the new devices now.
///
/// It remembers a job's devices as positions in the node's list. A controller that starts with a list of another
/// length kills each job that has one, and a dynamic node cannot be replaced under any job at all.
async fn harmed(
    snapshot: &NodeSnapshot,
    node: &Node,
    jobs: &Jobs,
    next: &mut NextNumbering,
) -> Result<Option<Vec<u64>>, Fault> {
    let ids = if snapshot.must_replace(node) || node.has_unplaced_shares() {
        jobs.ids.clone()
    } else if jobs.holders.is_empty() || numbers_hold(snapshot, node, jobs, next).await? {
        return Ok(None);
    } else {
        jobs.with_devices()
    };
    Ok((!ids.is_empty() || !jobs.holders.is_empty()).then_some(ids))
}

/// Whether a new slurmd would have as many devices as the old, and each job's under its old number.
async fn numbers_hold(
    snapshot: &NodeSnapshot,
    node: &Node,
    jobs: &Jobs,
    next: &mut NextNumbering,
) -> Result<bool, Fault> {
    if node.device_count() != snapshot.devices.len() || snapshot.loses_shards(node) {
        return Ok(false);
    }
    let Some(old) = snapshot.numbering(node).await else { return Ok(false) };
    if next.files.is_none() && next.asked.is_none_or(|asked| asked.elapsed() > NUMBERING_RETRY) {
        *next = NextNumbering { files: snapshot.next_numbering().await?, asked: Some(Instant::now()) };
    }
    let new = next.files.as_deref().unwrap_or_default();
    Ok(jobs.holders.keys().all(|index| old.get(*index).is_some_and(|files| new.get(*index) == Some(files))))
}

/// The jobs that could open a new device although Slurm constrains devices.
///
/// A job is denied only the device nodes that slurmd listed when the job started. A new instance has other capability
/// nodes, so only its GPU's own node guards it. That is open to the jobs on that GPU, or to all if it was not listed.
async fn unconstrained(snapshot: &NodeSnapshot, node: &Node, jobs: &Jobs) -> Vec<u64> {
    if !snapshot.conf.constrains_devices || jobs.ids.is_empty() {
        return Vec::new();
    }
    let listed = Start::last_devices().unwrap_or_default();
    let is_new = |device: &&Device| listed.iter().all(|old| old.files != device.files);
    let changed: Vec<&str> = snapshot.devices.iter().filter(is_new).map(|device| gpu_node(&device.files)).collect();
    if changed.is_empty() {
        return Vec::new();
    }
    if changed.iter().any(|gpu| listed.iter().all(|old| gpu_node(&old.files) != *gpu)) {
        return jobs.ids.clone();
    }
    let numbering = snapshot.numbering(node).await.unwrap_or_default();
    let is_near = |index: &usize| numbering.get(*index).is_none_or(|files| changed.contains(&gpu_node(files)));
    let near: Vec<Option<u64>> = jobs.holders.iter().filter(|(index, _)| is_near(index)).map(|(_, id)| *id).collect();
    jobs.ids.iter().copied().filter(|id| near.contains(&Some(*id)) || near.contains(&None)).collect()
}
