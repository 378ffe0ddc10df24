//! Has a controller on this host read the new files, and never leaves it down.

use super::daemons::{self, SLURMCTLD};
use super::memory::{Agreement, Rejected, Remembered, Start};
use super::slurmd;
use super::snapshot::NodeSnapshot;
use crate::model::{Fault, FaultKind};

/// Whether the cluster's only controller runs on this host, and so reads the files that migd writes.
pub async fn is_possible(snapshot: &NodeSnapshot) -> bool {
    !snapshot.conf.is_dynamic() && snapshot.conf.is_read_by_the_only_controller() && daemons::is_active(SLURMCTLD).await
}

/// What a person does to have a controller read its files.
pub async fn by_hand(snapshot: &NodeSnapshot) -> Result<&'static str, Fault> {
    let restarts = slurmd::needs_controller_restart(&snapshot.conf).await?;
    Ok(if restarts { "restart slurmctld" } else { "run `scontrol reconfigure`" })
}

/// Whether the controller would be restarted with edits of someone else's, which it might not survive.
pub async fn would_risk_controller(snapshot: &NodeSnapshot) -> Result<bool, Fault> {
    Ok(is_possible(snapshot).await
        && slurmd::needs_controller_restart(&snapshot.conf).await?
        && snapshot.controller().has_other_config().await?)
}

/// Has the controller read its files. If it fails at that, it gets back those of the old devices.
pub async fn reload(snapshot: &mut NodeSnapshot) -> Result<(), Fault> {
    // Stop slurmd first, or it would register its old devices with the new controller.
    slurmd::hold().await?;
    let Err(fault) = take_files(snapshot).await else { return Ok(()) };
    let message =
        format!("slurmctld failed with the new GRES: {fault}; fix the error in its journal, and run `migctl reapply`");
    let noted = Rejected { devices: snapshot.devices.clone(), message: message.clone() }.save();
    let old = Start::last_devices().or_else(|| Some(Agreement::load()?.devices).filter(|it| !it.is_empty()));
    let put_back = old.map_or(Ok(()), |old| snapshot.put_back_files(&old));
    if !daemons::is_active(SLURMCTLD).await {
        daemons::restart(SLURMCTLD).await?;
        await_controller(snapshot, true).await?;
    }
    noted.and(put_back).and(Err(Fault::new(FaultKind::Unit, message)))
}

/// Has the controller start once more, now that the node has registered its first shards. This also reaches a
/// controller on another host, whose administrator has just reconfigured it for those shards.
pub async fn tie_shards(snapshot: &NodeSnapshot) -> Result<(), Fault> {
    slurmd::hold().await?;
    take_files(snapshot).await?;
    slurmd::restart(&snapshot.controller(), Some(&snapshot.devices)).await
}

async fn take_files(snapshot: &NodeSnapshot) -> Result<(), Fault> {
    let is_local = daemons::is_active(SLURMCTLD).await;
    if slurmd::needs_controller_restart(&snapshot.conf).await? {
        tracing::info!("restarting {SLURMCTLD}");
        daemons::restart(SLURMCTLD).await?;
    } else {
        // A controller that cannot start with the files goes on with what it had.
        tracing::info!("reconfiguring the controller");
        snapshot.controller().reconfigure().await?;
    }
    await_controller(snapshot, is_local).await
}

async fn await_controller(snapshot: &NodeSnapshot, is_local: bool) -> Result<(), Fault> {
    let has_stopped = async || is_local && !daemons::is_active(SLURMCTLD).await;
    let node = snapshot.controller().await_node(async |node| node.is_some() || has_stopped().await).await;
    node.map(drop).ok_or_else(|| Fault::new(FaultKind::Unit, format!("{SLURMCTLD} does not answer")))
}
