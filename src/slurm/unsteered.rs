//! How a node stands where the integration is off. migd writes none of Slurm's files there, so it accepts any set-up.

use super::answers::standing;
use super::conf::devices::{Naming, devices, gres_value};
use super::conf::files::{SlurmFiles, node_name};
use super::controller::Controller;
use super::node::Node;
use super::slurmd;
use super::snapshot::CHECK;
use crate::engine::{Engine, busy};
use crate::model::{Fault, Finding, Gpu, HostState, ProfileName, SlurmAnswer};
use crate::publish::usable_devices;

/// The node's jobs and findings. It changes nothing in Slurm.
pub async fn read(engine: &Engine) -> Result<SlurmAnswer, Fault> {
    let (settings, status) = (engine.usable_settings().slurm, engine.status(&engine.read()));
    if status.state == HostState::Applying && !status.stable {
        return Err(busy());
    }
    let gpus: Vec<Gpu> = status.gpus.into_iter().map(|each| each.gpu).collect();
    let devices = devices(&gpus, Naming { own_types: &settings.types, from_memory: false })?;
    // Without the files, Slurm's commands find their own configuration.
    let (conf, name) = (SlurmFiles::read(&settings).ok(), node_name(&settings));
    let controller =
        Controller { variables: conf.as_ref().map(SlurmFiles::variables).unwrap_or_default(), node: &name };
    let node = controller.node().await?.ok_or_else(|| controller.no_such_node())?;
    let jobs = controller.jobs(&node).await?;
    let is_stale = offers_gone_devices(&node, &gpus);
    let numbering = match conf.as_ref().filter(|_| !jobs.holders.is_empty() && !is_stale) {
        Some(conf) => slurmd::numbering(conf, &devices).await,
        None => None,
    };

    let (offered, actual_gres) = (node.device_count(), gres_value(&devices, &node.gres));
    let difference = format!("Slurm has Gres={} for {name}, and its GPUs are Gres={actual_gres}", node.gres);
    let remedy =
        "set `enabled = true` under [slurm]; or drain the node, and write what `migctl export -o slurm` prints";
    let finding = if status.driver_version.is_none() {
        None
    } else if is_stale {
        Some(Finding::error(CHECK, difference, remedy))
    } else if (1..devices.len()).contains(&offered) {
        Some(Finding::warning(CHECK, difference, remedy))
    } else {
        Some(Finding::ok(CHECK, format!("every device that Slurm offers on {name} exists")))
    };
    Ok(SlurmAnswer { findings: Vec::from_iter(finding), ..standing(&name, &node, &jobs, &devices, numbering) })
}

/// Whether the controller has more devices than exist, in all or of one size. Sites name types freely, and Slurm
/// rounds memory in its own way, so only a type's slices are compared.
fn offers_gone_devices(node: &Node, gpus: &[Gpu]) -> bool {
    let existing: Vec<_> = usable_devices(gpus).iter().map(|it| it.part.map(|(at, _)| at.profile.slices)).collect();
    let slices = |type_name: &str| {
        let profile: ProfileName = type_name.rsplit('_').next().filter(|word| word.contains("g."))?.parse().ok()?;
        Some(profile.slices)
    };
    let offered = node.gpus();
    let of_size = |size| offered.iter().filter(|(name, _)| slices(name) == Some(size)).map(|(_, n)| n).sum::<usize>();
    let lacks = |size| of_size(size) > existing.iter().filter(|own| **own == Some(size)).count();
    offered.values().sum::<usize>() > existing.len() || offered.keys().filter_map(|name| slices(name)).any(lacks)
}
