//! Makes one GPU's changes, and finds out what the driver means when it refuses one.

use super::state::Job;
use crate::engine::events::id;
use crate::engine::kind::Strategy;
use crate::engine::processes::{for_report, in_use, open_handles};
use crate::engine::request::target::{gpu_fault, label};
use crate::gpu::{DriverError, DriverErrorKind};
use crate::model::{Fault, Gpu, Holding, Mig, PciAddress, Step};

/// How one GPU's steps went, short of an error.
#[derive(PartialEq, Eq)]
pub enum StepsMade {
    /// The driver accepted them, and the readback will show whether they took effect.
    All,
    /// The driver says that something holds the GPU, and no process can be seen to.
    UntilHeld,
}

/// Makes the changes in order. Each is logged while the driver makes the next, because the clients are down meanwhile.
pub fn execute(job: &mut Job<'_>, address: PciAddress, steps: &[Step], strategy: Strategy) -> Result<StepsMade, Fault> {
    let place = label(job.observation(), address);
    let mut unlogged = None;
    for (done, step) in steps.iter().enumerate() {
        job.check_deadline()?;
        if strategy == Strategy::AllOrNothing {
            job.check_cancel()?;
        }
        let text = format!("{place}: {step}");
        if let Err(error) = job.change(address, step, &text, || drop(unlogged.take())) {
            return judge(job, address, steps.get(..done).unwrap_or_default(), step, error);
        }
        unlogged = Some(Unlogged { job: job.report.id, address, text });
    }
    Ok(StepsMade::All)
}

/// A change that has been made. It is logged when this is dropped, so that no way out of a job misses it.
struct Unlogged {
    job: u64,
    address: PciAddress,
    text: String,
}

impl Drop for Unlogged {
    fn drop(&mut self) {
        tracing::info!(message_id = id::GPU_CHANGED, migd_job = self.job, migd_gpu = %self.address, "{}", self.text);
    }
}

/// Adds to the driver's bare "in use" the processes that are in the way.
pub fn name_holders(job: &mut Job<'_>, fault: Fault, holders: &[Holding]) -> Fault {
    job.report.blockers = for_report(job.host(), holders);
    if holders.is_empty() {
        return fault;
    }
    let named = in_use(job.host(), holders, &job.report.layout);
    Fault { details: named.details.clone(), ..fault.and(named) }
}

fn judge(
    job: &mut Job<'_>,
    address: PciAddress,
    earlier: &[Step],
    step: &Step,
    error: DriverError,
) -> Result<StepsMade, Fault> {
    let is_in_use = error.kind == DriverErrorKind::InUse;
    let is_worth_a_look = is_in_use || (error.kind != DriverErrorKind::SessionLost && !earlier.is_empty());
    let now = if is_worth_a_look { job.gpus.observe_one(address).ok() } else { None };
    // A step can fail because an earlier one only claimed to work. That is a readback to retry.
    if now.as_ref().and_then(|gpu| gpu.mig.as_ref()).is_some_and(|mig| had_no_effect(earlier, mig)) {
        return Ok(StepsMade::All);
    }
    let fault = gpu_fault(job.observation(), address, error.into());
    if !is_in_use {
        return Err(fault);
    }
    let Some(gpu) = now.or_else(|| job.observation().gpu(address).cloned()) else {
        return Err(fault);
    };
    let mut in_the_way = open_handles(job.host(), &[&gpu]);
    match step {
        // Nothing says what the driver answers when a pending mode is cancelled on a held GPU.
        Step::SetMode { enabled } if gpu.mig.as_ref().is_some_and(|mig| mig.enabled == *enabled) => {
            return Ok(StepsMade::All);
        }
        Step::SetMode { .. } if gpu.mode_needs_reset() && in_the_way.is_empty() => return Ok(StepsMade::UntilHeld),
        Step::DestroyCompute { start, .. } | Step::DestroyInstance { start, .. } => {
            in_the_way.retain(|held| !held.holder.process().is_some_and(|it| works_elsewhere(&gpu, *start, it.pid)));
        }
        _ => {}
    }
    Err(name_holders(job, fault, &in_the_way))
}

/// Whether a process runs on some instance, and not on the one at `start`.
fn works_elsewhere(gpu: &Gpu, start: u32, pid: u32) -> bool {
    let own: Vec<_> = gpu.instances().filter(|instance| instance.users().any(|user| user.pid == pid)).collect();
    !own.is_empty() && own.iter().all(|instance| instance.placement.start != start)
}

fn had_no_effect(done: &[Step], mig: &Mig) -> bool {
    let at = |start: u32| mig.instances.iter().find(|instance| instance.placement.start == start);
    done.iter().any(|step| match step {
        Step::CreateInstance { placement, .. } => at(placement.start).is_none(),
        Step::DestroyInstance { profile, start } => at(*start).is_some_and(|instance| instance.profile == *profile),
        // Ids are reused, so one that has been moved within its GPU instance looks like one that stayed.
        Step::DestroyCompute { profile, start, .. }
            if done.iter().any(|it| matches!(it, Step::CreateCompute { profile: made, start: at, .. } if (made, at) == (profile, start))) =>
        {
            false
        }
        Step::DestroyCompute { profile, start, id } => at(*start).is_some_and(|instance| {
            instance.profile == profile.gpu_instance()
                && instance.compute.iter().any(|compute| compute.id == *id && compute.slices == profile.width())
        }),
        Step::SetMode { .. } | Step::CreateCompute { .. } => false,
    })
}
