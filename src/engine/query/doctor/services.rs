//! The doctor's findings about bound units and maintenance.

use crate::engine::context::Context;
use crate::host::Starter;
use crate::model::{
    Finding, Gpu, Holder, NameStatus, Observation, Process, Remedy, ServiceState, ServiceStatus, Status,
};
use crate::store::Choice;

const CHECK: &str = "services";

pub fn service_findings(context: &Context, status: &Status, saved: &Choice) -> Vec<Finding> {
    let mut findings = Vec::new();
    for name in status.names.iter().filter(|_| status.job.is_none()) {
        findings.extend(name.units.iter().filter_map(|service| service_finding(name, service)));
    }
    let retired: Vec<String> = saved.retired.iter().cloned().collect();
    let starters = if retired.is_empty() { None } else { context.host.starters(&retired).ok() };
    for (unit, _) in starters.into_iter().flatten().filter(|(_, starter)| *starter != Starter::Nothing) {
        let remedy = format!("bind it to a name again, or run `systemctl disable {unit}`");
        findings.push(Finding::warning(
            CHECK,
            format!("{unit} stays down, because the layout no longer binds it to an instance"),
            remedy,
        ));
    }
    if findings.is_empty() && status.names.iter().any(|name| !name.units.is_empty()) {
        findings.push(Finding::ok(CHECK, "no bound unit has failed"));
    }
    findings.extend(status.maintenance.iter().map(|terms| {
        let message = format!("GPUs are in {}, so their units stay down", terms.describe());
        Finding::warning("maintenance", message, Remedy::EndMaintenance.to_string())
    }));
    findings
}

fn service_finding(NameStatus { name, problem, .. }: &NameStatus, service: &ServiceStatus) -> Option<Finding> {
    let ServiceStatus { unit, state, enabled } = service;
    match state {
        ServiceState::Absent => {
            let message = format!("{unit} is bound to {name}, and is absent or masked, or is an alias");
            Some(Finding::error(CHECK, message, "install it, or correct its name in the layout"))
        }
        _ if state.has_failed() => {
            let remedy = Remedy::MendClients { units: vec![unit.clone()] };
            Some(Finding::error(CHECK, format!("{unit} on {name} has failed"), remedy.to_string()))
        }
        ServiceState::Stopped if *enabled && problem.is_none() => {
            let message = format!("{unit} on {name} is enabled, but is not running");
            Some(Finding::warning(CHECK, message, format!("run `systemctl start {unit}`")))
        }
        ServiceState::Stopped if !enabled => {
            let message = format!("{unit} on {name} is not running, and is not enabled");
            Some(Finding::warning(
                CHECK,
                message,
                format!("unless you intend that, run `systemctl enable --now {unit}`"),
            ))
        }
        _ => None,
    }
}

/// Takes out the processes of the bound units, and the containers on their devices.
pub fn drop_services(processes: &mut Vec<Process>, observation: &Observation) {
    for device in observation.gpus.clone().iter_mut().flat_map(Gpu::device_holders) {
        for unit in device.allocated_to.iter().filter_map(Holder::service) {
            let is_here = |process: &Process| device.users.iter().any(|user| user.pid == process.pid);
            processes.retain(|it| it.unit.as_ref() != Some(unit) && !(it.is_plain_container() && is_here(it)));
        }
    }
}
