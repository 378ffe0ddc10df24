//! The host's GPUs and MIG devices, under the names that a device plugin gives them.

use std::collections::BTreeMap;

use crate::model::{GpuStatus, Status, digest};
use crate::scheduler::kubelet::resources::could_be;

/// Something that a pod can be given: a MIG device, or a GPU with MIG off.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct Device {
    pub gpu: u32,
    /// `None` for a whole GPU.
    pub mig: Option<MigDevice>,
    pub owner: Owner,
}

/// Whom a device belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
pub enum Owner {
    /// It is part of a saved layout, so a plugin must advertise it.
    Layout,
    /// A user of the host has leased it, or it is a pool's whole GPU, so no plugin may advertise it.
    Lease,
    /// No layout covers its GPU.
    Nobody,
}

/// Where a MIG device is, in the terms of a plan's steps.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct MigDevice {
    pub slices: u32,
    pub start: u32,
    pub compute_id: u32,
}

impl Device {
    /// Whether a plugin could offer it as this resource. The plain resource may stand for any device.
    pub fn could_be(&self, resource: &str) -> bool {
        could_be(resource, self.mig.as_ref().map(|mig| mig.slices))
    }
}

/// Devices by UUID.
pub type Devices = BTreeMap<String, Device>;

pub fn devices_of(status: &Status) -> Devices {
    let mut devices = Devices::new();
    for GpuStatus { gpu, layout, on_demand, .. } in &status.gpus {
        let owner = if layout.is_some() { Owner::Layout } else { Owner::Nobody };
        let Some(mig) = gpu.mig.as_ref().filter(|mig| mig.enabled) else {
            let owner = if *on_demand || gpu.lease.is_some() { Owner::Lease } else { owner };
            devices.insert(gpu.uuid.clone(), Device { gpu: gpu.index, mig: None, owner });
            continue;
        };
        for instance in &mig.instances {
            let (slices, start) = (instance.profile.slices, instance.placement.start);
            let owner = if instance.lease.is_some() { Owner::Lease } else { owner };
            devices.extend(instance.compute.iter().filter_map(|compute| {
                let mig = Some(MigDevice { slices, start, compute_id: compute.id });
                Some((compute.uuid.clone()?, Device { gpu: gpu.index, mig, owner }))
            }));
        }
    }
    devices
}

/// A digest of the host's state and devices that leaves out leased instances. `None` for a host with no pool.
pub fn digest_without_leases(status: &Status) -> Option<String> {
    status.gpus.iter().any(|gpu| gpu.on_demand).then(|| {
        let mut devices = devices_of(status);
        devices.retain(|_, device| device.owner != Owner::Lease);
        digest(&(status.state, status.last_job.as_ref().map(|job| job.id), devices))
    })
}
