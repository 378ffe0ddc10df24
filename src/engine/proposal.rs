//! From a request to what each GPU should hold, and what that would take.

use super::blockers::Survey;
use super::converge::Targets;
use super::{Engine, digest};
use crate::model::{
    Device, Fault, FaultKind, KnownLayout, Layout, LayoutList, Observation, Plan, PlannedUnits, Request, Settings,
    Step, Want,
};
use crate::store::{Choice, Configured, Ledger, Wants};
use crate::{config, plan};

pub struct Proposal {
    pub name: String,
    pub wants: Wants,
    /// `wants` with their hints, and the withdrawal of a parked job.
    pub targets: Targets,
    /// What to save, if the request persists.
    pub choice: Option<Choice>,
    pub warnings: Vec<String>,
}

impl Engine {
    /// Changes nothing.
    pub fn plan(&self, request: &Request, observation: &Observation) -> Result<Plan, Fault> {
        let mut settings = self.sources.settings()?;
        settings.clients.stop.retain(|unit| !request.keep_running.contains(unit));
        let observation = &super::blockers::with_allocations(observation, request);
        let saved = self.store.choice()?;
        let layout = self.find_layout(request, observation)?;
        let mut proposal = self.propose(layout, request, &settings, saved.as_ref(), observation)?;
        proposal.withdraw(&self.store.load()?, observation);
        let survey = self.survey(&proposal.targets, observation, &settings, request.manage_clients)?.all_fit()?;

        let mut units = PlannedUnits::default();
        if request.manage_clients && survey.disrupts() {
            units = PlannedUnits {
                before: self.host.present(&settings.clients.before)?,
                stop: survey.units.iter().rev().map(|unit| unit.name.clone()).collect(),
                refresh: self.host.present(&settings.clients.refresh)?,
                after: self.host.present(&settings.clients.after)?,
            };
        }
        let reset = survey.resetting(observation);
        Ok(Plan {
            layout: proposal.name,
            changes: survey.changes(),
            saves: proposal.choice.is_some_and(|choice| !saved.is_some_and(|saved| saved.is_same(&choice))),
            provisional: survey.plans.iter().any(|plan| plan.provisional),
            units,
            reset: reset.iter().map(|gpu| gpu.address).collect(),
            reboot_likely: reset.iter().any(|gpu| gpu.virtualized),
            reboot: request.reboot.unwrap_or(settings.reboot),
            warnings: proposal.warnings,
            digest: survey.digest(),
            blockers: survey.blockers,
            gpus: survey.plans,
        })
    }

    /// Without a driver there are only the files.
    pub fn layouts(&self, observation: Option<&Observation>) -> LayoutList {
        let mut list = self.sources.layouts();
        for layout in observation.map(plan::generated_layouts).unwrap_or_default() {
            if list.layouts.iter().all(|known| known.layout.name != layout.name) {
                list.layouts.push(KnownLayout { layout, file: None });
            }
        }
        list
    }

    /// Looks in the request's document, then in `layouts.d`, then among the generated layouts.
    pub(super) fn find_layout(&self, request: &Request, observation: &Observation) -> Result<Layout, Fault> {
        let name = request.layout.as_str();
        let document = request.document.as_deref().map(|text| config::Document::parse("document", text)).transpose()?;
        match &document {
            Some(document) if name.is_empty() => return document.only(),
            None if name.is_empty() => {
                return Err(Fault::new(FaultKind::InvalidArgs, "no layout is named; `migctl layouts` lists them"));
            }
            _ => {}
        }
        if let Some(layout) = document.as_ref().and_then(|document| document.layout(name)) {
            return layout;
        }
        let files = self.sources.layouts();
        if let Some(known) = files.layouts.iter().find(|known| known.layout.name == name) {
            return Ok(known.layout.clone());
        }
        // A generated layout of the same name is not what that file's author meant.
        if let Some(mistake) = files.broken.get(name) {
            return Err(mistake.clone());
        }
        if let Some(layout) = config::parse_inline(name).or_else(|| plan::generated_layout(name, observation).map(Ok)) {
            return layout;
        }
        let list = self.layouts(Some(observation));
        let mut known = document.as_ref().map(config::Document::names).unwrap_or_default();
        known.extend(list.layouts.iter().map(|known| known.layout.name.as_str()));
        let mut fault = config::unknown_layout(name, &known);
        // The name may well be in the file that is broken.
        fault.message.extend(files.warnings.iter().map(|warning| format!("\n{warning}")));
        Err(fault)
    }

