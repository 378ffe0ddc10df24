//! This node's slurmd: what it would make of the GPUs, and stopping and starting it.

use std::time::Duration;

use super::commands::run;
use super::conf::devices::{Device, look_alike};
use super::conf::files::SlurmFiles;
use super::controller::Controller;
use super::daemons;
use super::memory::{Held, Permit, Remembered, Start, now};
use super::node::Node;
use crate::model::{Fault, SLURMD_UNIT};

/// The first release whose `AutoDetect=nvml` takes a profile's name from the driver.
const DRIVER_NAMES_SINCE: [u32; 3] = [23, 2, 6];
/// The first release whose controller takes another count of devices from `scontrol reconfigure`.
const RECONFIGURES_SINCE: [u32; 3] = [23, 11, 0];
/// The first release that takes more than one `Prolog=` and `Epilog=`.
const SEVERAL_PROLOGS_SINCE: [u32; 3] = [24, 5, 0];
/// The first release whose controller restores a node's GRES flags from its saved state.
const SAVES_FLAGS_SINCE: [u32; 3] = [23, 2, 0];
/// The first release that counts a job's shards on each GPU.
const SHARDS_BY_GPU_SINCE: [u32; 3] = [23, 11, 0];

/// Whether the controller counts the shards of each job that it remembers anew as it starts. It can crash at that if
/// the node no longer has them.
pub async fn recounts_old_shards(conf: &SlurmFiles) -> Result<bool, Fault> {
    Ok(!is_older_than(conf, SHARDS_BY_GPU_SINCE).await?)
}

/// Whether the controller keeps a node's first shards apart from their GPUs, and so gives out both at once.
///
/// It ties them only as it starts, and only if the flags that it saved from the node's last registration say so.
pub async fn unties_new_shards(conf: &SlurmFiles) -> Result<bool, Fault> {
    Ok(!conf.is_dynamic() && !is_older_than(conf, SAVES_FLAGS_SINCE).await?)
}

pub async fn takes_several_prologs(conf: &SlurmFiles) -> Result<bool, Fault> {
    Ok(!is_older_than(conf, SEVERAL_PROLOGS_SINCE).await?)
}

/// Whether slurmd works out a profile's name from its memory.
pub async fn names_by_memory(conf: &SlurmFiles) -> Result<bool, Fault> {
    is_older_than(conf, DRIVER_NAMES_SINCE).await
}

/// Whether a controller of slurmd's release has to be restarted for another count of devices.
pub async fn needs_controller_restart(conf: &SlurmFiles) -> Result<bool, Fault> {
    is_older_than(conf, RECONFIGURES_SINCE).await
}

async fn is_older_than(conf: &SlurmFiles, release: [u32; 3]) -> Result<bool, Fault> {
    let printed = run(&conf.variables(), "slurmd", &["-V"]).await.checked()?;
    let version = printed.split_whitespace().last().unwrap_or_default().split(['.', '-']);
    Ok(version.map_while(|number| number.parse::<u32>().ok()).lt(release))
}

/// The files of each device, in the order in which a slurmd that started now would number them. That order differs
/// between releases and ways of detection, so slurmd is asked. `None` unless it finds just `devices`.
pub async fn numbering(conf: &SlurmFiles, devices: &[Device]) -> Option<Vec<String>> {
    let gres = format!("Gres={}", conf.dynamic_gres().unwrap_or_default());
    let dynamic: &[&str] = if conf.is_dynamic() { &["-Z", "--conf", &gres] } else { &[] };
    let printed = run(&conf.variables(), "slurmd", &[&["-G", "-N", &conf.node], dynamic].concat()).await;
    let gpus = printed.stderr.lines().chain(printed.stdout.lines()).filter(|line| line.contains("Gres Name=gpu "));
    let files: Vec<String> = gpus
        .filter_map(|line| line.split(' ').find_map(|word| word.strip_prefix("File=")))
        .map(str::to_owned)
        .collect();
    (files.len() == devices.len() && devices.iter().all(|device| files.contains(&device.files))).then_some(files)
}

pub async fn runs() -> bool {
    daemons::is_active(SLURMD_UNIT).await
}

/// Whether it runs, or would but for migd. One that an administrator has stopped stays so.
pub async fn is_wanted() -> bool {
    Held::load().is_some() || runs().await
}

/// Whether it runs with other devices than these.
pub async fn is_stale(devices: &[Device]) -> bool {
    Start::last_devices().as_deref() != Some(devices) && runs().await
}

/// Whether it was last started with devices that are known, and that Slurm's files would list otherwise than these.
pub fn had_other_files(devices: &[Device]) -> bool {
    Start::last_devices().is_some_and(|old| !look_alike(&old, devices))
}

/// Whether the controller has heard from the slurmd that was started last.
///
/// A node whose first registration was refused stays `UNKNOWN`.
pub fn has_registered(node: &Node) -> bool {
    (node.responds() || node.is_invalid())
        && Start::load().zip(node.slurmd_start).is_some_and(|(start, seen)| seen >= start.time)
}

pub async fn hold() -> Result<(), Fault> {
    if runs().await {
        Held {}.save()?;
        daemons::stop(SLURMD_UNIT).await?;
    }
    Ok(())
}

/// Starts it anew, and waits for it to register. Give `devices` if Slurm's files describe them.
pub async fn restart(controller: &Controller<'_>, devices: Option<&[Device]>) -> Result<(), Fault> {
    // The controller tells one slurmd from the next only by the second of its start.
    let last_start = controller.node().await?.and_then(|node| node.slurmd_start).unwrap_or_default();
    let next_second = Duration::from_secs(last_start.saturating_add(1));
    tokio::time::sleep(next_second.saturating_sub(now()).min(Duration::from_secs(1))).await;
    tracing::info!("restarting {SLURMD_UNIT}");
    Held {}.save()?;
    Permit {}.save()?;
    Start::note(None)?;
    let began = now().as_secs();
    let restarted = daemons::restart(SLURMD_UNIT).await;
    Permit::forget();
    restarted?;
    Start { devices: devices.map(<[Device]>::to_vec), time: began }.save()?;
    Held::forget();
    controller.await_node(async |node| node.is_some_and(has_registered) || !runs().await).await;
    Ok(())
}
