//! The self-test as a job. It never commits, so its end, a cancel and a crash all roll back to what the GPUs held.

use super::apply::{begin, check, give_up, prepare, refuse_to_stop_caller};
use super::recover::recover;
use crate::engine::context::Context;
use crate::engine::job::finish::{Ending, finish};
use crate::engine::job::rollback::restore;
use crate::engine::job::state::Job;
use crate::engine::leases::end_what_is_over;
use crate::engine::request::proposal;
use crate::engine::request::selftest_targets::{NAME, stand_ins};
use crate::engine::request::target::snapshot;
use crate::model::{
    Fault, FaultKind, JobKind, JobReport, JobResult, PciAddress, Phase, Request, Requester, SelfTestOptions,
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
    let settings = context.sources.settings()?;
    recover(context)?;
    end_what_is_over(context);
    let mut job = Job::new(context, settings, JobKind::SelfTest, &by.name)?;
    job.guard().flush()?;
    job.require_no_other()?;
    job.gpus.observe()?;
    let targets = stand_ins(job.observation(), &request.gpus, options)?;
    job.rename(NAME);
    job.record.permissions = proposal::permissions(request);
    job.record.target = snapshot(job.observation(), &targets);
    let host_plan = job.plan(&targets)?;
    let host_plan = check(&mut job, host_plan, request)?;
    refuse_to_stop_caller(&job, &host_plan, by)?;
    begin(&mut job, &host_plan)?;
    job.announce_start(NAME);
    accepted(job.report.id);

    match prepare(&mut job, host_plan, &targets, request) {
        Ok(()) => test(&mut job, &targets.into_keys().collect::<Vec<_>>(), options),
        Err(fault) => give_up(&mut job, fault),
    }
    // The plans only stood for the test.
    job.report.gpus.clear();
    Ok(finish(job, Ending::Plain))
}

fn test(job: &mut Job<'_>, gpus: &[PciAddress], options: SelfTestOptions) {
    job.enter(Phase::SetInstances);
    let driver = job.gpus.lend(gpus);
    let (mut shown, mut position) = (String::new(), None);
    let (found, halt) = selftest::run(&*driver, gpus, options.mode, &mut |activity, fraction| {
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

    job.proceed(JobState::RollingBack);
    job.report.rollback_error = restore(job, &job.record.old.clone()).err();
    job.report.changed = job.report.rollback_error.is_some();
    job.report.error = halt.or_else(|| found.fault());
    job.report.result = match &job.report.error {
        _ if job.report.changed => JobResult::Degraded,
        Some(fault) if fault.kind == FaultKind::NoPermission && job.report.driver_changes == 0 => JobResult::Refused,
        Some(_) => JobResult::RolledBack,
        None => JobResult::Unchanged,
    };
    job.report.selftest = Some(found);
}
