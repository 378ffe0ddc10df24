//! What an administrator wrote and migd cannot use: unread files, and unit names that resolve to nothing.

use std::collections::HashSet;

use super::sources::Sources;
use crate::config;
use crate::host::Host;
use crate::model::{ClientSettings, Fault, FaultKind, is_glob};

/// A name in a list of units that this host has no unit for.
pub struct AbsentUnit {
    /// The setting or option that has the name.
    pub list: &'static str,
    pub message: String,
}

/// The warnings of a job, whose request has `keep_running`.
pub fn warnings(sources: &dyn Sources, host: &dyn Host, keep_running: &[String]) -> Vec<String> {
    let loaded = sources.loaded_settings();
    let fault = loaded.fault.map(|fault| format!("the last good settings were used: {fault}"));
    let files = config::first_few(loaded.unread.into_iter().map(|unread| unread.warning));
    let absent = absent_units(host, &loaded.settings.clients, &sources.defaults().clients, keep_running);
    let units = config::first_few(absent.into_iter().map(|absent| absent.message));
    fault.into_iter().chain(files).chain(units).collect()
}

/// Refuses a `keep-running` name that resolves to nothing and is close to that of a running client. The job would stop
/// the very unit that its caller wants spared.
pub fn check_keep_running(host: &dyn Host, clients: &ClientSettings, keep_running: &[String]) -> Result<(), Fault> {
    for unit in keep_running.iter().filter(|unit| is_absent(host, unit, &[clients])) {
        let running = host.running(&clients.stoppable())?;
        if let Some(meant) = config::closest(stem(unit), &running.iter().map(|it| stem(&it.name)).collect::<Vec<_>>()) {
            let message = format!("`keep-running` names {unit:?}, which this host lacks; did you mean {meant:?}?");
            return Err(Fault::new(FaultKind::InvalidArgs, message));
        }
    }
    Ok(())
}

/// The names that resolve to nothing. The defaults cover many kinds of host, so they may be absent.
pub fn absent_units(
    host: &dyn Host,
    clients: &ClientSettings,
    defaults: &ClientSettings,
    keep_running: &[String],
) -> Vec<AbsentUnit> {
    let usual = ClientSettings::default();
    let written = clients.lists().map(|(list, units)| (list, &units[..]));
    let lists = written.into_iter().chain([("keep-running", keep_running)]);
    let absent = |(list, unit): (&'static str, &String)| {
        let others: Vec<&str> = stems(defaults).filter(|other| *other != stem(unit)).collect();
        let hint = config::closest(stem(unit), &others).map(|meant| format!("; did you mean {meant:?}?"));
        let hint = hint.unwrap_or_default();
        AbsentUnit {
            list,
            message: format!("`{list}` names {unit:?}, which is absent or masked, and so is skipped{hint}"),
        }
    };
    let mut seen = HashSet::new();
    let named = lists.flat_map(|(list, units)| units.iter().map(move |unit| (list, unit)));
    named
        .filter(|(list, unit)| seen.insert((*list, stem(unit))) && is_absent(host, unit, &[defaults, &usual]))
        .map(absent)
        .collect()
}

/// Whether the host lacks a unit that none of `excused` names. A pattern finds only the units that are loaded just now,
/// so it never counts as absent.
fn is_absent(host: &dyn Host, unit: &str, excused: &[&ClientSettings]) -> bool {
    !is_glob(unit)
        && !excused.iter().flat_map(|clients| stems(clients)).any(|known| known == stem(unit))
        && host.present(&[config::with_type(unit)]).is_ok_and(|found| found.is_empty())
}

fn stems(clients: &ClientSettings) -> impl Iterator<Item = &str> {
    clients.lists().into_iter().flat_map(|(_, units)| units).map(|unit| stem(unit))
}

fn stem(unit: &str) -> &str {
    unit.strip_suffix(".service").unwrap_or(unit)
}
