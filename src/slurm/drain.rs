//! Keeping the node out of service and letting it back, without ever lifting what someone else has set.
//!
//! Call all of it under the lock.

use super::controller::Controller;
use super::memory::{Agreement, PendingReboot, Remembered};
use super::node::{Drain, Node, SILENT};
use crate::model::Fault;

pub const CHANGING: &str = "the MIG layout is changing";

/// Keeps the node out of service: as migd, or else under the reason that someone else gave.
pub async fn keep(controller: &Controller<'_>, node: &Node, why: &str) -> Result<(), Fault> {
    if node.drain().is_none() {
        PendingReboot::forget();
        if node.awaits_reboot() {
            PendingReboot { reason: node.reason.clone() }.save()?;
        }
    }
    match note_other_reason(node)? {
        Some(reason) => controller.drain_as(node, &reason).await,
        None => controller.drain(node, why).await,
    }
}

/// Undoes `keep`. Returns the reason for which the node stays out of service, if it does.
pub async fn lift(controller: &Controller<'_>, node: &Node) -> Result<Option<String>, Fault> {
    let Some(reason) = note_other_reason(node)? else {
        if node.drain().is_some() {
            reopen(controller, node).await?;
            // It takes jobs only once slurmd has answered again.
            controller.await_node(async |node| node.is_some_and(Node::responds)).await;
            tracing::info!("resumed {} with Gres={}", controller.node, node.gres);
        }
        return Ok(None);
    };
    if node.reason != reason {
        controller.drain_as(node, &reason).await?;
    }
    let stays_out = reason != SILENT || node.is_down();
    if reason == SILENT && node.is_drained() {
        controller.undrain().await?;
    }
    remember(None)?;
    Ok(stays_out.then_some(reason))
}

/// Whether Slurm has to reboot the node before migd's drain is lifted. A request that came during that drain may have
/// been one for `ASAP`, whose own drain Slurm does not show.
pub fn lasts_until_reboot(node: &Node) -> bool {
    node.is_rebooting() || (node.awaits_reboot() && PendingReboot::load().is_none())
}

/// Takes back migd's own drain. `RESUME` would also cancel a reboot, so only a node that is down gets it.
async fn reopen(controller: &Controller<'_>, node: &Node) -> Result<(), Fault> {
    if node.is_down() && !node.awaits_reboot() {
        return controller.resume().await;
    }
    controller.undrain().await?;
    if let Some(pending) = PendingReboot::load().filter(|pending| node.awaits_reboot() && !pending.reason.is_empty()) {
        controller.set(&[format!("Reason={}", pending.reason)]).await?;
    }
    Ok(())
}

/// Stores and returns the reason of a drain that is not migd's to lift, so that it is known if Slurm overwrites it.
pub fn note_other_reason(node: &Node) -> Result<Option<String>, Fault> {
    let reason = match node.drain() {
        None => None,
        Some(Drain::Other) => Some(node.reason.clone()),
        Some(Drain::Migd | Drain::Gres) => return Ok(Agreement::load().and_then(|known| known.other_drain)),
    };
    remember(reason.clone()).map(|()| reason)
}

fn remember(other_drain: Option<String>) -> Result<(), Fault> {
    let known = Agreement::load().unwrap_or_default();
    if known.other_drain == other_drain { Ok(()) } else { Agreement { other_drain, ..known }.save() }
}
