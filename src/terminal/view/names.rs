//! The layout's names, their units, and maintenance.

use super::table::Table;
use super::text;
use crate::model::{NameStatus, ServiceState, ServiceStatus, Status};

/// The lines under the host's state: maintenance, and each service that has failed.
pub fn notices(status: &Status) -> String {
    let mut out = String::new();
    if let Some(terms) = &status.maintenance {
        let covered = status.gpus.iter().filter(|each| terms.covers(each.gpu.address)).map(|each| each.gpu.index);
        let gpus = match terms.is_for_whole_host() {
            true => "the whole host".to_owned(),
            false => text::gpus(covered),
        };
        let since = text::time(terms.since_usec);
        out += &text::message_field("Paused", &format!("{gpus} is in {} since {since} UTC", terms.describe()));
    }
    for NameStatus { name, units, .. } in &status.names {
        let failed = units.iter().filter(|service| service.state.has_failed());
        out.extend(failed.map(|ServiceStatus { unit, .. }| {
            text::message_field("Service", &format!("{unit} on {name} has failed; see `journalctl -u {unit}`"))
        }));
    }
    out
}

/// One line for each name, and one more for each further unit.
pub fn table(names: &[NameStatus]) -> String {
    let mut table = Table::new(["NAME", "GPU", "INSTANCE", "UNIT", "STATE"]);
    for NameStatus { name, devices, units, .. } in names {
        let gpus = text::ranges(&devices.iter().map(|device| device.gpu).collect::<Vec<_>>());
        let instance = devices.first().map_or("missing".to_owned(), |device| match (&device.profile, device.start) {
            (Some(profile), Some(start)) => format!("{profile} at {start}"),
            _ => "whole".to_owned(),
        });
        let mut head = [text::line(name), gpus, instance];
        let services = units.iter().map(|service| [text::line(&service.unit), state(service)]);
        for [unit, state] in services.chain(units.is_empty().then(|| ["-", "-"].map(String::from))) {
            let [name, gpus, instance] = std::mem::take(&mut head);
            table.row([name, gpus, instance, unit, state]);
        }
    }
    table.render()
}

fn state(ServiceStatus { state, enabled, .. }: &ServiceStatus) -> String {
    if *enabled || *state == ServiceState::Absent { state.to_string() } else { format!("{state}, not enabled") }
}
