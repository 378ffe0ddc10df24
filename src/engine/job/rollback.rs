//! Takes GPUs back to what they held before a job.

use super::clients::stop_late_clients;
use super::converge::converge;
use super::outcome::Outcome;
use super::state::Job;
use super::{naming, services};
use crate::engine::kind::Strategy;
use crate::engine::request::name_sites::pinned;
use crate::engine::request::parked::remainder;
use crate::engine::request::target::{ProfileNames, Targets, withdrawal};
use crate::model::{Fault, JobResult, Phase};
use crate::store::{JobState, Wants};

/// How often a rollback is tried. The fault that ended the job may outlast it by a call or two.
const ATTEMPTS: usize = 2;

/// Returns every GPU that the job selected to what it held, touched or not: a driver reload empties them all.
/// `intended` is how the job ends if that works.
pub fn roll_back(job: &mut Job<'_>, intended: Outcome) -> Outcome {
    services::turn_back(job);
    job.proceed(JobState::RollingBack);
    let mut failure = restore(job, &job.record.old.clone()).err();
    if intended.result != JobResult::RebootRequired {
        unpark_unless_pending(job);
    } else if failure.is_none() {
        failure = job.lock.guard.park(&mut job.record).err().map(Fault::from);
    }
    intended.unless_rollback_failed(failure)
}

/// Brings GPUs to `wants`, whatever a cancel says, and verifies them.
pub fn restore(job: &mut Job<'_>, wants: &Wants) -> Result<(), Fault> {
    stop_late_clients(job);
    job.enter(Phase::RollBack);
    job.start_clock();
    let mut failure = None;
    for _ in 0..ATTEMPTS {
        job.observe_again()?;
        let targets = make_way(job, &job.saved().targets(wants, ProfileNames::Stored, job.observation()))?;
        failure = converge(job, &targets, Strategy::RollBack).fault();
        failure = failure.or(naming::assign(job, &targets).err());
        if failure.is_none() {
            break;
        }
    }
    failure.map_or(Ok(()), Err)
}

/// Brings back the old bindings, and stops the services whose instance is about to change. It returns the targets with
/// each name fixed at its place.
fn make_way(job: &mut Job<'_>, targets: &Targets) -> Result<Targets, Fault> {
    if !naming::has_bindings(job) && job.context.store.names().is_empty() {
        return Ok(targets.clone());
    }
    job.record.state = JobState::RollingBack;
    let host_plan = job.plan(targets)?;
    services::note(job, &host_plan.services);
    job.proceed(JobState::RollingBack);
    naming::bind(job).unwrap_or_else(|fault| job.warn(fault));
    services::make_way(job, &host_plan.services, Strategy::RollBack)?;
    if !host_plan.services.stop.is_empty() {
        job.observe_again()?;
    }
    Ok(pinned(targets, &host_plan.plans))
}

/// Takes from an earlier parked job the GPUs whose pending mode this one, though it failed, has cancelled.
pub fn unpark_unless_pending(job: &mut Job<'_>) {
    let Some(parked) = job.lock.guard.state().parked.clone() else { return };
    let pending = withdrawal(Some(&parked), job.observation());
    let is_cancelled = |address| job.record.old.contains_key(&address) && !pending.contains_key(&address);
    let rest = remainder(&parked, is_cancelled, job.saved(), job.observation());
    let stored = job.guard().set_parked(rest);
    job.warn_unless(stored);
}
