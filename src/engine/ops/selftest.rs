//! The self-test as a job. It never commits, so its end, a cancel and a crash all roll back to what the GPUs held.

use super::open::open;
use crate::engine::context::Context;
use crate::engine::job::finish::finish;
use crate::engine::job::outcome::Outcome;
use crate::engine::job::prepare::{begin, first_plan, give_up, prepare};
use crate::engine::job::rollback::restore;
use crate::engine::job::services;
use crate::engine::job::state::Job;
use crate::engine::request::selftest_targets::{NAME, left_out, stand_ins};
use crate::engine::request::target::snapshot;

use crate::model::{
    Fault, FaultKind, Gpu, JobKind, JobReport, JobResult, PciAddress, Phase, Request, Requester, SelfTestOptions,
};
use crate::selftest;
use crate::store::JobState;

/// Runs the job to its end. An error means that no job began; otherwise `accepted` gets its id early on.
pub fn run(
    context: &Context,
    request: &Request,
    options: SelfTestOptions,
    by: &Requester,
    accepted: impl FnOnce(u64),
) -> Result<JobReport, Fault> {
    let mut job = open(context, JobKind::SelfTest, request, by)?;
    let targets = stand_ins(job.observation(), &request.gpus, options)?;
    job.rename(NAME);
    job.report.warnings.extend(left_out(job.observation(), &targets, options));

    job.record.target = snapshot(job.observation(), &targets);
    let mut host_plan = first_plan(&mut job, &targets, request)?;
    host_plan.services.warnings.clear();
    begin(&mut job, &host_plan, by)?;
    accepted(job.report.id);

    let gpus: Vec<PciAddress> = targets.keys().copied().collect();
    let outcome =
        prepare(&mut job, host_plan, &targets, request).map_or_else(give_up, |_| test(&mut job, &gpus, options));
    // The plans only stood for the test.
    job.report.gpus.clear();
    job.report.names.clear();
    Ok(finish(job, outcome))
}

fn test(job: &mut Job<'_>, gpus: &[PciAddress], options: SelfTestOptions) -> Outcome {
    job.enter(Phase::SetInstances);
    let pools = other_pools(job, gpus);
    let driver = job.gpus.lend(gpus);
    let (mut shown, mut position) = (String::new(), None);
    let (found, halt) = selftest::run(&*driver, gpus, &pools, options.mode, &mut |activity, fraction| {
        // Each GPU has the whole of `timeouts.job`.
        let now = Some((fraction * gpus.len() as f64) as usize);
        if std::mem::replace(&mut position, now) != now {
            job.start_clock();
        }
        job.check_cancel().and(job.check_deadline())?;
        if activity != shown {
            job.fraction = Some(fraction);
            activity.clone_into(&mut shown);
            job.announce(shown.clone());
        }
        Ok(())
    });
    job.note_changes(found.changes());

    services::turn_back(job);
    job.proceed(JobState::RollingBack);
    let rollback_error = restore(job, &job.record.old.clone()).err();
    let outcome = match halt.or_else(|| found.fault()) {
        Some(fault) if fault.kind == FaultKind::NoPermission && job.report.driver_changes == 0 => {
            Outcome::missed(JobResult::Refused, fault)
        }
        Some(fault) => Outcome::missed(JobResult::RolledBack, fault),
        None => Outcome::unchanged(false),
    };
    job.report.selftest = Some(found);
    outcome.unless_rollback_failed(rollback_error)
}

fn other_pools(job: &Job<'_>, tested: &[PciAddress]) -> selftest::Pools {
    let saved = job.saved();
    let fixed = |gpu: &Gpu| saved.placements.get(&gpu.address).into_iter().flatten().map(|it| it.start);
    let pools = job.observation().gpus.iter().filter(|gpu| saved.has_pool(gpu));
    pools.filter(|gpu| !tested.contains(&gpu.address)).map(|gpu| (gpu.address, fixed(gpu).collect())).collect()
}
