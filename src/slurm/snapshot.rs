//! What every step starts from: Slurm's files and the GPUs, freshly read.

use std::time::Instant;

use super::conf::devices::{Device, Naming, count_shards, describes, devices, look_alike, own_shard_counts, sharded};
use super::conf::files::SlurmFiles;
use super::conf::text_file::{TURN_DEADLINE, failure};
use super::controller::Controller;
use super::memory::{Agreement, Numbering, Offer, RUNTIME_FOLDER, Remembered, Start};
use super::node::{Drain, Node};
use super::{daemons, slurmd};
use crate::engine::{Engine, busy};
use crate::model::{Fault, FaultKind, Finding, GpuStatus, HostState, SlurmSettings, Status, join, mixed_shards};

/// The name of `doctor`'s check.
pub const CHECK: &str = "slurm";
const UNNUMBERED: &str = "`slurmd -G` does not list the GPUs of gres.conf; run it to see why";
const UNREADABLE: &str = "a GPU cannot be read; see `migctl status`";
const DETECTS_LEASES: &str =
    "AutoDetect=nvml would offer leased instances; take it out of gres.conf, or apply a layout without `on-demand`";
const RESTARTS_TWICE: &str = "a controller of 23.02 on another host would give a GPU out whole beside its shards; \
    upgrade Slurm, or make this a dynamic node";

/// Which of Slurm's files are written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Written {
    All,
    OnlyGresConf,
}

/// Slurm's files and the GPUs at one moment.
pub struct NodeSnapshot {
    settings: SlurmSettings,
    pub conf: SlurmFiles,
    /// What Slurm should offer: nothing of a GPU that has a pool, unless that has `slurm-shard`.
    pub devices: Vec<Device>,
    /// The fixed instances of those GPUs. A job from before the pool may still have one.
    pub beside_pools: Vec<Device>,
    /// The indexes of those GPUs.
    pools: Vec<u32>,
    /// Why Slurm cannot be told of `devices`, if it cannot. The node then stays drained.
    pub obstacle: Option<String>,
}

impl NodeSnapshot {
    pub async fn read(engine: &Engine) -> Result<Self, Fault> {
        Self::of(engine.usable_settings().slurm, &engine.status(&engine.read())).await
    }

    pub async fn of(settings: SlurmSettings, status: &Status) -> Result<Self, Fault> {
        if status.state == HostState::Applying && !status.stable {
            return Err(busy());
        }
        Agreement::refuse_later_version()?;
        let conf = SlurmFiles::read(&settings)?;
        let from_memory = conf.detects && slurmd::names_by_memory(&conf).await?;
        let own_types = [settings.types.clone(), known_types(&conf)].concat();
        let naming = Naming { own_types: &own_types, from_memory };
        let (mut offered, mut beside_pools, mut pools, mut unsplit) = (Vec::new(), Vec::new(), Vec::new(), None);
        for each in &status.gpus {
            let fixed = || devices(&[each.gpu.without_leases()], naming);
            match each.slurm_shard.as_ref().map(|shard| sharded(&each.gpu, shard, naming)) {
                Some(Ok(device)) => offered.push(device),
                // Drivers before R550 list no profiles while a job has the GPU with MIG off.
                Some(Err(fault)) => {
                    let mut known = Offer::load().filter(|_| each.gpu.is_off_for_leases).unwrap_or_default().devices;
                    known.retain(|device| device.uuid == each.gpu.uuid);
                    unsplit = unsplit.or(known.is_empty().then_some(fault.message));
                    offered.extend(known);
                }
                None if each.has_pool() => {
                    beside_pools.extend(fixed()?);
                    pools.push(each.gpu.index);
                }
                None => offered.extend(fixed()?),
            }
        }
        let has_shards = status.gpus.iter().any(|each| each.slurm_shard.is_some());
        let obstacle = if !status.stable || !status.lost_gpus.is_empty() || !status.missing_gpus.is_empty() {
            Some(UNREADABLE.to_owned())
        } else if has_shards {
            let is_plain = |each: &&GpuStatus| !each.has_pool();
            let plain = Vec::from_iter(status.gpus.iter().filter(is_plain).map(|each| each.gpu.index));
            unsplit.or(mixed_shards(&plain).map(|fault| fault.message)).or(unready_for_jobs(&conf).await?)
        } else {
            (conf.detects && !pools.is_empty()).then(|| DETECTS_LEASES.to_owned())
        };
        Ok(Self { devices: offered, beside_pools, pools, obstacle, settings, conf })
    }

