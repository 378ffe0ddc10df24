//! Why GPUs are not at their targets after a pass.

use std::collections::{BTreeMap, BTreeSet};

use super::state::Job;
use crate::model::{Fault, FaultKind, GpuRef, PciAddress, Remedy};

/// The way in which a GPU missed its target, which decides whether a reboot is tried.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GpuFailureKind {
    /// A call failed, the target does not fit, or a process is in the way. No reboot helps.
    Error,
    /// The mode is still wrong after a reset, for no reason that would pass. A reboot may help.
    Mode,
    /// The mode is wrong because something unseen holds the GPU. That may be a poller, so only `always` reboots.
    HeldUnseen,
    /// Every call succeeded and the instances are still wrong. A reboot may help.
    Instances,
}

/// The GPUs that missed their targets.
#[derive(Debug, Default)]
pub struct GpuFailures(BTreeMap<PciAddress, (GpuFailureKind, Fault)>);

impl GpuFailures {
    pub fn add(&mut self, address: PciAddress, kind: GpuFailureKind, fault: Fault) {
        self.0.insert(address, (kind, fault.on_gpu(address)));
    }

    pub fn extend(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, address: &PciAddress) -> bool {
        self.0.contains_key(address)
    }

    pub fn any(&self, kind: GpuFailureKind) -> bool {
        self.0.values().any(|(own, _)| *own == kind)
    }

    pub fn iter(&self) -> impl Iterator<Item = (PciAddress, GpuFailureKind, &Fault)> {
        self.0.iter().map(|(address, (kind, fault))| (*address, *kind, fault))
    }

    pub fn wrong_modes(&self) -> BTreeSet<PciAddress> {
        let wrong =
            self.iter().filter(|(_, kind, _)| matches!(kind, GpuFailureKind::Mode | GpuFailureKind::HeldUnseen));
        wrong.map(|(address, ..)| address).collect()
    }

    /// The GPUs that cannot hold their targets.
    pub fn misfits(&self) -> Vec<PciAddress> {
        let is_misfit = |fault: &Fault| matches!(fault.kind, FaultKind::InvalidLayout | FaultKind::DoesNotFit);
        self.iter().filter(|(.., fault)| is_misfit(fault)).map(|(address, ..)| address).collect()
    }

    /// All of them as one fault.
    pub fn fault(&self) -> Option<Fault> {
        Fault::combine(self.iter().map(|(.., fault)| fault))
    }
}

/// Makes `forget` the remedy for those of the `hopeless` GPUs whose target is the saved one, since no retry mends that.
pub fn blame_choice(job: &Job<'_>, fault: Fault, hopeless: Vec<PciAddress>) -> Fault {
    let saved = job.saved().wants(job.observation());
    let is_saved =
        |address: &PciAddress| saved.get(address).is_some_and(|want| job.record.target.get(address) == Some(want));
    let gpus: Vec<GpuRef> = hopeless.into_iter().filter(is_saved).map(GpuRef::Address).collect();
    if gpus.is_empty() { fault } else { fault.with_remedy(Remedy::Forget { gpus }) }
}
