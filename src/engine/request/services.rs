//! What a plan means for the names and their units: which services stop, and which start.

use std::collections::{BTreeMap, BTreeSet};

use super::name_sites::{Place, Site, is_concerned, is_untouched, places_of, sites};
use super::target::Targets;
use crate::engine::context::Context;
use crate::engine::processes::GIVEN_TO_SERVICE;
use crate::host::{Host, RunningUnit, Starter};
use crate::model::{
    Bindings, Change, Fault, Gpu, GpuPlan, Holder, Holding, NameFate, Observation, PlannedName, Process, Request,
    ServiceState, SmallChange,
};
use crate::store::{Choice, NameRecord};

/// Which enabled services a job starts although their instance stays.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Revival {
    None,
    Failed,
    /// Those that do not run.
    Down,
}

impl Revival {
    pub fn of(request: &Request) -> Self {
        match request.change {
            Change::Small(SmallChange::Reapply) => Self::Down,
            Change::Small(SmallChange::EndMaintenance) => Self::Failed,
            _ => Self::None,
        }
    }
}

/// The names and the bound units, as one plan finds them.
pub struct Services<'a> {
    host: &'a dyn Host,
    /// The choice that will be saved once the plan has run.
    lasting: &'a Choice,
    bindings: Bindings,
    records: Vec<NameRecord>,
    states: BTreeMap<String, ServiceState>,
    revival: Revival,
}

/// What some plans do to names and services.
#[derive(Default)]
pub struct ServicePlan {
    pub names: Vec<PlannedName>,
    /// Whether a name that keeps its instance gets other units.
    pub rebinds: bool,
    /// The services that must stop, each with the place that it leaves or will get.
    pub leaving: BTreeMap<String, Option<Place>>,
    /// Those with their dependents and triggers, in start order. Empty unless the job may stop them.
    pub stop: Vec<RunningUnit>,
    /// Those that stop, were in good order, and get an instance. If one does not come back, the job rolls back.
    pub required: Vec<String>,
    /// The services that start: the stopped ones that get an instance, and the enabled ones whose instance is new.
    pub start: Vec<String>,
    pub warnings: Vec<String>,
}

impl ServicePlan {
    pub fn has_work(&self) -> bool {
        self.rebinds || self.withdrawn().next().is_some() || !self.leaving.is_empty() || !self.start.is_empty()
    }

    /// The names whose files must go before a GPU changes.
    pub fn withdrawn(&self) -> impl Iterator<Item = &String> {
        self.names.iter().filter(|name| name.fate != NameFate::Kept).map(|name| &name.name)
    }
}

impl<'a> Services<'a> {
    /// Asks the service manager only if some unit is bound.
    pub fn load(context: &'a Context, lasting: &'a Choice, revival: Revival) -> Result<Self, Fault> {
        let (host, bindings, records) = (&*context.host, lasting.bindings(), context.store.names());
        let units: BTreeSet<&String> = records.iter().flat_map(|record| &record.units).chain(bindings.keys()).collect();
        let units: Vec<String> = units.into_iter().cloned().collect();
        let states = if units.is_empty() { BTreeMap::new() } else { host.service_states(&units)? };
        Ok(Self { host, lasting, bindings, records, states, revival })
    }

    /// The units that a layout binds, or has bound until now.
    pub fn bound_units(&self) -> impl Iterator<Item = &String> {
        self.states.keys()
    }

    fn state(&self, unit: &str) -> ServiceState {
        self.states.get(unit).copied().unwrap_or(ServiceState::Absent)
    }

    fn name_of(&self, unit: &str) -> Option<&String> {
        self.bindings.get(unit)?.as_ref()
    }

    /// Whether a unit runs from before its binding, and the targets give it an instance.
    fn is_newcomer(&self, unit: &String, targets: &Targets) -> bool {
        self.state(unit).runs()
            && self.records.iter().all(|record| !record.units.contains(unit))
            && self.name_of(unit).is_some_and(|name| targets.values().any(|target| target.want.has_name(name)))
    }

