//! Brings Slurm's files, slurmd and the controller into agreement with the GPUs, and only then resumes the node.
//!
//! Each pass starts from what it finds, so one that is killed anywhere is finished by the next.

use super::bystanders::{self, NextNumbering};
use super::controller::{Drain, Node};
use super::daemons::{self, SLURMCTLD};
use super::drain::{self, CHANGING};
use super::memory::{Agreement, Held, Permit, Remembered, Reminder, Start, now};
use super::slurmd;
use super::snapshot::NodeSnapshot;
use crate::model::Fault;
use crate::slurm::conf::devices::{Device, gres_value};

const UNREGISTERED: &str = "slurmd has to register the new devices; see `systemctl status slurmd`";

/// How a pass left the node.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Nothing is left for migd to do.
    Agreed,
    /// The same, but the node is out of service for this reason of someone else's.
    LeftDrained(String),
    /// The node stays drained until this is done.
    Waiting(String),
}

/// What has been tried for a list of devices. A restart that did not help is not made again and again.
#[derive(Default)]
pub struct Attempts {
    devices: Vec<Device>,
    controller: bool,
    slurmd: bool,
    numbering: NextNumbering,
}

/// Makes one pass. Call it under the lock.
pub async fn update(snapshot: &mut NodeSnapshot, attempts: &mut Attempts) -> Result<Outcome, Fault> {
    if attempts.devices != snapshot.devices {
        *attempts = Attempts { devices: snapshot.devices.clone(), ..Attempts::default() };
    }
    Permit::forget();
    let mut why = None;
    match snapshot.node().await? {
        None => match snapshot.obstacle {
            Some(obstacle) => return Ok(Outcome::Waiting(obstacle.to_owned())),
            None => create(snapshot).await?,
        },
        Some(node) => {
            drain::note_other_reason(&node)?;
            snapshot.note_running_slurmd(&node).await?;
            if is_out_of_date(snapshot, &node).await {
                if node.drain() != Some(Drain::Migd) {
                    drain::keep(&snapshot.controller(), &node, CHANGING).await?;
                }
                why = mend(snapshot, attempts).await.unwrap_or_else(|fault| Some(fault.message));
            }
        }
    }
    conclude(snapshot, why).await
}

async fn is_out_of_date(snapshot: &NodeSnapshot, node: &Node) -> bool {
    let files_are_right = snapshot.conf.edits(&snapshot.devices).is_ok_and(|edits| edits.are_none());
    snapshot.obstacle.is_some()
        || !snapshot.agrees(node)
        || !files_are_right
        || slurmd::is_stale(&snapshot.devices).await
        // Jobs outlast a slurmd that someone has stopped.
        || (snapshot.conf.constrains_devices && slurmd::had_other_files(&snapshot.devices))
}

/// Works on a node that is drained. Returns what it has to wait for, if anything.
async fn mend(snapshot: &mut NodeSnapshot, attempts: &mut Attempts) -> Result<Option<String>, Fault> {
    // Read again, since a job may have started before the drain.
    let Some(node) = snapshot.node().await? else { return Ok(Some(CHANGING.to_owned())) };
    let jobs = snapshot.controller().jobs(&node).await?;
    let obstacle = match snapshot.obstacle {
        Some(obstacle) => Some(obstacle.to_owned()),
        None => bystanders::awaited(snapshot, &node, &jobs, &mut attempts.numbering).await?,
    };
    if obstacle.is_some() {
        release_slurmd_for(snapshot, &jobs.ids).await?;
        return Ok(obstacle);
    }
    if snapshot.conf.is_dynamic() && !snapshot.agrees(&node) {
        if attempts.controller {
            return Ok(Some("the node registers with other GRES than slurmd's options have".to_owned()));
        }
        slurmd::hold().await?;
        snapshot.controller().delete().await?;
        create(snapshot).await?;
        attempts.controller = true;
        return Ok(None);
    }
    let is_rewritten = snapshot.conf.edits(&snapshot.devices)?.files().next().is_some();
    let set_gres =
        format!("set Gres={} for {} in slurm.conf", gres_value(&snapshot.devices, &node.gres), snapshot.conf.node);
    if !snapshot.write_files()? {
        release_slurmd_for(snapshot, &jobs.ids).await?;
        return Ok(Some(format!("{set_gres} on this node and on the controller, then restart slurmctld")));
    }
    if !snapshot.agrees(&node) && !attempts.controller && snapshot.conf.is_read_by_the_only_controller() {
        attempts.controller = restart_controller(snapshot).await?;
    }
    // A controller that has been restarted may show the old devices until slurmd registers, and is slow to ask it to.
    let is_due = is_rewritten || !attempts.slurmd || node.slurmd_start.is_none() || Held::load().is_some();
    if (is_due || slurmd::is_stale(&snapshot.devices).await) && slurmd::is_wanted().await {
        slurmd::restart(&snapshot.controller(), Some(&snapshot.devices)).await?;
        attempts.slurmd = true;
    }
    let is_refused =
        snapshot.node().await?.is_some_and(|node| slurmd::has_registered(&node) && !snapshot.agrees(&node));
    Ok(is_refused.then(|| format!("{set_gres} on the controller, then restart slurmctld")))
}