    /// Leaves for the hooks what they need to make instances for jobs, or removes it if no GPU has shards.
    pub async fn tell_hooks(&self) -> Result<(), Fault> {
        if count_shards(&self.devices).is_empty() {
            Offer::forget();
            return Ok(());
        }
        let numbering = slurmd::numbering(&self.conf, &self.devices).await;
        let numbering = numbering.ok_or_else(|| Fault::new(FaultKind::InvalidSettings, UNNUMBERED))?;
        let device = |files: &String| self.devices.iter().find(|device| device.files == *files).cloned();
        let mut variables = self.conf.variables();
        variables.extend(std::env::var("PATH").ok().map(|path| ("PATH".to_owned(), path)));
        Offer { node: self.conf.node.clone(), variables, devices: numbering.iter().filter_map(device).collect() }
            .save()?;
        daemons::start_sweep().await
    }

    /// Whether the node has shards, and had none when the controller last agreed.
    pub fn gains_shards(&self) -> bool {
        let had_none = Agreement::load().is_none_or(|agreed| count_shards(&agreed.devices).is_empty());
        had_none && !count_shards(&self.devices).is_empty()
    }

    /// Whether Slurm has shards of migd's on this node, and is to get other devices.
    pub fn loses_shards(&self, node: &Node) -> bool {
        let has_shards = self.conf.has_own_shards() || !own_shard_counts(&node.gres).is_empty();
        let has_moved = Agreement::load().is_some() && !self.was_agreed();
        has_shards && (has_moved || !describes(&node.gres, &self.devices))
    }

    /// The warning for a node that has the hooks and pools, and gives Slurm none of those.
    pub fn unused_pools(&self) -> Option<Finding> {
        let is_unused = !self.pools.is_empty() && count_shards(&self.devices).is_empty();
        (is_unused && self.conf.hooks(true).has_prolog()).then(|| {
            let message = format!("Slurm gets nothing of the pool on GPU {}", join(&self.pools, ", "));
            Finding::warning(
                "shards",
                message,
                "give a pool with MIG on the size of a job's instance, as in `slurm-shard: 1g`",
            )
        })
    }

    /// Writes the files as they should be for the devices. Says whether the node's `Gres=` is right in them now.
    pub async fn write_files(&mut self) -> Result<bool, Fault> {
        self.write_files_for(&self.devices.clone(), Written::All).await
    }

    /// Like `write_files`, for any devices.
    pub async fn write_files_for(&mut self, devices: &[Device], written: Written) -> Result<bool, Fault> {
        let (conf, known) = (SlurmFiles::read(&self.settings)?, Agreement::load().unwrap_or_default());
        let (types, is_shared) = (known_types(&conf), conf.has_unnamed_lines());
        if types != known.types {
            Agreement { types, ..known }.save()?;
        }
        let others = if is_shared { self.controller().other_gpu_nodes().await? } else { String::new() };
        self.write_beside(devices, &others, written)
    }

    /// Writes the files for the old devices again. It asks no controller, since the node has lines of its own by now.
    pub fn put_back_files(&mut self, old: &[Device]) -> Result<(), Fault> {
        self.write_beside(old, "", Written::All).map(drop)
    }

    /// Writes the files, and keeps the lines of the nodes `others`. It starts again if another node changes a file.
    fn write_beside(&mut self, devices: &[Device], others: &str, written: Written) -> Result<bool, Fault> {
        let began = Instant::now();
        while began.elapsed() < TURN_DEADLINE {
            let saved = save(&SlurmFiles::read(&self.settings)?, devices, others, written)?;
            if let Some(is_right) = saved {
                self.conf = SlurmFiles::read(&self.settings)?;
                return Ok(is_right);
            }
        }
        Err(failure("write", &self.settings.config, "something else keeps changing Slurm's files"))
    }

    /// How a slurmd would number the devices. It is asked about a draft, because a slurmd that has to start under the
    /// running jobs needs the old files, and other nodes may read them.
    pub async fn next_numbering(&self) -> Result<Option<Vec<String>>, Fault> {
        let folder =
            tempfile::tempdir_in(RUNTIME_FOLDER).map_err(|error| failure("write", RUNTIME_FOLDER.as_ref(), error))?;
        Ok(slurmd::numbering(&self.conf.draft(&self.devices, folder.path())?, &self.devices).await)
    }

