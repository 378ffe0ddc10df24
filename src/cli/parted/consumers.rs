//! The host's devices as Slurm and CUDA name them.

use std::collections::BTreeMap;

use serde_json::json;

use crate::cli::reply::Reply;
use crate::cli::view::text;
use crate::model::{ComputeInstance, Fault, FaultKind, Gpu, GpuInstance, ProfileName};

/// What one job can be given: a MIG device, or a GPU with MIG off.
struct Usable<'a> {
    gpu: &'a Gpu,
    part: Option<(&'a GpuInstance, &'a ComputeInstance)>,
}

fn usable(gpus: &[Gpu]) -> Vec<Usable<'_>> {
    let mut devices = Vec::new();
    for gpu in gpus {
        let Some(mig) = gpu.mig.as_ref().filter(|mig| mig.enabled) else {
            devices.push(Usable { gpu, part: None });
            continue;
        };
        for instance in &mig.instances {
            devices.extend(instance.compute.iter().map(|compute| Usable { gpu, part: Some((instance, compute)) }));
        }
    }
    devices
}

impl Usable<'_> {
    fn profile(&self) -> Option<ProfileName> {
        self.part.map(|(instance, compute)| instance.profile.with_compute(compute.slices))
    }

    fn uuid(&self) -> Result<&str, Fault> {
        match self.part {
            None => Ok(&self.gpu.uuid),
            Some((_, compute)) => compute.uuid.as_deref().ok_or_else(|| self.unreported("UUID")),
        }
    }

    /// The type that Slurm detects, in full: it matches by substring, and `1g.10gb` is part of `1g.10gb+me`.
    fn slurm_type(&self) -> String {
        let is_plain = |character: char| character.is_ascii_alphanumeric() || "._+-".contains(character);
        let name = self.gpu.name.to_lowercase().replace(|character| !is_plain(character), "_");
        match self.profile() {
            Some(profile) => format!("{}_{profile}", name.split('-').next().unwrap_or(&name)),
            None => name,
        }
    }

    fn slurm_files(&self) -> Result<String, Fault> {
        let minor = |minor: Option<u32>| minor.ok_or_else(|| self.unreported("device minor"));
        let gpu = format!("/dev/nvidia{}", minor(self.gpu.minor)?);
        let Some((instance, compute)) = self.part else { return Ok(format!("File={gpu}")) };
        let cap = |number| minor(number).map(|number| format!("/dev/nvidia-caps/nvidia-cap{number}"));
        Ok(format!("MultipleFiles={gpu},{},{}", cap(instance.cap_minor)?, cap(compute.cap_minor)?))
    }

    fn unreported(&self, what: &str) -> Fault {
        let message = format!(
            "the driver gives no {what} for a device of GPU {}; run this as root on the host, or see `migctl doctor`",
            self.gpu.index
        );
        Fault::new(FaultKind::Driver, message)
    }
}

pub fn slurm(gpus: &[Gpu]) -> Result<Reply, Fault> {
    let mut counts: BTreeMap<String, usize> = BTreeMap::new();
    let mut lines = Vec::new();
    for device in usable(gpus) {
        lines.push(format!("Name=gpu Type={} {}", device.slurm_type(), device.slurm_files()?));
        *counts.entry(device.slurm_type()).or_default() += 1;
    }
    let gres = match counts.is_empty() {
        true => "gpu:0".to_owned(),
        false => text::join(counts.iter().map(|(kind, count)| format!("gpu:{kind}:{count}")), ","),
    };
    let text = format!("# slurm.conf, on this node's line:\nGres={gres}\n# gres.conf:\n{}", lines.join("\n"));
    Ok(Reply::new(&json!({ "gres": gres, "gres_conf": lines }), text))
}

/// One line for each device, because a CUDA process uses only one MIG device.
pub fn cuda_variables(gpus: &[Gpu]) -> Result<Reply, Fault> {
    let mut lines = Vec::new();
    let mut devices = Vec::new();
    for device in usable(gpus) {
        lines.push(format!("CUDA_VISIBLE_DEVICES={}", text::line(device.uuid()?)));
        devices.push(json!({ "gpu": device.gpu.index, "profile": device.profile(), "uuid": device.uuid()? }));
    }
    Ok(Reply::new(&json!({ "devices": devices }), lines.join("\n")))
}