    pub(super) fn propose(
        &self,
        mut layout: Layout,
        request: &Request,
        settings: &Settings,
        saved: Option<&Choice>,
        observation: &Observation,
    ) -> Result<Proposal, Fault> {
        let name = layout.name.clone();
        let saves_mode_only = request.mode_only && !request.defer_instances;
        let is_cut = saves_mode_only && layout.entries.iter().any(|entry| entry.want != entry.want.mode_only());
        if is_cut {
            layout.entries.iter_mut().for_each(|entry| entry.want = entry.want.mode_only());
        }
        let plan::Selection { mut wants, mut warnings } = plan::select(&layout, &request.gpus, observation)?;
        // A file that cannot be read at all may hold another definition of this name.
        if request.document.is_none() {
            warnings.extend(self.sources.layouts().warnings);
        }
        let saved = saved.cloned().unwrap_or_default();

        // Asking for the mode that is already saved must not drop the saved instances.
        let mut replaced = wants.clone();
        if saves_mode_only {
            let before = saved.wants(observation);
            replaced.retain(|address, want| before.get(address).is_none_or(|old| old.enabled() != want.enabled()));
        }
        let narrowed = !request.gpus.is_empty() || replaced.len() < wants.len();
        if is_cut {
            // Status and node labels show the saved name, and must not promise the instances.
            layout.name += " (mode only)";
        }
        let choice = request.persist.then(|| Choice {
            configured: self.configured(settings, &saved),
            ..if replaced.is_empty() { saved.clone() } else { saved.merged(&layout, &replaced, narrowed, observation) }
        });
        if request.mode_only && request.defer_instances {
            self.survey(&saved.targets_for(&wants, observation), observation, settings, false)?.all_fit()?;
            wants.values_mut().for_each(|want| *want = want.mode_only());
        }
        Ok(Proposal { name, targets: saved.targets_for(&wants, observation), wants, choice, warnings })
    }

    /// The `layout` setting as it stands.
    pub(super) fn configured(&self, settings: &Settings, saved: &Choice) -> Option<Configured> {
        let name = settings.layout.clone()?;
        let files = self.sources.layouts();
        let defined = files.layouts.iter().find(|known| known.layout.name == name);
        // A file that no longer parses is not a new definition.
        let last_known = || saved.configured.clone().filter(|old| old.name == name)?.definition;
        Some(Configured { definition: defined.map(|known| digest(&known.layout.entries)).or_else(last_known), name })
    }
}

impl Proposal {
    /// A parked job leaves modes pending, which the next reboot would bring about unasked.
    pub fn withdraw(&mut self, ledger: &Ledger, observation: &Observation) {
        for (address, target) in withdrawal(ledger, observation) {
            self.targets.entry(address).or_insert(target);
        }
    }
}

/// Targets that cancel what a parked job left pending, and change nothing else.
pub fn withdrawal(ledger: &Ledger, observation: &Observation) -> Targets {
    let parked = ledger.parked.iter().flat_map(|intent| intent.target.keys());
    let pending = parked.filter_map(|address| {
        let mig = observation.gpu(*address)?.mig.as_ref().filter(|mig| mig.pending != mig.enabled)?;
        Some((*address, if mig.enabled { Want::Keep } else { Want::Disabled }))
    });
    Choice::default().targets_for(&pending.collect(), observation)
}

impl Survey {
    /// Covers the changes alone, so a job that starts elsewhere on the host does not spoil it.
    pub fn digest(&self) -> String {
        let changing = self.plans.iter().filter(|plan| !plan.steps.is_empty());
        let steps: Vec<(Device, &[Step])> =
            changing.map(|plan| (Device::Address(plan.address), &plan.steps[..])).collect();
        // A provisional plan has no instance steps yet, so what it is for counts too.
        digest(&(steps, &self.provisional_wants))
    }
}
