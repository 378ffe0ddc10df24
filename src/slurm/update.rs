//! Brings Slurm's files, slurmd and the controller into agreement with the GPUs, and only then resumes the node.
//!
//! Each pass starts from what it finds, so one that is killed anywhere is finished by the next.

use super::bystanders::{self, NextNumbering};
use super::conf::devices::{Device, gres_value};
use super::drain::{self, CHANGING};
use super::memory::{Agreement, Held, Permit, Rejected, Remembered, Reminder, Start, now};
use super::node::{Drain, Node};
use super::refusal::{SHARES, has_foreign_shares};
use super::snapshot::{NodeSnapshot, Written};
use super::{dynamic, reload, slurmd};
use crate::model::Fault;

const REBOOT: &str = "Slurm has been asked to reboot the node";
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
    /// Why the controller could not be made to tie new shards to their GPUs.
    untied: Option<Fault>,
}

/// Makes one pass. Call it under the lock.
pub async fn update(snapshot: &mut NodeSnapshot, attempts: &mut Attempts) -> Result<Outcome, Fault> {
    if attempts.devices != snapshot.devices {
        *attempts = Attempts { devices: snapshot.devices.clone(), ..Attempts::default() };
    }
    Permit::forget();
    let mut why = None;
    match snapshot.node().await? {
        None => match &snapshot.obstacle {
            Some(obstacle) => return Ok(Outcome::Waiting(obstacle.clone())),
            None => dynamic::create(snapshot).await?,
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
    conclude(snapshot, why, attempts).await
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

/// Updates Slurm's files, the controller and slurmd while the node is drained. Returns what it has to wait for, if
/// anything.
async fn mend(snapshot: &mut NodeSnapshot, attempts: &mut Attempts) -> Result<Option<String>, Fault> {
    // Read again, since a job may have started before the drain.
    let Some(node) = snapshot.node().await? else { return Ok(Some(CHANGING.to_owned())) };
    let jobs = snapshot.controller().jobs(&node).await?;
    let obstacle = match obstacle(snapshot, &node).await? {
        Some(obstacle) => Some(obstacle),
        None => bystanders::awaited(snapshot, &node, &jobs, &mut attempts.numbering).await?,
    };
    if obstacle.is_some() {
        release_slurmd_for(snapshot, &jobs.ids).await?;
        return Ok(obstacle);
    }
    if snapshot.must_replace(&node) {
        if attempts.controller {
            return Ok(Some("the node registers with other GRES than slurmd's options have".to_owned()));
        }
        dynamic::replace(snapshot, &node).await?;
        attempts.controller = true;
        return Ok(None);
    }
    let is_rewritten = snapshot.conf.needs_edits(&snapshot.devices)?;
    let reload = reload::by_hand(snapshot).await?;
    let set_gres =
        format!("set Gres={} for {} in slurm.conf", gres_value(&snapshot.devices, &node.gres), snapshot.conf.node);
    if !snapshot.write_files().await? {
        release_slurmd_for(snapshot, &jobs.ids).await?;
        return Ok(Some(format!("{set_gres} on this node and on the controller, then {reload}")));
    }
    if !snapshot.agrees(&node)
        && !attempts.controller
        && !has_foreign_shares(snapshot, &node)
        && reload::is_possible(snapshot).await
    {
        reload::reload(snapshot).await?;
        attempts.controller = true;
    }
    // A controller that has been restarted may show the old devices until slurmd registers, and is slow to ask it to.
    let is_due = is_rewritten || !attempts.slurmd || node.slurmd_start.is_none() || Held::load().is_some();
    if (is_due || slurmd::is_stale(&snapshot.devices).await) && slurmd::is_wanted().await {
        slurmd::restart(&snapshot.controller(), Some(&snapshot.devices)).await?;
        attempts.slurmd = true;
    }
    let is_refused =
        snapshot.node().await?.is_some_and(|node| slurmd::has_registered(&node) && !snapshot.agrees(&node));
    Ok(is_refused.then(|| format!("{set_gres} on the controller, then {reload}")))
}

/// Why Slurm cannot be told of the devices, whatever jobs run. An apply is refused for most of these, but a boot
/// is not.
async fn obstacle(snapshot: &NodeSnapshot, node: &Node) -> Result<Option<String>, Fault> {
    if let Some(obstacle) = &snapshot.obstacle {
        return Ok(Some(obstacle.clone()));
    }
    let needs_edits = snapshot.conf.needs_edits(&snapshot.devices)?;
    let is_replaced = snapshot.must_replace(node);
    if has_foreign_shares(snapshot, node) && (needs_edits || is_replaced) {
        return Ok(Some(SHARES.to_owned()));
    }
    if is_replaced {
        return dynamic::loss(&snapshot.controller(), node).await;
    }
    Ok(Rejected::load().filter(|it| needs_edits && it.devices == snapshot.devices).map(|it| it.message))
}

/// Starts a slurmd that is held, if there are jobs. None can end without it, and the controller would never hear of
/// those that a reboot has ended.
pub async fn release_slurmd_for(snapshot: &mut NodeSnapshot, jobs: &[u64]) -> Result<(), Fault> {
    let is_due = Reminder::load().is_some_and(|reminder| reminder.due < now().as_secs()) && slurmd::runs().await;
    if jobs.is_empty() || !(is_due || Held::load().is_some()) {
        return Ok(());
    }
    // Within one boot the old lines still name files that exist, and keep the numbers that the jobs know.
    if Start::load().is_none() {
        // The controller must not lose the shards of jobs that it remembers.
        if snapshot.obstacle.is_none() && !snapshot.conf.has_own_shards() {
            snapshot.write_files_for(&snapshot.devices.clone(), Written::OnlyGresConf).await?;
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

/// Resumes a node whose GRES match its GPUs, or else says in its drain reason what it waits for.
async fn conclude(snapshot: &NodeSnapshot, mut why: Option<String>, attempts: &mut Attempts) -> Result<Outcome, Fault> {
    let Some(mut node) = snapshot.node().await? else { return Ok(Outcome::Waiting(UNREGISTERED.to_owned())) };
    if let Err(fault) = dynamic::restore(&snapshot.controller(), &node).await {
        why = why.or(Some(fault.message));
    }
    if why.is_none() && Held::load().is_some() {
        slurmd::restart(&snapshot.controller(), Some(&snapshot.devices)).await?;
        node = snapshot.node().await?.unwrap_or(node);
    }
    if why.is_none() {
        let is_migds = drain::note_other_reason(&node)?.is_none() && node.drain().is_some();
        let is_registered = async || slurmd::has_registered(&node) && !node.is_invalid() && slurmd::runs().await;
        if !snapshot.agrees(&node) || (is_migds && !is_registered().await) {
            why = Some(UNREGISTERED.to_owned());
        } else if is_migds && drain::lasts_until_reboot(&node) {
            why = Some(REBOOT.to_owned());
        } else if let Err(fault) = snapshot.tell_hooks().await {
            why = Some(fault.message);
        } else if snapshot.gains_shards() && slurmd::unties_new_shards(&snapshot.conf).await? {
            if attempts.untied.is_none() {
                attempts.untied = reload::tie_shards(snapshot).await.err();
                node = snapshot.node().await?.unwrap_or(node);
            }
            why = attempts.untied.as_ref().map(|fault| format!("{fault}; mend that, and run `migctl reapply`"));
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
    // Store the numbering now, because it cannot be found once an instance has vanished.
    snapshot.numbering(&node).await;
    Ok(drain::lift(&snapshot.controller(), &node).await?.map_or(Outcome::Agreed, Outcome::LeftDrained))
}
