//! The `layout` setting, which a boot job carries out.

use super::job::Job;
use super::lookup::find_layout;
use super::proposal::{self, Basis, configured};
use super::survey::Survey;
use super::users::in_use;
use crate::model::{Device, Fault, FaultKind, Layout, Observation, Request};
use crate::store::{Choice, Configured};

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
    let proposal = proposal::for_layout(basis, layout, &Request::new(now.name));
    let mut proposal = proposal.map_err(|fault| Fault::combine(unreachable.iter().chain([&fault])).unwrap_or(fault))?;
    if let Some(choice) = &mut proposal.choice
        && !unreachable.is_empty()
    {
        // The setting has yet to be applied in full, so the next boot tries it again.
        choice.configured = saved.and_then(|saved| saved.configured.clone());
    }
    let survey = job.survey(&proposal.targets)?.all_fit()?;
    if survey.plans.iter().any(|plan| !plan.blockers.is_empty()) {
        return Err(in_use(job.host(), &survey.blockers, &job.report.layout));
    }
    job.report.warnings.extend(proposal.warnings);
    job.record.target = proposal.wants;
    job.record.choice = proposal.choice;
    Fault::combine(&unreachable).map_or(Ok(()), Err)
}

/// Whether the saved choice was made with this value of the setting in force, so that a boot leaves it aside.
fn is_adopted(now: &Configured, saved: Option<&Choice>) -> bool {
    saved.is_some_and(|saved| {
        let then = saved.configured.as_ref().filter(|then| then.name == now.name);
        // An edit of its definition counts only while it is still the layout in use.
        then.is_some_and(|then| saved.layout != now.name || then.definition == now.definition)
    })
}

/// Takes the GPUs that are dead or absent out of a layout. An index beyond the host names no GPU, and stays.
fn take_unreachable(layout: &mut Layout, observation: &Observation) -> Vec<Fault> {
    let lost = |device: &Device| observation.lost.iter().find(|lost| device.matches_lost(lost));
    let is_unreachable = |device: &mut Device| match device {
        Device::Index(_) => lost(device).is_some(),
        _ => !observation.gpus.iter().any(|gpu| device.matches(gpu)),
    };
    let named = layout.entries.iter_mut().filter_map(|entry| entry.selector.devices.as_mut());
    let taken = named.flat_map(|devices| devices.extract_if(.., is_unreachable).collect::<Vec<_>>());
    let fault = |device: Device| match lost(&device) {
        Some(lost) => lost.address.into_iter().fold(Fault::new(FaultKind::Driver, lost.to_string()), Fault::on_gpu),
        None => {
            let message = format!("GPU {device} is missing or cannot be read; mend it, or take it out of the layout");
            Fault::new(FaultKind::Driver, message)
        }
    };
    taken.map(fault).collect()
}

/// Plans the `layout` setting, if the next boot is to apply it.
pub fn check_setting(basis: Basis<'_>) -> Result<(), Fault> {
    let Some(setting) = configured(basis).filter(|setting| !is_adopted(setting, basis.saved)) else { return Ok(()) };
    let layout = find_layout(basis.sources, &setting.name, None, basis.observation)?;
    let proposal = proposal::for_layout(basis, layout, &Request::new(setting.name))?;
    Survey::of_gpus(&proposal.targets, basis.observation).all_fit().map(drop)
}
