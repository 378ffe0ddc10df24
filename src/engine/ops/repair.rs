//! The job that brings drifted GPUs back to the saved choice, with `drift.action = "repair"`.

use crate::engine::context::Context;
use crate::engine::job::clients::run_before_units;
use crate::engine::job::finish::finish;
use crate::engine::job::outcome::Outcome;
use crate::engine::job::prepare::refusal;
use crate::engine::job::schedulers::{self, Whom};
use crate::engine::job::state::{Job, OWN_NAME};
use crate::engine::job::unattended::reach_each;
use crate::engine::names;
use crate::engine::request::target::{ProfileNames, Targets};
use crate::model::{Fault, FaultKind, JobKind, JobReport, JobResult};

/// Mends drift wherever nothing busy is in the way. If that is nowhere, there is no job.
pub fn repair(context: &Context) -> Result<Option<JobReport>, Fault> {
    let mut job = Job::new(context, context.sources.settings()?, JobKind::Repair, OWN_NAME)?;
    job.guard().flush()?;
    let Some(saved) = job.choice.get()?.cloned() else { return Ok(None) };
    // A repair that failed leaves a failure, and so does not stop the clients again at every interval.
    if !job.lock.guard.state().is_clear() {
        return Ok(None);
    }
    job.observe()?;
    schedulers::ask(&mut job, Whom::Unasked)?;
    let mut wants = saved.wants(job.observation());
    let host_plan = job.plan(&saved.targets(&wants, ProfileNames::Stored, job.observation()))?;
    let maintenance = context.store.maintenance();
    wants.retain(|address, want| {
        let lacks_names = job.observation().gpu(*address).is_some_and(|gpu| !names::differences(gpu, want).is_empty());
        host_plan.plans.iter().any(|plan| plan.address == *address && (lacks_names || !plan.steps.is_empty()))
            && maintenance.as_ref().is_none_or(|record| !record.terms.covers(*address))
            && host_plan.blockers.iter().all(|blocker| blocker.address != *address)
    });
    let targets = saved.targets(&wants, ProfileNames::Stored, job.observation());
    let host_plan = job.plan(&targets)?;
    // The `before` units may drain a scheduler that objects. Nothing else would change its answer.
    let is_hopeless = host_plan.objection.is_some() && job.host().present(&job.settings.clients.before)?.is_empty();
    if wants.is_empty() || is_hopeless || !host_plan.blockers.is_empty() {
        return Ok(None);
    }
    job.record.target = wants;
    job.record.after = job.host().present(&job.settings.clients.after)?;
    job.rename(&saved.layout);
    job.begin()?;
    job.announce_start(&saved.layout);
    let outcome = mend(&mut job, &targets);
    let changed = !job.gpus.touched.is_empty();
    Ok(Some(finish(job, Outcome { changed, ..outcome })))
}

fn mend(job: &mut Job<'_>, targets: &Targets) -> Outcome {
    if let Err(fault) = clear_the_way(job, targets) {
        return Outcome::missed(JobResult::Refused, fault);
    }
    match reach_each(job, targets, job.rules().strategy).fault() {
        None => Outcome::applied(),
        Some(fault) if job.gpus.touched.is_empty() && fault.kind == FaultKind::InUse => {
            Outcome::missed(JobResult::Refused, fault)
        }
        Some(fault) => Outcome::missed(JobResult::Failed, fault),
    }
}

/// Runs the `before` units, and refuses if the job would harm work on a GPU that it does not change.
fn clear_the_way(job: &mut Job<'_>, targets: &Targets) -> Result<(), Fault> {
    run_before_units(job)?;
    job.observe()?;
    let mut host_plan = job.plan(targets)?;
    host_plan.blockers.retain(|blocker| blocker.reason.is_some());
    refusal(job, &host_plan).map_or(Ok(()), Err)
}
