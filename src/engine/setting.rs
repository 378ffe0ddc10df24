//! The `layout` setting, which a boot job carries out.

use super::blockers::in_use;
use super::converge::combine;
use super::job::Job;
use crate::model::{Device, Fault, FaultKind, Layout, LostGpu, Observation, Request, lack_mig};
use crate::store::Choice;

impl Job<'_> {
    /// Makes the `layout` setting this job's target, if nothing is saved or it changed since the save.
    pub fn adopt_setting(&mut self, saved: Option<&Choice>) -> Result<(), Fault> {
        let Some(now) = self.engine.configured(&self.settings, &saved.cloned().unwrap_or_default()) else {
            return Ok(());
        };
        // An edit of its definition counts only while it is still the layout in use.
        let is_current = |saved: &Choice| {
            let then = saved.configured.as_ref().filter(|then| then.name == now.name);
            then.is_some_and(|then| saved.layout != now.name || then.definition == now.definition)
        };
        if saved.is_some_and(is_current) {
            return Ok(());
        }
        self.rename(&now.name);
        let request = Request::new(now.name);
        // A dead GPU is reported apart, and must not keep the layout from the others.
        let healthy = Observation { lost: Vec::new(), ..self.observation.clone() };
        let mut layout = self.engine.find_layout(&request, &healthy)?;
        if layout.only_disables() && self.observation.lost.is_empty() && lack_mig(&self.observation.gpus) {
            return Ok(());
        }
        let unreachable = take_unreachable(&mut layout, &self.observation);
        let proposal = self.engine.propose(layout, &request, &self.settings, saved, &healthy);
        let mut proposal = proposal.map_err(|fault| combine(unreachable.iter().chain([&fault])).unwrap_or(fault))?;
        if let Some(choice) = proposal.choice.as_mut().filter(|_| !unreachable.is_empty()) {
            // The setting has yet to be applied in full, so the next boot tries it again.
            choice.configured = saved.and_then(|saved| saved.configured.clone());
        }
        let survey = self.engine.survey(&proposal.targets, &healthy, &self.settings, true)?.all_fit()?;
        if survey.plans.iter().any(|plan| !plan.blockers.is_empty()) {
            return Err(in_use(&survey.blockers, &self.report.layout));
        }
        self.report.warnings.extend(proposal.warnings);
        (self.intent.target, self.intent.choice) = (proposal.wants, proposal.choice);
        combine(&unreachable).map_or(Ok(()), Err)
    }
}

/// Takes the GPUs that are dead or absent out of a layout. An index beyond the host names no GPU, and stays.
fn take_unreachable(layout: &mut Layout, observation: &Observation) -> Vec<Fault> {
    let lost = |device: &Device| {
        let is_it = |lost: &&LostGpu| match device {
            Device::Index(index) => lost.index == *index,
            _ => lost.address.is_some_and(|address| *device == Device::Address(address)),
        };
        observation.lost.iter().find(is_it)
    };
    let is_unreachable = |device: &mut Device| match device {
        Device::Index(_) => lost(device).is_some(),
        _ => !observation.gpus.iter().any(|gpu| device.matches(gpu)),
    };
    let named = layout.entries.iter_mut().filter_map(|entry| entry.selector.devices.as_mut());
    let taken = named.flat_map(|devices| devices.extract_if(.., is_unreachable).collect::<Vec<_>>());
    let fault = |device: Device| match lost(&device) {
        Some(lost) => format!("GPU {device} cannot be read: {}", lost.error),
        None => format!("GPU {device} is missing or cannot be read; mend it, or take it out of the layout"),
    };
    taken.map(|device| Fault::new(FaultKind::Driver, fault(device))).collect()
}