    /// The read as the planner needs it. The running services hold their devices in place of their processes, and the
    /// others hold nothing. A container on a service's device is taken to be that service's, as a compose stack's is.
    pub fn as_holders(&self, observation: &Observation, targets: &Targets) -> Observation {
        let mut observation = observation.clone();
        for device in observation.gpus.iter_mut().flat_map(Gpu::device_holders) {
            device.allocated_to.retain(|holder| holder.service().is_none_or(|unit| self.state(unit).runs()));
            let mut own: BTreeSet<String> = device.allocated_to.iter().filter_map(Holder::service).cloned().collect();
            let has_service = !own.is_empty();
            for unit in device.users.iter().filter_map(|user| user.unit.as_ref()) {
                if self.is_newcomer(unit, targets) && own.insert(unit.clone()) {
                    device.allocated_to.push(Holder::Service(unit.clone()));
                }
            }
            let is_own = |user: &Process| user.unit.as_ref().is_some_and(|unit| own.contains(unit));
            device.users.retain(|user| !(is_own(user) || (has_service && user.is_plain_container())));
        }
        observation
    }

    /// Works out which services stop and start. `observation` comes from [`Self::as_holders`].
    pub fn plan(&self, observation: &Observation, targets: &Targets, plans: &[GpuPlan]) -> Result<ServicePlan, Fault> {
        let sites = sites(observation, targets, plans, self.lasting);
        let site_of = |unit: &String| sites.get(self.name_of(unit)?);
        let mut plan = ServicePlan::default();
        for record in self.records.iter().filter(|record| is_concerned(record, &sites, targets)) {
            let (places, is_intact) = (places_of(record), record.is_intact(&observation.gpus));
            let fate = match sites.get(&record.name) {
                None => NameFate::Gone,
                Some(site) if is_intact && site.is_at(&places) => NameFate::Kept,
                Some(site) if is_intact && has_moved(record, site, observation, targets, plans) => NameFate::Moved,
                Some(_) => NameFate::Changed,
            };
            plan.names.push(PlannedName { name: record.name.clone(), fate });
            plan.rebinds |= !self.units_of(&record.name).eq(&record.units);
            let stays = |unit: &String| match self.bindings.contains_key(unit) {
                true => site_of(unit).is_some_and(|site| site.is_at(&places)),
                false => places.iter().all(|place| is_untouched(*place, plans)),
            };
            let leaving = record.units.iter().filter(|unit| self.state(unit).runs() && !(is_intact && stays(unit)));
            plan.leaving.extend(leaving.map(|unit| (unit.clone(), places.first().copied())));
        }
        let new = sites.keys().filter(|name| self.records.iter().all(|record| record.name != **name));
        plan.names.extend(new.map(|name| PlannedName { name: name.clone(), fate: NameFate::New }));
        plan.names.sort_by(|a, b| a.name.cmp(&b.name));

        let mut down = Vec::new();
        for (unit, site) in self.bindings.keys().filter_map(|unit| Some((unit, site_of(unit)?))) {
            let state = self.state(unit);
            if self.is_newcomer(unit, targets) && !runs_only_at(unit, site, observation) {
                plan.leaving.insert(unit.clone(), site.places.first().copied());
            }
            if plan.leaving.contains_key(unit) {
                plan.start.push(unit.clone());
                plan.required.extend((!state.has_failed()).then(|| unit.clone()));
            } else if state == ServiceState::Absent {
                plan.warnings.push(format!("the layout binds {unit}, which is absent or masked, or is an alias"));
            } else if !state.runs() && self.is_due(unit, &plan.names) {
                down.push(unit.clone());
            }
        }
        let starters = if down.is_empty() { BTreeMap::new() } else { self.host.starters(&down)? };
        for (unit, starter) in starters {
            match starter {
                Starter::Boot => plan.start.push(unit),
                Starter::OtherUnit => {}
                Starter::Nothing => {
                    plan.warnings.push(format!(
                        "{unit} is not enabled, so it is not started; run `systemctl enable --now {unit}`"
                    ));
                }
            }
        }
        plan.warnings.extend(self.warnings(&plan));
        Ok(plan)
    }

