//! What a job is to make of each GPU.

use std::collections::BTreeMap;

use super::renamed::Renames;
use crate::model::{Binding, Fault, FaultKind, Gpu, GpuPlan, Mig, Observation, PciAddress, PlacedInstance, Want};
use crate::plan;
use crate::store::{JobRecord, Wants};

/// A want for one GPU, with what the planner needs beside it.
#[derive(Debug, Clone)]
pub struct Target {
    pub want: Want,
    /// Where the instances lay before.
    pub hints: Vec<PlacedInstance>,
    pub profile_names: ProfileNames,
}

/// How the profile names of a target are read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProfileNames {
    /// Someone has just written them, and is told if one is wrong.
    Exact,
    /// They were right once, and the driver may have changed since.
    Stored,
}

/// The target of each of some GPUs.
pub type Targets = BTreeMap<PciAddress, Target>;

impl Target {
    pub fn stored(want: Want) -> Self {
        Self { want, hints: Vec::new(), profile_names: ProfileNames::Stored }
    }

    pub fn renames(&self, gpu: &Gpu) -> Renames {
        if self.profile_names == ProfileNames::Stored { Renames::find(&self.want, gpu) } else { Renames::default() }
    }

    /// The want under the profile names that this GPU's driver has now.
    pub fn want_on(&self, gpu: &Gpu) -> Want {
        self.renames(gpu).want(&self.want)
    }

    pub fn plan(&self, gpu: &Gpu) -> Result<GpuPlan, Fault> {
        let hints = Renames::find(&Want::Placed(self.hints.clone()), gpu).instances(&self.hints);
        plan::plan_gpu(gpu, &self.want_on(gpu), &hints).map_err(|fault| fault.on_gpu(gpu.address))
    }

    pub fn differences(&self, gpu: &Gpu) -> Vec<String> {
        plan::differences(gpu, &self.want_on(gpu))
    }
}

pub fn stored_targets(wants: &Wants) -> Targets {
    wants.iter().map(|(address, want)| (*address, Target::stored(want.clone()))).collect()
}

/// What the GPUs of `targets` hold now, exactly and with their names. Instances that a target leaves to another tool are left out.
pub fn snapshot(observation: &Observation, targets: &Targets) -> Wants {
    let held = |gpu: &Gpu, mig: &Mig, target: &Target| match target.want {
        _ if gpu.is_off_for_leases => Want::Placed(Vec::new()).pooled(),
        _ if gpu.lease.is_some() || (!mig.enabled && gpu.instance_name.is_none() && target.want.is_whole_pool()) => {
            Want::Disabled.pooled()
        }
        _ if !mig.enabled => {
            gpu.instance_name.as_ref().map_or(Want::Disabled, |name| Want::Whole(Binding::new(name).into()))
        }
        Want::Keep => Want::Keep,
        // Leases may begin beside a job that keeps the pool.
        _ if target.want.is_pool() || mig.instances.iter().any(|it| it.lease.is_some()) => {
            Want::listed(mig.named()).pooled()
        }
        _ => Want::listed(mig.named()),
    };
    let of_gpu = |(address, target): (&PciAddress, &Target)| {
        let gpu = observation.gpu(*address)?;
        Some((*address, held(gpu, gpu.mig.as_ref()?, target)))
    };
    targets.iter().filter_map(of_gpu).collect()
}

/// The wants that cancel the modes which a parked job left pending, and change nothing else.
pub fn withdrawal(parked: Option<&JobRecord>, observation: &Observation) -> Wants {
    let cancel = |address: &PciAddress| {
        let mig = observation.gpu(*address)?.mig.as_ref().filter(|mig| mig.pending != mig.enabled)?;
        Some((*address, if mig.enabled { Want::Keep } else { Want::Disabled }))
    };
    parked.iter().flat_map(|job| job.target.keys()).filter_map(cancel).collect()
}

/// The GPU at an address, or why it cannot be seen.
pub fn present(observation: &Observation, address: PciAddress) -> Result<&Gpu, Fault> {
    observation.gpu(address).ok_or_else(|| {
        let lost = observation.lost.iter().find(|lost| lost.address.is_none_or(|own| own == address));
        let cause = lost.map_or("the driver no longer lists it; look for Xid errors in `dmesg`", |lost| &lost.error);
        gpu_fault(observation, address, Fault::new(FaultKind::Driver, cause))
    })
}

/// Names the GPU in a fault, for people and as a field.
pub fn gpu_fault(observation: &Observation, address: PciAddress, fault: Fault) -> Fault {
    fault.within(label(observation, address)).on_gpu(address)
}

pub fn label(observation: &Observation, address: PciAddress) -> String {
    match observation.gpu(address) {
        Some(gpu) => format!("GPU {} ({address})", gpu.index),
        None => format!("GPU {address}"),
    }
}