    pub fn controller(&self) -> Controller<'_> {
        Controller { variables: self.conf.variables(), node: &self.conf.node }
    }

    /// The node as the controller has it. Only a dynamic one may be missing there.
    pub async fn node(&self) -> Result<Option<Node>, Fault> {
        let (node, name) = (self.controller().node().await?, &self.conf.node);
        match (&node, self.conf.is_dynamic()) {
            (None, false) => Err(self.controller().no_such_node()),
            (Some(node), false) if node.is_dynamic() => {
                let message = format!(
                    "{name} is a dynamic node; move its -Z and --conf to SLURMD_OPTIONS in /etc/default/slurmd"
                );
                Err(Fault::new(FaultKind::InvalidSettings, message))
            }
            _ => Ok(node),
        }
    }

    /// Whether the controller has the types and counts of the devices. It also shows those of a registration that it
    /// has refused, and the reason tells why only if nobody has replaced it.
    pub fn agrees(&self, node: &Node) -> bool {
        let has_other_cause = || node.drain() == Some(Drain::Other) && self.was_agreed();
        describes(&node.gres, &self.devices) && (!node.is_invalid() || has_other_cause())
    }

    /// Whether it is a dynamic node that has to be deleted and registered anew, to get the devices.
    pub fn must_replace(&self, node: &Node) -> bool {
        self.conf.is_dynamic() && !self.agrees(node)
    }

    /// Whether these are the devices to which the controller last agreed.
    pub fn was_agreed(&self) -> bool {
        Agreement::load().is_some_and(|agreed| look_alike(&agreed.devices, &self.devices))
    }

    /// The files of the running slurmd's devices, by their numbers. It can be learnt only while all is in agreement.
    pub async fn numbering(&self, node: &Node) -> Option<Vec<String>> {
        let known = Numbering::load().filter(|known| node.slurmd_start.is_none_or(|start| start == known.slurmd_start));
        let had_others = Start::load().is_some_and(|start| start.devices.as_ref() != Some(&self.devices));
        if known.is_some() || had_others || !self.agrees(node) {
            return known.map(|known| known.files);
        }
        let files = slurmd::numbering(&self.conf, &self.devices).await?;
        let learnt = Numbering { slurmd_start: node.slurmd_start?, files };
        learnt.save().unwrap_or_else(|fault| tracing::warn!("{fault}"));
        Some(learnt.files)
    }

    /// Takes a slurmd that started before the integration was on to have today's devices, if the controller has.
    pub async fn note_running_slurmd(&self, node: &Node) -> Result<(), Fault> {
        if Start::load().is_none() && slurmd::runs().await {
            Start { devices: self.agrees(node).then(|| self.devices.clone()), time: 0 }.save()?;
        }
        Ok(())
    }
}

/// The types that the node has now, and then those that it had before.
fn known_types(conf: &SlurmFiles) -> Vec<String> {
    let (now, mut earlier) = (conf.gpu_types(), Agreement::load().unwrap_or_default().types);
    earlier.retain(|name| !now.contains(name));
    [now, earlier].concat()
}

/// Why the node could not make instances for jobs, and what to write.
pub async fn unready_for_jobs(conf: &SlurmFiles) -> Result<Option<String>, Fault> {
    if conf.detects {
        return Ok(Some(DETECTS_LEASES.to_owned()));
    }
    let is_local = conf.is_read_by_the_only_controller() && daemons::is_active(daemons::SLURMCTLD).await;
    if !is_local && slurmd::unties_new_shards(conf).await? && slurmd::needs_controller_restart(conf).await? {
        return Ok(Some(RESTARTS_TWICE.to_owned()));
    }
    Ok(conf.hooks(slurmd::takes_several_prologs(conf).await?).mistake())
}

/// Saves the edits, and says whether the node's `Gres=` is right now. `None` if a file has changed since it was read.
fn save(conf: &SlurmFiles, devices: &[Device], others: &str, written: Written) -> Result<Option<bool>, Fault> {
    let edits = conf.edits_beside(devices, others)?;
    for file in &edits.gres {
        if !conf.save(file)? {
            return Ok(None);
        }
    }
    match edits.node.as_ref().filter(|_| written == Written::All).map_or(Ok(true), |file| conf.save(file)) {
        // A slurm.conf that is mounted read-only is changed at its source.
        Err(fault) if !conf.is_dynamic() => {
            tracing::debug!("{fault}");
            Ok(Some(false))
        }
        saved => Ok(saved?.then_some(!edits.needs_admin)),
    }
}
