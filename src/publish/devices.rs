//! The devices that a scheduler can hand out.

use crate::model::{ComputeInstance, Fault, FaultKind, Gpu, GpuInstance, ProfileName};

/// What one job can be given: a MIG device, or a GPU with MIG off.
pub struct UsableDevice<'a> {
    pub gpu: &'a Gpu,
    pub part: Option<(&'a GpuInstance, &'a ComputeInstance)>,
}

/// Every device of these GPUs, in their order.
pub fn usable_devices(gpus: &[Gpu]) -> Vec<UsableDevice<'_>> {
    let mut devices = Vec::new();
    for gpu in gpus {
        let Some(mig) = gpu.mig.as_ref().filter(|mig| mig.enabled) else {
            devices.push(UsableDevice { gpu, part: None });
            continue;
        };
        for instance in &mig.instances {
            devices
                .extend(instance.compute.iter().map(|compute| UsableDevice { gpu, part: Some((instance, compute)) }));
        }
    }
    devices
}

impl UsableDevice<'_> {
    pub fn profile(&self) -> Option<ProfileName> {
        self.part.map(|(instance, compute)| instance.profile.with_compute(compute.slices))
    }

    pub fn uuid(&self) -> Result<&str, Fault> {
        match self.part {
            None => Ok(&self.gpu.uuid),
            Some((_, compute)) => compute.uuid.as_deref().ok_or_else(|| self.unreported("UUID")),
        }
    }

    pub(super) fn unreported(&self, what: &str) -> Fault {
        let message = format!(
            "the driver gives no {what} for a device of GPU {}; run this as root on the host, or see `migctl doctor`",
            self.gpu.index
        );
        Fault::new(FaultKind::Driver, message)
    }
}
