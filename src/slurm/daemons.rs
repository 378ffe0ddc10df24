//! The units of Slurm's daemons on this host, and of migd's follower.

use std::pin::pin;
use std::time::Duration;

use super::commands::{Output, Variables, run};
use crate::model::{Fault, SLURM_FOLLOWER_UNIT};

pub const SLURMCTLD: &str = "slurmctld.service";
const SWEEP: &str = "migd-slurm-sweep.service";
const REPEAT_SIGNAL: Duration = Duration::from_secs(3);

pub async fn is_active(unit: &str) -> bool {
    systemctl(&["is-active", unit]).await.failure.is_none()
}

pub async fn stop(unit: &str) -> Result<(), Fault> {
    stop_or_restart("stop", unit).await
}

pub async fn restart(unit: &str) -> Result<(), Fault> {
    // Clears the start rate limit, which a few changes in a row would reach.
    systemctl(&["reset-failed", unit]).await;
    stop_or_restart("restart", unit).await
}

/// Stops or restarts a daemon, and repeats its SIGTERM while it stops. One that is reconfiguring hands over to a new
/// process, which would miss the first signal and be killed only after 90 s.
async fn stop_or_restart(verb: &str, unit: &str) -> Result<(), Fault> {
    let arguments = [verb, unit];
    let mut job = pin!(systemctl(&arguments));
    loop {
        if let Ok(output) = tokio::time::timeout(REPEAT_SIGNAL, &mut job).await {
            return output.checked().map(drop);
        }
        if systemctl(&["is-active", unit]).await.stdout.trim() == "deactivating" {
            systemctl(&["kill", "--kill-who=main", unit]).await;
        }
    }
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
