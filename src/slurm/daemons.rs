//! The units of Slurm's daemons on this host, and of migd's follower.

use super::commands::{Output, Variables, run};
use crate::model::{Fault, SLURM_FOLLOWER_UNIT};

pub const SLURMCTLD: &str = "slurmctld.service";
const SWEEP: &str = "migd-slurm-sweep.service";

pub async fn is_active(unit: &str) -> bool {
    systemctl(&["is-active", unit]).await.failure.is_none()
}

pub async fn stop(unit: &str) -> Result<(), Fault> {
    systemctl(&["stop", unit]).await.checked().map(drop)
}

pub async fn restart(unit: &str) -> Result<(), Fault> {
    // Clears the start rate limit, which a few changes in a row would reach.
    systemctl(&["reset-failed", unit]).await;
    systemctl(&["restart", unit]).await.checked().map(drop)
}

/// Starts the follower. One that runs is restarted, because it may be just about to end.
pub async fn start_follower() -> Result<(), Fault> {
    systemctl(&["--no-block", "restart", SLURM_FOLLOWER_UNIT]).await.checked().map(drop)
}

pub async fn start_sweep() -> Result<(), Fault> {
    systemctl(&["--no-block", "start", SWEEP]).await.checked().map(drop)
}

async fn systemctl(arguments: &[&str]) -> Output {
    run(&Variables::new(), "systemctl", arguments).await
}
