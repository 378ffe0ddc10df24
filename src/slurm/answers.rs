//! The steps before a change: what Slurm has given away, and the drain.

use super::conf::devices::{Device, gres_value};
use super::controller::{Jobs, name_jobs};
use super::daemons;
use super::drain::{self, CHANGING};
use super::node::{Drain, Node};
use super::refusal::refusal;
use super::snapshot::{CHECK, NodeSnapshot, unready_for_jobs};
use super::update::release_slurmd_for;
use crate::model::{Fault, FaultKind, Finding, SlurmAnswer};

/// The node's jobs, refusals and findings. It changes nothing in Slurm.
pub async fn read(snapshot: &NodeSnapshot) -> Result<SlurmAnswer, Fault> {
    let node = snapshot.node().await?;
    let refusal = refusal(snapshot, node.as_ref()).await?;
    let unready_for_shards = unready_for_jobs(&snapshot.conf).await?.map(|why| Fault::new(FaultKind::Vetoed, why));
    let Some(node) = node else {
        let finding =
            Finding::warning(CHECK, "this dynamic node has not registered with Slurm", "systemctl start slurmd");
        return Ok(SlurmAnswer { findings: vec![finding], refusal, unready_for_shards, ..SlurmAnswer::default() });
    };
    let jobs = snapshot.controller().jobs(&node).await?;
    let findings = [finding(snapshot, &node, refusal.as_ref())?].into_iter().chain(snapshot.unused_pools()).collect();
    Ok(SlurmAnswer { findings, refusal, unready_for_shards, ..allocations(snapshot, &node, &jobs).await })
}

/// Drains the node, unless Slurm could not be told of other devices afterwards.
pub async fn drain(snapshot: &mut NodeSnapshot) -> Result<SlurmAnswer, Fault> {
    let node = snapshot.node().await?;
    if let refusal @ Some(_) = refusal(snapshot, node.as_ref()).await? {
        return Ok(SlurmAnswer { refusal, ..read(snapshot).await? });
    }
    snapshot.conf.rehearse()?;
    let Some(mut node) = node else { return Ok(SlurmAnswer::default()) };
    snapshot.note_running_slurmd(&node).await?;
    let was_drained = node.is_drained();
    if !was_drained {
        // Start the follower before the drain, so that the node is resumed whatever becomes of the job.
        daemons::start_follower().await?;
    }
    drain::keep(&snapshot.controller(), &node, CHANGING).await?;
    if !was_drained {
        node = snapshot.node().await?.unwrap_or(node);
    }
    let jobs = snapshot.controller().jobs(&node).await?;
    release_slurmd_for(snapshot, &jobs.ids).await?;
    Ok(allocations(snapshot, &node, &jobs).await)
}

async fn allocations(snapshot: &NodeSnapshot, node: &Node, jobs: &Jobs) -> SlurmAnswer {
    let numbering = if jobs.holders.is_empty() { None } else { snapshot.numbering(node).await };
    let devices: Vec<Device> = [&snapshot.devices[..], &snapshot.beside_pools].concat();
    standing(&snapshot.conf.node, node, jobs, &devices, numbering)
}

/// How a node stands. `numbering` has the files of slurmd's devices by their numbers, where those are known.
pub fn standing(
    name: &str,
    node: &Node,
    jobs: &Jobs,
    devices: &[Device],
    numbering: Option<Vec<String>>,
) -> SlurmAnswer {
    let mut answer = SlurmAnswer {
        running: (!jobs.ids.is_empty()).then(|| name_jobs(&jobs.ids)),
        offers_gpus: !node.gpus().is_empty(),
        in_service_as: (node.drain().is_none() && node.responds()).then(|| name.to_owned()),
        ..SlurmAnswer::default()
    };
    if jobs.holders.is_empty() && !node.has_unplaced_shares() {
        return answer;
    }
    let is_usable =
        |files: &Vec<String>| !node.has_unplaced_shares() && jobs.holders.keys().all(|index| *index < files.len());
    answer.allocated = match numbering.filter(is_usable) {
        Some(files) => {
            let held = jobs.holders.iter().filter_map(|(index, job)| {
                let device = devices.iter().find(|device| Some(&device.files) == files.get(*index))?;
                Some((device.uuid.clone(), name_jobs(job.as_slice())))
            });
            held.collect()
        }
        None => {
            answer
                .warnings
                .push("Slurm does not report which devices its jobs have here, so all count as busy".to_owned());
            devices.iter().map(|device| (device.uuid.clone(), name_jobs(&jobs.ids))).collect()
        }
    };
    answer
}

fn finding(snapshot: &NodeSnapshot, node: &Node, refusal: Option<&Fault>) -> Result<Finding, Fault> {
    let name = &snapshot.conf.node;
    let is_migds = node.drain() == Some(Drain::Migd);
    let remedy = match is_migds {
        true => format!("see the drain reason, {:?}, and `journalctl -u migd-slurm`", node.reason),
        false => "restore the GPUs with `migctl reapply`, or update Slurm with `systemctl start migd-slurm`".to_owned(),
    };
    if let Some(obstacle) = &snapshot.obstacle {
        let message = format!("migd cannot update Slurm's GRES for {name}");
        return Ok(Finding::error(CHECK, message, obstacle));
    }
    if !snapshot.agrees(node) {
        let actual_gres = gres_value(&snapshot.devices, &node.gres);
        let message = match node.is_invalid() {
            true => format!("Slurm has refused the registration of {name}, whose GPUs are Gres={actual_gres}"),
            false => format!("Slurm has Gres={} for {name}, and its GPUs are Gres={actual_gres}", node.gres),
        };
        return Ok(Finding::error(CHECK, message, remedy));
    }
    Ok(match snapshot.conf.edits(&snapshot.devices)?.files().next() {
        Some(file) => Finding::error(CHECK, format!("{} does not describe the GPUs", file.path.display()), remedy),
        None if is_migds => Finding::warning(CHECK, format!("migd keeps {name} drained"), remedy),
        None => match refusal {
            Some(refusal) => Finding::warning(
                CHECK,
                format!("a change of the GPUs of {name} would be refused"),
                refusal.message.clone(),
            ),
            None => Finding::ok(CHECK, format!("Slurm's GRES for {name} match its GPUs")),
        },
    })
}
