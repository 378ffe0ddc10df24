//! Which units a job stops. A stop spreads to the units that depend on a client, and those may be somebody's work.

use crate::host::{Host, RunningUnit};
use crate::model::{ClientSettings, Fault, FaultKind, Gpu, Holder, Holding, Observation, join, matches_unit};
use crate::store::Permissions;

/// The running units that `patterns` reach, less those that the job has to leave running.
pub fn running_clients(
    host: &dyn Host,
    patterns: &[String],
    permissions: &Permissions,
) -> Result<Vec<RunningUnit>, Fault> {
    let (kept, units): (Vec<_>, Vec<_>) =
        host.running(patterns)?.into_iter().partition(|unit| permissions.keep_running.contains(&unit.name));
    let stopper = |kept: &RunningUnit| units.iter().find(|unit| kept.stops_with.contains(&unit.name));
    if let Some((kept, stopper)) = kept.iter().find_map(|kept| Some((&kept.name, &stopper(kept)?.name))) {
        let message = format!(
            "{kept} has to keep running, but would stop with the client {stopper}; give it Wants= on that unit in \
             place of Requires=, BindsTo= or PartOf="
        );
        return Err(Fault::new(FaultKind::Vetoed, message));
    }
    Ok(units)
}

/// The names of those of `units` that start again after a stop. One that serves a single connection has ended with it.
pub fn restartable(units: &[RunningUnit]) -> Vec<String> {
    units.iter().filter(|unit| !unit.serves_one_connection).map(|unit| unit.name.clone()).collect()
}

/// The patterns of `[clients]` without the bound units. A pattern that matches one is replaced by its other matches.
pub fn without_bound<'u>(
    host: &dyn Host,
    patterns: Vec<String>,
    bound: impl IntoIterator<Item = &'u String>,
) -> Result<Vec<String>, Fault> {
    let bound: Vec<&String> = bound.into_iter().collect();
    let matches_bound = |pattern: &String| bound.iter().any(|unit| matches_unit(pattern, unit));
    let (shared, mut own): (Vec<String>, Vec<String>) = patterns.into_iter().partition(matches_bound);
    if !shared.is_empty() {
        own.extend(host.present(&shared)?.into_iter().filter(|unit| !bound.contains(&unit)));
    }
    Ok(own)
}

/// The GPU work of each unit that would stop only because it depends on a client, with that unit's name.
pub fn dependent_work(
    host: &dyn Host,
    clients: &[RunningUnit],
    settings: &ClientSettings,
    observation: &Observation,
) -> Vec<(String, Holding)> {
    if clients.iter().all(|unit| unit.stops_with.is_empty()) {
        return Vec::new();
    }
    let patterns = settings.stoppable();
    let is_listed = |name: &String| patterns.iter().any(|pattern| matches_unit(pattern, name));
    // A listed target stands for the units that are part of it.
    let is_in_listed_target = |name: &String| name.ends_with(".target") && is_listed(name);
    let is_unlisted = |unit: &&RunningUnit| {
        !unit.stops_with.is_empty() && !is_listed(&unit.name) && !unit.stops_with.iter().any(is_in_listed_target)
    };
    let dependents: Vec<&RunningUnit> = clients.iter().filter(is_unlisted).collect();
    let as_work = |unit: &RunningUnit, holding: Holding| {
        let reason = Some(format!("{} would stop with {}", unit.name, join(&unit.stops_with, " and ")));
        (unit.name.clone(), Holding { reason, ..holding })
    };
    let services = observation.gpus.iter().flat_map(Gpu::holdings).filter_map(|holding| {
        let unit =
            clients.iter().find(|unit| Some(&unit.name) == holding.holder.service() && !unit.stops_with.is_empty())?;
        Some(as_work(unit, holding))
    });
    let leases = observation.gpus.iter().flat_map(Gpu::leases);
    let leased = leases.filter_map(|lease| Some((host.describe(lease.pid?), lease.holding())));
    let processes = observation.gpus.iter().flat_map(Gpu::holdings).filter_map(|holding| match &holding.holder {
        Holder::Process(process) => Some((process.clone(), holding)),
        _ => None,
    });
    let ended = processes.chain(leased).filter_map(|(process, holding)| {
        Some(as_work(dependents.iter().find(|unit| unit.stop_ends(&process))?, holding))
    });
    ended.chain(services).collect()
}

/// Takes out of `clients` the units with dependent work, and each whose stop would reach one of those. Returns a
/// warning if there are any. This is for a job that cannot be refused.
pub fn spare_dependent_work(
    host: &dyn Host,
    clients: &mut Vec<RunningUnit>,
    settings: &ClientSettings,
    observation: &Observation,
) -> Option<String> {
    let mut names: Vec<String> =
        dependent_work(host, clients, settings, observation).into_iter().map(|it| it.0).collect();
    let mut spared = Vec::new();
    while let Some(name) = names.pop() {
        for unit in clients.extract_if(.., |unit| unit.name == name) {
            names.extend(unit.stops_with);
            spared.push(unit.name);
        }
    }
    let spared = join(spared, ", ");
    (!spared.is_empty()).then(|| format!("these are left running, because a stop would end work on a GPU: {spared}"))
}
