//! Replaces a dynamic node, which is the only way to give it other GRES, and keeps what others have set on it.

use super::controller::Controller;
use super::memory::{Attributes, Remembered};
use super::node::Node;
use super::slurmd;
use super::snapshot::NodeSnapshot;
use crate::model::Fault;

/// What would be lost with the node and cannot be put back, if anything, and the next step.
pub async fn loss(controller: &Controller<'_>, node: &Node) -> Result<Option<String>, Fault> {
    let name = controller.node;
    let loss = match controller.reservation().await? {
        Some(reservation) => format!("the reservation {reservation}; take it out of that, or wait for its end"),
        None if node.awaits_reboot() => {
            format!("its pending reboot; wait for that, or run `scontrol cancel_reboot {name}`")
        }
        None => return Ok(None),
    };
    Ok(Some(format!("the dynamic node {name} has to be deleted to change its GRES, and would lose {loss}")))
}

/// Deletes the node, and has it register anew.
pub async fn replace(snapshot: &mut NodeSnapshot, node: &Node) -> Result<(), Fault> {
    // A node that has not got them back yet has only those of slurmd's options.
    if Attributes::load().is_none() {
        node.attributes.save()?;
    }
    slurmd::hold().await?;
    snapshot.controller().delete().await?;
    create(snapshot).await
}

/// Has a node that the controller lacks register, out of service.
pub async fn create(snapshot: &mut NodeSnapshot) -> Result<(), Fault> {
    if !slurmd::is_wanted().await {
        return Ok(());
    }
    snapshot.write_files().await?;
    snapshot.conf.options_for_creation(&snapshot.devices)?.iter().try_for_each(|options| options.save())?;
    slurmd::restart(&snapshot.controller(), Some(&snapshot.devices)).await?;
    snapshot.write_files().await.map(drop)
}

/// Gives a node that has been replaced the attributes and the partitions of the old one.
pub async fn restore(controller: &Controller<'_>, node: &Node) -> Result<(), Fault> {
    let Some(old) = Attributes::load() else { return Ok(()) };
    let new = &node.attributes.values;
    // Slurm takes the available features only along with the active ones.
    let is_due = |key: &str| old.values.get(key) != new.get(key);
    let due =
        old.values.iter().filter(|(key, _)| is_due(key) || (*key == "ActiveFeatures" && is_due("AvailableFeatures")));
    let pairs: Vec<String> = due.map(|(key, value)| format!("{key}={value}")).collect();
    if !pairs.is_empty() {
        controller.set(&pairs).await?;
    }
    // Read again, since a partition may go by the features.
    let Some(node) = controller.node().await? else { return Ok(()) };
    for partition in old.partitions.symmetric_difference(&node.attributes.partitions) {
        controller.set_membership(partition, old.partitions.contains(partition)).await?;
    }
    Attributes::forget();
    Ok(())
}
