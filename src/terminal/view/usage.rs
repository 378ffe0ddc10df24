//! Each instance's use.

use std::collections::BTreeSet;

use super::status::{layouts, slices, state};
use super::table::Table;
use super::text::{self, field, join};
use crate::model::{InstanceUsage, Lease, LeaseState, Process, Usage};

/// What the driver, or `/proc`, does not tell.
const UNKNOWN: &str = "?";
const NONE: &str = "-";

pub fn heading(usage: &Usage) -> String {
    let job = usage.job.iter().map(|job| format!("job {} in {}", job.id, job.phase));
    let mut out = field("State", &join([state(usage.state)].into_iter().chain(job), ", "));
    if let Some(last) = &usage.layout {
        let manageable = usage.gpus.iter().filter(|gpu| gpu.supports_mig || gpu.layout.is_some());
        out += &layouts(manageable.map(|gpu| (gpu.index, gpu.layout.as_deref())), last);
    }
    out += &field("Read", &format!("{} UTC", text::time(usage.read_usec)));
    let indexes = usage.gpus.iter().map(|gpu| gpu.index);
    let empty: Vec<u32> = indexes.filter(|index| usage.instances.iter().all(|it| it.gpu != *index)).collect();
    if !empty.is_empty() {
        out += &field("Empty", &text::gpus(empty));
    }
    out
}

pub fn warnings(usage: &Usage) -> String {
    usage.warnings.iter().map(|warning| text::message_field("Warning", warning)).collect()
}

/// One line for each instance.
pub fn table(usage: &Usage) -> String {
    let last = if usage.instances.iter().any(|instance| instance.name.is_some()) { "NAME" } else { "LEASE" };
    let headings = [">GPU", "INSTANCE", "AT", ">USED", ">MiB", ">SM%", ">TENSOR%", ">BW%", "USER", last];
    let mut table = Table::new(headings);
    for instance in &usage.instances {
        let figures = instance.figures;
        let percent = |value: Option<f64>| or_unknown(value.map(|value| format!("{value:.0}")));
        table.row([
            instance.gpu.to_string(),
            instance.profile.as_ref().map_or("whole".to_owned(), ToString::to_string),
            instance.placement.map_or(NONE.to_owned(), slices),
            or_unknown(figures.memory_used_mib),
            or_unknown(instance.memory_mib),
            percent(figures.sm_percent),
            percent(figures.tensor_percent),
            percent(figures.bandwidth_percent),
            owners(instance),
            instance.lease.as_ref().map(lease).or(instance.name.as_deref().map(text::line)).unwrap_or(NONE.to_owned()),
        ]);
    }
    if usage.instances.is_empty() { String::new() } else { table.render() }
}

fn or_unknown(value: Option<impl ToString>) -> String {
    value.map_or(UNKNOWN.to_owned(), |value| value.to_string())
}

/// Whom its processes run as, who holds its lease, and the pods and jobs that have it. Each is one word.
fn owners(instance: &InstanceUsage) -> String {
    let leased = instance.lease.iter().map(|lease| lease.user.clone());
    let given = instance
        .allocated_to
        .iter()
        .filter(|holder| holder.service().is_none())
        .map(|holder| holder.to_string().replace(", ", "+").replace(' ', ":"));
    let names: BTreeSet<String> = instance.users.iter().filter_map(Process::owner).chain(leased).chain(given).collect();
    match (names.is_empty(), instance.users.is_empty()) {
        (true, true) => NONE.to_owned(),
        (true, false) => UNKNOWN.to_owned(),
        (false, _) => text::line(&join(names, ",")),
    }
}

/// A lease as one word, so that it is never wrapped.
fn lease(lease: &Lease) -> String {
    let name = lease.name.as_deref().map_or(lease.id.to_string(), text::line);
    if lease.state == LeaseState::Active { name } else { format!("{name}({})", lease.state) }
}
