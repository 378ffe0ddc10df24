//! The GPUs that jobs and maintenance have taken, and that therefore give no new leases.

use std::collections::BTreeMap;

use crate::model::{Gpu, Maintenance, PciAddress, Want};
use crate::store::Choice;

/// What a job asks of each of its GPUs. `None` stands for a change that no layout describes, such as a selftest.
pub type JobTargets = BTreeMap<PciAddress, Option<Want>>;

/// Who has taken which GPUs.
#[derive(Debug, Clone, Default)]
pub struct Claims {
    /// Whether the boot job runs, which has every GPU.
    pub is_booting: bool,
    pub running: JobTargets,
    /// The targets of the job that waits for a reboot.
    pub parked: JobTargets,
    pub maintenance: Option<Maintenance>,
}

impl Claims {
    pub fn is_empty(&self) -> bool {
        !self.has_running_job() && self.parked.is_empty() && self.maintenance.is_none()
    }

    pub fn has_running_job(&self) -> bool {
        self.is_booting || !self.running.is_empty()
    }

    /// Whether a GPU gives no new lease.
    pub fn closes(&self, gpu: &Gpu, saved: &Choice) -> bool {
        self.is_changing(gpu, saved)
            || changes(&self.parked, gpu, saved)
            || self.maintenance.as_ref().is_some_and(|maintenance| maintenance.covers(gpu.address))
    }

    /// Whether the running job may make or destroy instances on a GPU at any moment.
    pub fn is_changing(&self, gpu: &Gpu, saved: &Choice) -> bool {
        self.is_booting || changes(&self.running, gpu, saved)
    }

    /// Whether the running job takes a GPU's pool away.
    pub fn ends_pool(&self, address: PciAddress) -> bool {
        self.running.get(&address).and_then(Option::as_ref).is_some_and(|want| !want.is_pool())
    }
}

/// A job leaves a pool open if it asks of its GPU only what is saved, because leases keep clear of the saved instances.
fn changes(targets: &JobTargets, gpu: &Gpu, saved: &Choice) -> bool {
    let is_saved = |target: &Want| saved.decides(gpu).is_some_and(|(_, want)| want == target);
    targets.get(&gpu.address).is_some_and(|target| !target.as_ref().is_some_and(is_saved))
}