    /// The holders of each instance that a service would newly get. The plans leave those instances in place.
    pub fn displaced(&self, observation: &Observation, targets: &Targets, plans: &[GpuPlan]) -> Vec<Holding> {
        let mut displaced = Vec::new();
        for (name, site) in sites(observation, targets, plans, self.lasting) {
            for (gpu, start) in
                site.places.iter().filter_map(|(address, start)| Some((observation.gpu(*address)?, *start)))
            {
                let held = holdings_at(gpu, start);
                let had_it = self.records.iter().any(|record| record.name == name && !record.units.is_empty())
                    && gpu.names().any(|own| own == (&name, start));
                let runs_here =
                    |it: &Holding| it.holder.service().is_some_and(|unit| self.name_of(unit) == Some(&name));
                if !site.is_pending && self.units_of(&name).next().is_some() && !had_it && !held.iter().any(runs_here) {
                    let reason = Some(format!("{GIVEN_TO_SERVICE} {name}"));
                    let others = held.into_iter().filter(|it| it.holder.service().is_none());
                    displaced.extend(others.map(|it| Holding { reason: reason.clone(), ..it }));
                }
            }
        }
        displaced
    }

    fn units_of<'s>(&'s self, name: &'s str) -> impl Iterator<Item = &'s String> {
        self.bindings.iter().filter(move |(_, own)| own.as_deref() == Some(name)).map(|(unit, _)| unit)
    }

    /// Whether a unit that is down is to start, if it is enabled.
    fn is_due(&self, unit: &String, names: &[PlannedName]) -> bool {
        let name = self.name_of(unit);
        let had_it = self.records.iter().any(|record| Some(&record.name) == name && record.units.contains(unit))
            && names.iter().any(|it| Some(&it.name) == name && it.fate == NameFate::Kept);
        !had_it || self.revival == Revival::Down || (self.revival == Revival::Failed && self.state(unit).has_failed())
    }

    fn warnings(&self, plan: &ServicePlan) -> Vec<String> {
        let moved = plan.names.iter().filter(|name| name.fate == NameFate::Moved);
        let moved = moved.map(|PlannedName { name, .. }| format!("{name} has to move to other slices to make room"));
        let retired = plan.leaving.keys().filter(|unit| self.bindings.get(*unit) == Some(&None));
        moved
            .chain(retired.map(|unit| {
                format!("{unit} stops and stays down, because the layout no longer binds it to an instance")
            }))
            .collect()
    }
}

/// Whether a name gets the same kind of instance at another place of its GPU, which the layout has not asked for.
fn has_moved(
    record: &NameRecord,
    site: &Site,
    observation: &Observation,
    targets: &Targets,
    plans: &[GpuPlan],
) -> bool {
    let moved = || {
        let (part, (address, start)) = (record.parts.first()?, *site.places.first()?);
        let old = observation.gpu(address).filter(|_| part.address == address)?.instance_at(part.start?)?.named();
        let new = plans.iter().find(|plan| plan.address == address)?.outcome();
        let new = new.into_iter().find(|instance| Some(instance.start) == start)?;
        let is_free = targets.get(&address)?.want.listed_as(&record.name)?.start.is_none();
        Some(is_free && (old.profile, old.compute) == (new.profile, new.compute))
    };
    moved() == Some(true)
}

/// Whether a unit has a process on a site that stays, and none anywhere else.
fn runs_only_at(unit: &String, site: &Site, observation: &Observation) -> bool {
    let is_at = |gpu: &Gpu, start| holdings_at(gpu, start).iter().any(|it| it.holder.service() == Some(unit));
    let mut places = BTreeSet::new();
    for gpu in &observation.gpus {
        let starts = gpu.instances().map(|instance| Some(instance.placement.start));
        places.extend(starts.chain([None]).filter(|start| is_at(gpu, *start)).map(|start| (gpu.address, start)));
    }
    !site.is_pending && !places.is_empty() && places.is_subset(&site.places)
}

fn holdings_at(gpu: &Gpu, start: Option<u32>) -> Vec<Holding> {
    match start.map(|start| gpu.instance_at(start)) {
        None => gpu.holders().map(|holder| gpu.holding(None, holder)).collect(),
        Some(instance) => {
            instance.iter().flat_map(|it| it.compute.iter().flat_map(|compute| gpu.holdings_of(it, compute))).collect()
        }
    }
}
