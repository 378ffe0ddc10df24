//! Keeping the node out of service and letting it back, without ever lifting what someone else has set.
//!
//! Call all of it under the lock.

use super::controller::{Controller, Drain, Node, SILENT};
use super::memory::{Agreement, Remembered};
use crate::model::Fault;

pub const CHANGING: &str = "the MIG layout is changing";

/// Keeps the node out of service: as migd, or else under the reason that someone else gave.
pub async fn keep(controller: &Controller<'_>, node: &Node, why: &str) -> Result<(), Fault> {
    match note_other_reason(node)? {
        Some(reason) => controller.drain_as(node, &reason).await,
        None => controller.drain(node, why).await,
    }
}

/// Undoes `keep`. Returns the reason for which the node stays out of service, if it does.
pub async fn lift(controller: &Controller<'_>, node: &Node) -> Result<Option<String>, Fault> {
    let Some(reason) = note_other_reason(node)? else {
        if node.drain().is_some() {
            controller.resume().await?;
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
