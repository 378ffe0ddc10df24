//! What becomes of a job that waits for a reboot when another request comes: it loses only that request's GPUs.

use super::target::{label, withdrawal};
use crate::model::{GpuRef, Observation, PciAddress, join};
use crate::store::{Choice, JobRecord, Wants};

/// The parked job without the GPUs that `is_taken` accepts, or `None` if the rest needs no reboot.
///
/// `base` is the choice that will be saved by then. The job's own choice is rebuilt on it, so that the boot which
/// finishes the job does not take back what was saved for the other GPUs in the meantime.
pub fn remainder(
    parked: &JobRecord,
    is_taken: impl Fn(PciAddress) -> bool,
    base: &Choice,
    observation: &Observation,
) -> Option<JobRecord> {
    let mut rest = parked.clone();
    rest.target.retain(|address, _| !is_taken(*address));
    rest.old.retain(|address, _| !is_taken(*address));
    if rest.target.len() < parked.target.len() && withdrawal(Some(&rest), observation).is_empty() {
        return None;
    }
    if rest.target.len() == parked.target.len() && parked.replaces.as_ref() == Some(base) {
        return Some(rest);
    }
    rest.choice = parked.choice.as_ref().map(|own| {
        let gpus = rest.target.keys().filter_map(|address| observation.gpu(*address));
        gpus.fold(base.clone(), |mut choice, gpu| match own.decides(gpu) {
            Some((layout, want)) => choice.with_gpu(gpu, layout, want),
            None => {
                choice.release(&[GpuRef::Address(gpu.address)], observation);
                choice
            }
        })
    });
    rest.replaces = parked.replaces.as_ref().map(|_| base.clone());
    Some(rest)
}

/// The wants that cancel the pending modes of the GPUs which the parked job has, and `rest` has not.
pub fn cancellations(parked: &JobRecord, rest: Option<&JobRecord>, observation: &Observation) -> Wants {
    let mut wants = withdrawal(Some(parked), observation);
    wants.retain(|address, _| rest.is_none_or(|rest| !rest.target.contains_key(address)));
    wants
}

/// Names the GPUs on which the parked job is given up. Those of which `wants` asks the same are left out.
pub fn loss_warning(
    parked: &JobRecord,
    rest: Option<&JobRecord>,
    wants: &Wants,
    observation: &Observation,
) -> Option<String> {
    let is_kept = |address: &PciAddress| rest.is_some_and(|rest| rest.target.contains_key(address));
    let lost = parked.target.iter().filter(|(address, want)| !is_kept(address) && wants.get(address) != Some(want));
    let gpus = join(lost.map(|(address, _)| label(observation, *address)), ", ");
    (!gpus.is_empty())
        .then(|| format!("this withdraws job {}, {:?}, which waits for a reboot, on {gpus}", parked.id, parked.layout))
}