/// Restarts the controller, and says whether there is one on this host.
async fn restart_controller(snapshot: &NodeSnapshot) -> Result<bool, Fault> {
    if !daemons::is_active(SLURMCTLD).await {
        return Ok(false);
    }
    // Or the new controller would have the old slurmd register.
    slurmd::hold().await?;
    tracing::info!("restarting {SLURMCTLD}");
    daemons::restart(SLURMCTLD).await?;
    snapshot.controller().await_node(async |node| node.is_some()).await;
    Ok(true)
}

/// Starts a slurmd that is held, if there are jobs. None can end without it, and the controller would never hear of
/// those that a reboot has ended.
pub async fn release_slurmd_for(snapshot: &NodeSnapshot, jobs: &[u64]) -> Result<(), Fault> {
    let is_due = Reminder::load().is_some_and(|reminder| reminder.due < now().as_secs()) && slurmd::runs().await;
    if jobs.is_empty() || !(is_due || Held::load().is_some()) {
        return Ok(());
    }
    // Within one boot the old lines still name files that exist, and keep the numbers that the jobs know.
    if Start::load().is_none() {
        if snapshot.obstacle.is_none() {
            snapshot.conf.edits(&snapshot.devices)?.gres.iter().try_for_each(|file| file.save())?;
        }
        // A controller that has just booted too overlooks the first registration, and is slow to ask for another.
        Reminder { due: now().as_secs() + snapshot.conf.batch_grace_seconds() }.save()?;
    }
    slurmd::restart(&snapshot.controller(), None).await?;
    if is_due {
        Reminder::forget();
    }
    Ok(())
}

/// Has a dynamic node that the controller lacks register, out of service.
async fn create(snapshot: &mut NodeSnapshot) -> Result<(), Fault> {
    if !slurmd::is_wanted().await {
        return Ok(());
    }
    snapshot.write_files()?;
    snapshot.conf.options_for_creation(&snapshot.devices)?.iter().try_for_each(|options| options.save())?;
    slurmd::restart(&snapshot.controller(), Some(&snapshot.devices)).await?;
    snapshot.write_files().map(drop)
}

/// Resumes a node that is true, or else says in its drain reason what it waits for.
async fn conclude(snapshot: &NodeSnapshot, mut why: Option<String>) -> Result<Outcome, Fault> {
    let Some(mut node) = snapshot.node().await? else { return Ok(Outcome::Waiting(UNREGISTERED.to_owned())) };
    if why.is_none() && Held::load().is_some() {
        slurmd::restart(&snapshot.controller(), Some(&snapshot.devices)).await?;
        node = snapshot.node().await?.unwrap_or(node);
    }
    if why.is_none() {
        let is_migds = drain::note_other_reason(&node)?.is_none() && node.drain().is_some();
        let is_true = async || slurmd::has_registered(&node) && !node.is_invalid() && slurmd::runs().await;
        if !snapshot.agrees(&node) || (is_migds && !is_true().await) {
            why = Some(UNREGISTERED.to_owned());
        }
    }
    if let Some(why) = why {
        drain::keep(&snapshot.controller(), &node, &why).await?;
        return Ok(Outcome::Waiting(why));
    }
    Reminder::forget();
    if !snapshot.was_agreed() {
        Agreement { devices: snapshot.devices.clone(), ..Agreement::load().unwrap_or_default() }.save()?;
    }
    // Learnt now, because an instance that vanishes would make it too late.
    snapshot.numbering(&node).await;
    Ok(drain::lift(&snapshot.controller(), &node).await?.map_or(Outcome::Agreed, Outcome::LeftDrained))
}
