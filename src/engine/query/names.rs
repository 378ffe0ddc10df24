//! The layout's names with their devices and units, for the status, and the wait until all of them serve.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;

use crate::engine::context::Context;
use crate::engine::names::{has_files, intact, is_withheld};
use crate::engine::saved::SavedChoice;
use crate::host::Starter;
use crate::model::{Maintenance, NameStatus, NamedDevice, Observation, Remedy, ServiceState, ServiceStatus};
use crate::store::{Choice, NamePart, NameRecord};

/// Every name that is saved, or that an instance has now.
pub fn name_statuses(
    context: &Context,
    observation: &Observation,
    saved: &Choice,
    maintenance: Option<&Maintenance>,
) -> Vec<NameStatus> {
    let records = intact(context, &observation.gpus);
    let mut units: BTreeMap<&String, &[String]> = records.iter().map(|record| (&record.name, &[][..])).collect();
    units.extend(saved.instance_names().map(|binding| (&binding.name, &binding.units[..])));
    let services = services(context, &units.values().copied().flatten().cloned().collect::<Vec<_>>());
    let device = |part: &NamePart| {
        let (gpu, NamePart { address, start, profile, uuids, .. }) =
            (observation.gpu(part.address)?.index, part.clone());
        Some(NamedDevice { gpu, address, profile, start, uuids })
    };
    let status = |(name, units): (&String, &[String])| {
        let record = records.iter().find(|record| record.name == *name);
        NameStatus {
            name: name.clone(),
            devices: record.iter().flat_map(|record| &record.parts).filter_map(device).collect(),
            units: units.iter().filter_map(|unit| services.get(unit).cloned()).collect(),
            problem: problem(context, record, maintenance),
        }
    };
    units.into_iter().map(status).collect()
}

/// Asks anew how the units of some names stand.
pub fn refresh_services(context: &Context, names: &mut [NameStatus]) {
    let now = services(context, &units_of(names));
    for service in names.iter_mut().flat_map(|name| &mut name.units) {
        now.get(&service.unit).into_iter().for_each(|now| service.clone_from(now));
    }
}

pub fn units_of(names: &[NameStatus]) -> Vec<String> {
    names.iter().flat_map(|name| &name.units).map(|service| service.unit.clone()).collect()
}

fn problem(context: &Context, record: Option<&NameRecord>, maintenance: Option<&Maintenance>) -> Option<String> {
    match (record, maintenance) {
        (None, _) => Some("its instance does not exist now; see `migctl status`".to_owned()),
        (Some(record), Some(terms)) if is_withheld(record, maintenance) => {
            Some(format!("its GPU is in {}; {}", terms.describe(), Remedy::EndMaintenance))
        }
        (Some(record), _) if !has_files(context, &record.name) => {
            Some(format!("a job is changing it; {}", Remedy::Wait))
        }
        _ => None,
    }
}

/// A unit about which systemd cannot be asked counts as enabled, so that it is not taken to serve.
fn services(context: &Context, units: &[String]) -> BTreeMap<String, ServiceStatus> {
    if units.is_empty() {
        return BTreeMap::new();
    }
    let (states, starters) = (context.host.service_states(units).unwrap_or_default(), context.host.starters(units));
    let status = |unit: &String| ServiceStatus {
        unit: unit.clone(),
        state: states.get(unit).copied().unwrap_or(ServiceState::Unknown),
        enabled: starters.as_ref().map_or(true, |starters| starters.get(unit) == Some(&Starter::Boot)),
    };
    units.iter().map(|unit| (unit.clone(), status(unit))).collect()
}

/// Whether every enabled bound unit is up on its instance. It opens no driver session, and does not wait.
pub fn is_serving(context: &Context) -> bool {
    let bindings = SavedChoice::load(&context.store).or_empty().bindings();
    let bound: Vec<String> = bindings.iter().filter(|(_, name)| name.is_some()).map(|(unit, _)| unit.clone()).collect();
    let enabled: Vec<ServiceStatus> = services(context, &bound).into_values().filter(|it| it.enabled).collect();
    let names: BTreeSet<&String> = enabled.iter().filter_map(|it| bindings.get(&it.unit)?.as_ref()).collect();
    let units: Vec<String> = enabled.iter().map(|it| it.unit.clone()).collect();
    enabled.iter().all(|it| it.state == ServiceState::Active)
        && names.iter().all(|name| has_files(context, name))
        && (units.is_empty() || context.host.await_services(&units, &AtomicBool::new(true)).is_ok())
}
