//! The flags that limit `export -o env` to some devices.

use std::collections::BTreeSet;

use clap::Args;

use super::snapshot::Snapshot;
use crate::model::{Fault, FaultKind, GpuRef, ProfileName, join};
use crate::publish::{UsableDevice, usable_devices};
use crate::terminal::gpu_list::GpuList;

#[derive(Args, Default)]
pub struct DeviceFilter {
    /// With -o env, only these GPUs: indexes, ranges such as 0-3, PCI addresses or UUIDs, with commas between
    #[arg(long = "gpu", value_name = "GPUS", value_delimiter = ',')]
    gpus: Vec<GpuList>,
    /// With -o env, only devices of these profiles: names or ids, with commas between
    #[arg(long = "profile", value_name = "PROFILES", value_delimiter = ',')]
    profiles: Vec<ProfileName>,
}

impl DeviceFilter {
    pub fn is_empty(&self) -> bool {
        self.gpus.is_empty() && self.profiles.is_empty()
    }

    /// Returns the devices that match. It is an error if none does, because a program with no `CUDA_VISIBLE_DEVICES`
    /// sees every GPU.
    pub fn select<'a>(&self, snapshot: &'a Snapshot) -> Result<Vec<UsableDevice<'a>>, Fault> {
        let Snapshot { gpus, lost, .. } = snapshot;
        let only = GpuList::merge(&self.gpus);
        GpuRef::require_readable(&only, |device| gpus.iter().any(|gpu| device.matches(gpu)), lost)?;
        let mut devices = usable_devices(gpus);
        devices.retain(|device| GpuRef::selects(&only, device.gpu) && !snapshot.has_whole_pool(device.gpu));
        let present: BTreeSet<ProfileName> = devices.iter().filter_map(UsableDevice::profile).collect();
        devices.retain(|device| self.profiles.is_empty() || self.profiles.iter().any(|name| is_of(device, name)));
        if self.is_empty() || !devices.is_empty() {
            return Ok(devices);
        }
        let present = if present.is_empty() { "none".to_owned() } else { join(present, ", ") };
        let message = format!("no device matches; the selected GPUs' MIG devices are: {present}; see `migctl status`");
        Err(Fault::new(FaultKind::InvalidArgs, message))
    }
}

fn is_of(device: &UsableDevice, name: &ProfileName) -> bool {
    device.profile().is_some_and(|own| device.gpu.mig.as_ref().and_then(|mig| mig.resolve(name)) == Some(own))
}
