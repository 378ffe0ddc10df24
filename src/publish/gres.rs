//! The host's devices as Slurm's generic resources.

use std::collections::BTreeMap;

use super::devices::{UsableDevice, usable_devices};
use crate::model::{Fault, Gpu, cap_node, gpu_node, join};

/// What Slurm's configuration has to say of a node's GPUs.
pub struct Gres {
    /// The value of `Gres=` on the node's line of `slurm.conf`.
    pub summary: String,
    /// The lines of `gres.conf`.
    pub lines: Vec<String>,
}

impl Gres {
    pub fn of(gpus: &[Gpu]) -> Result<Self, Fault> {
        let mut counts: BTreeMap<String, usize> = BTreeMap::new();
        let mut lines = Vec::new();
        for device in usable_devices(gpus) {
            lines.push(format!("Name=gpu Type={} {}", device.slurm_type(), device.slurm_files()?));
            *counts.entry(device.slurm_type()).or_default() += 1;
        }
        let summary = join(counts.iter().map(|(kind, count)| format!("gpu:{kind}:{count}")), ",");
        Ok(Self { summary: if counts.is_empty() { "gpu:0".to_owned() } else { summary }, lines })
    }
}

impl UsableDevice<'_> {
    /// The type that Slurm detects, in full: it matches by substring, and `1g.10gb` is part of `1g.10gb+me`.
    fn slurm_type(&self) -> String {
        self.slurm_type_with(self.profile().map(|profile| profile.to_string()))
    }

    /// The same, for the profile under another name.
    pub fn slurm_type_with(&self, profile: Option<String>) -> String {
        let is_plain = |character: char| character.is_ascii_alphanumeric() || "._+-".contains(character);
        let name = self.gpu.name.to_lowercase().replace(|character| !is_plain(character), "_");
        match profile {
            Some(profile) => format!("{}_{profile}", name.split('-').next().unwrap_or(&name)),
            None => name,
        }
    }

    fn slurm_files(&self) -> Result<String, Fault> {
        Ok(format!("{}={}", if self.part.is_some() { "MultipleFiles" } else { "File" }, self.slurm_paths()?))
    }

    /// The device nodes, with commas between.
    pub fn slurm_paths(&self) -> Result<String, Fault> {
        let minor = |minor: Option<u32>| minor.ok_or_else(|| self.unreported("device minor"));
        let gpu = gpu_node(minor(self.gpu.minor)?);
        let Some((instance, compute)) = self.part else { return Ok(gpu) };
        let cap = |number| minor(number).map(cap_node);
        Ok(format!("{gpu},{},{}", cap(instance.cap_minor)?, cap(compute.cap_minor)?))
    }
}
