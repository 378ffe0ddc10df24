//! A read of the GPUs while no job changes them, for `export`, `generate-config`, `checkpoint` and `restore`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::api::Client;
use crate::model::{
    Binding, Fault, FaultKind, Gpu, HostState, ListedInstance, LostGpu, NameStatus, PciAddress, PlacedInstance,
    ProfileName, Remedy, Want,
};

/// One read of the GPUs, while no job changes them.
pub struct Snapshot {
    /// The GPUs without their leased instances, which belong to their users and not to the layout.
    pub gpus: Vec<Gpu>,
    /// The GPUs that have a pool.
    pub pools: Vec<PciAddress>,
    /// The profile of a shard, for each pool that serves Slurm.
    pub shards: BTreeMap<PciAddress, ProfileName>,
    pub lost: Vec<LostGpu>,
    /// The layout's names, with their units.
    pub bindings: Vec<Binding>,
}

impl Snapshot {
    /// Reads the GPUs. It fails while a job is changing them, so that nobody saves a half-applied layout.
    pub async fn take(client: &dyn Client) -> Result<Self, Fault> {
        let status = client.status().await?;
        if status.state == HostState::Applying && !status.stable {
            return Err(Fault::new(FaultKind::Busy, "a job is changing the GPUs").advise(Remedy::Wait));
        }
        if status.driver_version.is_none() {
            // With no layout chosen, a missing driver is only a warning in the status.
            return Err(Fault::new(FaultKind::NoDriver, [status.problems, status.warnings].concat().join("\n")));
        }
        let pools = status.gpus.iter().filter(|each| each.on_demand).map(|each| each.gpu.address).collect();
        let shards = status.gpus.iter().filter_map(|it| Some((it.gpu.address, it.slurm_shard.clone()?))).collect();
        let gpus = status.gpus.iter().map(|each| each.gpu.without_leases()).collect();
        let binding =
            |it: NameStatus| Binding { name: it.name, units: it.units.into_iter().map(|it| it.unit).collect() };
        Ok(Self {
            gpus,
            pools,
            shards,
            lost: status.lost_gpus,
            bindings: status.names.into_iter().map(binding).collect(),
        })
    }

    /// The want of a GPU whose pool serves Slurm.
    pub fn slurm_pool(&self, gpu: &Gpu) -> Option<Want> {
        self.shards.get(&gpu.address).cloned().map(Want::SlurmShards)
    }

    /// Whether a GPU is in a pool of whole GPUs.
    pub fn has_whole_pool(&self, gpu: &Gpu) -> bool {
        self.pools.contains(&gpu.address) && !gpu.mig.as_ref().is_some_and(|mig| mig.enabled)
    }

    /// What a GPU holds, under the name that all of it has, if it has one.
    pub fn mig_off(&self, gpu: &Gpu) -> Want {
        self.binding(gpu.instance_name.as_ref()).map_or(Want::Disabled, |binding| Want::Whole(binding.into()))
    }

    /// An instance with the name and the units that it has now, if the GPU has that very instance.
    pub fn with_name(&self, gpu: &Gpu, instance: PlacedInstance) -> ListedInstance {
        let existing = gpu.instance_at(instance.start).filter(|it| it.profile == instance.profile);
        ListedInstance { binding: self.binding(existing.and_then(|it| it.name.as_ref())), ..instance.into() }
    }

    fn binding(&self, name: Option<&String>) -> Option<Binding> {
        self.bindings.iter().find(|binding| Some(&binding.name) == name).cloned()
    }

    /// Returns the GPUs, or fails if one cannot be read. A checkpoint must cover all of them.
    pub fn complete(&self) -> Result<&[Gpu], Fault> {
        match self.lost.first() {
            Some(lost) => Err(Fault::new(FaultKind::Driver, lost.to_string())),
            None => Ok(&self.gpus),
        }
    }

    /// Returns a warning for each GPU that cannot be read.
    pub fn warnings(&self) -> Vec<String> {
        self.lost.iter().map(|lost| format!("{lost}; it is left out")).collect()
    }
}

/// Writes a file that the user named.
pub fn write_output(path: &Path, text: &str) -> Result<(), Fault> {
    fs::write(path, text).map_err(|error| {
        let message = format!("cannot write {}: {error}; check its folder and permissions", path.display());
        Fault::new(FaultKind::Storage, message)
    })
}
