//! What the agent works out itself for the daemon of release 0.1.0, whose plans and reports say less.
//!
//! A later daemon decides all of this, and none of it runs against one.

use super::allocations::Allocations;
use super::daemon::Daemon;
use crate::kube::devices::{Device, Devices, devices_of};
use crate::model::{
    Blocker, Fault, FaultKind, GpuPlan, JobKind, JobReport, Plan, Process, Request, Status, Step, lack_mig,
};

/// Plans a request without the options `keep-running` and `allocated`, and changes it to do what they would have, as
/// far as that is possible.
pub async fn plan(
    daemon: &mut Daemon<'_>,
    request: &mut Request,
    kubelet_unit: &str,
    allocations: &Allocations,
    status: &Status,
) -> Result<Plan, Fault> {
    let mut plan = daemon.plan(request).await?;
    let units = &plan.units;
    let mut involved = units.before.iter().chain(&units.stop).chain(&units.refresh).chain(&units.after);
    request.manage_clients = !involved.all(|unit| is_same_unit(unit, kubelet_unit));

    plan.blockers.extend(blockers(allocations, &plan, &devices_of(status)));
    // Only these steps have been checked against the pods' devices.
    request.expect_plan = Some(plan.digest.clone());
    Ok(plan)
}

/// Whether the job for a request and its plan would stop kubelet.
pub fn stops_kubelet(request: &Request, plan: &Plan, kubelet_unit: &str) -> bool {
    request.manage_clients && plan.units.stop.iter().any(|unit| is_same_unit(unit, kubelet_unit))
}

/// Stands in for `JobReport::reboot_helps`. A boot job has had its reboot.
pub fn reboot_helps(job: &JobReport) -> bool {
    let kind = job.fault().map(|fault| fault.kind);
    kind == Some(FaultKind::RebootRequired) || (kind == Some(FaultKind::Mismatch) && job.kind != JobKind::Boot)
}

/// Whether a refusal is only that daemon's answer to turning MIG off where no GPU has it, which a later one accepts.
pub fn needs_nothing(fault: &Fault, layout: &str, status: &Status) -> bool {
    let lacks_mig = status.lost_gpus.is_empty() && lack_mig(status.gpus.iter().map(|each| &each.gpu));
    fault.kind == FaultKind::InvalidLayout && lacks_mig && layout == "all-disabled"
}

/// The held devices that a plan would destroy.
fn blockers(allocations: &Allocations, plan: &Plan, devices: &Devices) -> Vec<Blocker> {
    let blocker = |(uuid, holder): (String, String)| {
        let device = devices.get(&uuid)?;
        let gpu = plan.gpus.iter().find(|gpu| gpu.index == device.gpu && destroys(gpu, device))?;
        let process = Process { holder: Some(holder), ..Process::default() };
        Some(Blocker { gpu: gpu.index, address: gpu.address, instance: None, process })
    };
    allocations.for_request().into_iter().filter_map(blocker).collect()
}

fn destroys(gpu: &GpuPlan, device: &Device) -> bool {
    let destroyed_by = |step: &Step| match (step, &device.mig) {
        (Step::DestroyInstance { start, .. }, Some(mig)) => *start == mig.start,
        (Step::DestroyCompute { start, id, .. }, Some(mig)) => (*start, *id) == (mig.start, mig.compute_id),
        _ => false,
    };
    gpu.changes_mode() || gpu.steps.iter().any(destroyed_by)
}

fn is_same_unit(one: &str, other: &str) -> bool {
    one.trim_end_matches(".service") == other.trim_end_matches(".service")
}
