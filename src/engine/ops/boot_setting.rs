//! Makes the `layout` setting the target of a boot job.

use crate::engine::job::schedulers::{self, Whom};
use crate::engine::job::state::Job;
use crate::engine::processes::in_use;
use crate::engine::request::layout_setting::is_adopted;
use crate::engine::request::lookup::find_layout;
use crate::engine::request::name_rules;
use crate::engine::request::proposal::{self, Basis, configured};
use crate::engine::request::target::Targets;
use crate::engine::saved::SavedChoice;
use crate::model::{Fault, FaultKind, GpuRef, Layout, Observation, Request};
use crate::store::{Choice, Marker};

/// Whether this boot job may apply the `layout` setting. One that follows a driver reload may not, so that an edit takes
/// effect only at a boot. The exception is a host with nothing saved on which the setting has failed.
pub fn may_adopt_setting(job: &Job<'_>) -> bool {
    let has_failed = job.choice.get() == Ok(None) && job.lock.guard.state().failure.is_some();
    has_failed || !job.context.store.is_marked(Marker::GpusRead)
}

/// Answers a failure to save the job's choice, and says whether the choice is new. The `layout` setting needs no lasting
/// copy, since every boot applies it again, so a copy in the runtime folder will do. Any other choice keeps the failure.
pub fn save_for_this_boot(job: &mut Job<'_>, failure: Fault) -> Result<bool, Fault> {
    let saved = job.choice.get()?;
    let is_setting = |choice: &Choice| {
        choice.configured.as_ref().is_some_and(|setting| setting.name == choice.layout && !is_adopted(setting, saved))
    };
    let Some(mut choice) = job.record.choice.clone().filter(is_setting) else { return Err(failure) };
    choice.pin_placements(&job.record.target, job.observation());
    job.guard().save_choice_for_this_boot(&choice).map_err(|_| failure.clone())?;
    job.choice = SavedChoice::of(Some(choice));
    job.warn(format!("the `layout` setting is not saved, so each boot applies it anew: {failure}"));
    Ok(true)
}

/// Makes the `layout` setting the job's target, if nothing is saved or it has changed since the save.
/// After an error there is still a target if the error is only about GPUs that cannot be reached.
pub fn adopt_setting(job: &mut Job<'_>, saved: Option<&Choice>) -> Result<(), Fault> {
    // A dead GPU is reported apart, and must not keep the layout from the others.
    let healthy = Observation { lost: Vec::new(), ..job.observation().clone() };
    let settings = job.settings.clone();
    let basis = Basis { sources: &*job.context.sources, settings: &settings, saved, observation: &healthy };
    let Some(now) = configured(basis) else { return Ok(()) };
    if is_adopted(&now, saved) {
        return Ok(());
    }
    job.rename(&now.name);
    let mut layout = find_layout(basis.sources, &now.name, None, &healthy)?;
    let unreachable = take_unreachable(&mut layout, job.observation());
    let request = Request::new(now.name);
    let proposal = proposal::for_layout(basis, layout, &request)
        .and_then(|mut proposal| name_rules::settle(job.context, basis, &request, &mut proposal).map(|()| proposal));
    let mut proposal = proposal.map_err(|fault| Fault::combine(unreachable.iter().chain([&fault])).unwrap_or(fault))?;
    if let Some(choice) = &mut proposal.choice
        && !unreachable.is_empty()
    {
        // The setting has yet to be applied in full, so the next boot tries it again.
        choice.configured = saved.and_then(|saved| saved.configured.clone());
    }
    // The plan needs the choice's bindings, or a unit that has started before them would be in the way.
    let earlier = std::mem::replace(&mut job.record.choice, proposal.choice);
    require_reachable(job, &proposal.targets).inspect_err(|_| job.record.choice = earlier)?;
    job.report.warnings.extend(proposal.warnings);
    job.record.target = proposal.wants;
    Fault::combine(&unreachable).map_or(Ok(()), Err)
}

/// Fails if a target does not fit, or if a holder is in its way.
fn require_reachable(job: &mut Job<'_>, targets: &Targets) -> Result<(), Fault> {
    let mut host_plan = job.plan(targets)?.all_fit()?;
    // On Talos a new setting restarts the daemon under running pods. Only a held device that must go counts here.
    if host_plan.disrupts() && job.context.store.is_marked(Marker::Booted) && schedulers::ask(job, Whom::Unasked)? {
        host_plan = job.plan(targets)?.all_fit()?;
    }
    if host_plan.plans.iter().any(|plan| !plan.blockers.is_empty()) {
        return Err(in_use(job.host(), &host_plan.blockers, &job.report.layout));
    }
    Ok(())
}

/// Takes the GPUs that are dead or absent out of a layout. An index beyond the host names no GPU, and stays.
fn take_unreachable(layout: &mut Layout, observation: &Observation) -> Vec<Fault> {
    let lost = |device: &GpuRef| observation.lost.iter().find(|lost| device.matches_lost(lost));
    let is_unreachable = |device: &mut GpuRef| match device {
        GpuRef::Index(_) => lost(device).is_some(),
        _ => !observation.gpus.iter().any(|gpu| device.matches(gpu)),
    };
    let named = layout.entries.iter_mut().filter_map(|entry| entry.selector.devices.as_mut());
    let taken = named.flat_map(|devices| devices.extract_if(.., is_unreachable).collect::<Vec<_>>());
    let fault = |device: GpuRef| match lost(&device) {
        Some(lost) => lost.fault(),
        None => {
            let message = format!("GPU {device} is missing or cannot be read; repair it, or take it out of the layout");
            Fault::new(FaultKind::Driver, message)
        }
    };
    taken.map(fault).collect()
}
