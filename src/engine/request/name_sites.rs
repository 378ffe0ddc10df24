//! Where each name lies once some plans have run.

use std::collections::{BTreeMap, BTreeSet};

use super::target::Targets;
use crate::model::{Fate, GpuPlan, Observation, PciAddress, Want};
use crate::store::{Choice, NameRecord};

/// A GPU, with the start of an instance, or with `None` for all of it.
pub type Place = (PciAddress, Option<u32>);

/// The devices of one name.
#[derive(Debug, Default)]
pub struct Site {
    pub places: BTreeSet<Place>,
    /// Whether the plans have yet to make or change one of them.
    pub is_pending: bool,
}

impl Site {
    /// Whether these very devices exist, and stay.
    pub fn is_at(&self, places: &BTreeSet<Place>) -> bool {
        !self.is_pending && self.places == *places
    }

    pub fn is_whole(&self) -> bool {
        self.places.iter().all(|(_, start)| start.is_none())
    }
}

pub fn places_of(record: &NameRecord) -> BTreeSet<Place> {
    record.parts.iter().map(|part| (part.address, part.start)).collect()
}

/// The site of each name. `lasting` is the choice that will be saved by then.
pub fn sites(
    observation: &Observation,
    targets: &Targets,
    plans: &[GpuPlan],
    lasting: &Choice,
) -> BTreeMap<String, Site> {
    let mut sites: BTreeMap<String, Site> = BTreeMap::new();
    let mut add = |name: &String, place: Option<Place>, stays: bool| {
        let site = sites.entry(name.clone()).or_default();
        site.places.extend(place);
        site.is_pending |= !stays;
    };
    for plan in plans {
        let (Some(gpu), Some(target)) = (observation.gpu(plan.address), targets.get(&plan.address)) else { continue };
        // A want for the mode alone says nothing of names, so they stay for as long as the choice has them.
        if matches!(target.want, Want::Keep | Want::Disabled) && !plan.changes_mode() {
            let saved = gpu.names().filter(|(name, _)| lasting.want(gpu).is_some_and(|it| it.has_name(name)));
            saved.for_each(|(name, start)| add(name, Some((gpu.address, start)), true));
        }
        plan.instance_name.iter().for_each(|name| add(name, Some((gpu.address, None)), !plan.changes_mode()));
        for planned in plan.instances.iter().filter(|planned| planned.fate != Fate::Removed) {
            let place = Some((gpu.address, Some(planned.instance.start)));
            planned.instance.name.iter().for_each(|name| add(name, place, planned.fate == Fate::Kept));
        }
        if plan.provisional {
            target.want.bindings().into_iter().for_each(|binding| add(&binding.name, None, false));
        }
    }
    // A name for whole GPUs may also have some that no plan is for.
    for gpu in observation.gpus.iter().filter(|gpu| !targets.contains_key(&gpu.address)) {
        if let Some(site) = gpu.instance_name.as_ref().and_then(|name| sites.get_mut(name)).filter(|it| it.is_whole()) {
            site.places.insert((gpu.address, None));
        }
    }
    sites
}

/// Whether a job bears on a name: it gives the name a site, or has one of the name's GPUs among its targets.
pub fn is_concerned(record: &NameRecord, sites: &BTreeMap<String, Site>, targets: &Targets) -> bool {
    sites.contains_key(&record.name) || record.parts.iter().any(|part| targets.contains_key(&part.address))
}

/// Whether the plans leave the devices at a place as they are.
pub fn is_untouched((address, start): Place, plans: &[GpuPlan]) -> bool {
    plans.iter().filter(|plan| plan.address == address).all(|plan| match start {
        Some(start) => plan.instances.iter().any(|it| it.instance.start == start && it.fate == Fate::Kept),
        None => !plan.changes_mode(),
    })
}

/// Fixes each name at the place that its plan gives it, so that no later plan of the job moves it.
pub fn pinned(targets: &Targets, plans: &[GpuPlan]) -> Targets {
    let mut targets = targets.clone();
    for plan in plans.iter().filter(|plan| !plan.provisional) {
        if let Some(target) = targets.get_mut(&plan.address).filter(|target| target.want.has_names())
            && let Want::Listed(_) = target.want.fixed()
        {
            target.want = target.want.with_instances(plan.fixed_outcome());
        }
    }
    targets
}
