//! The doctor's findings about pools and leases.

use crate::engine::context::Context;
use crate::engine::leases::{show_losses, trouble};
use crate::engine::query::files::Files;
use crate::model::{Fault, Finding, LeaseState, Observation, Remedy, SLURMD_UNIT, Settings, join};

/// The units that hand out every instance that they find.
const SCHEDULERS: [&str; 7] = [
    "kubelet.service",
    "slurmd.service",
    "k3s.service",
    "k3s-agent.service",
    "rke2-server.service",
    "rke2-agent.service",
    "snap.microk8s.daemon-kubelite.service",
];

/// What `doctor` has to say of pools and leases. A host with neither has no finding.
pub fn lease_findings(
    context: &Context,
    observation: &Observation,
    settings: &Settings,
    files: &Files,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let leases = match files.leases.clone() {
        Ok(mut list) => {
            show_losses(&mut list, observation);
            list.leases
        }
        Err(error) => {
            let Fault { message, details, .. } = error.into();
            return vec![Finding::error("leases", message, details.remedy.unwrap_or(Remedy::ResetFailed).to_string())];
        }
    };
    for lease in &leases {
        let release = format!("mend that, or {}", Remedy::GiveUp { lease: lease.id });
        findings.extend(match lease.state {
            LeaseState::Missing => Some(Finding::error("leases", trouble(lease), release)),
            LeaseState::Overdue | LeaseState::Releasing => {
                Some(Finding::warning("leases", trouble(lease), "let that process end; migd tries again by itself"))
            }
            _ => None,
        });
    }
    let saved = files.choice.or_empty();
    if !observation.gpus.iter().any(|gpu| saved.has_pool(gpu)) {
        return findings;
    }
    // The Slurm integration keeps pools from slurmd.
    let is_told = |unit: &str| settings.slurm.enabled && unit == SLURMD_UNIT;
    let names: Vec<String> = SCHEDULERS.into_iter().filter(|unit| !is_told(unit)).map(str::to_owned).collect();
    let running = context.host.running(&names).unwrap_or_default().into_iter().map(|unit| unit.name);
    let enabled = context.host.enabled_but_down(&names).unwrap_or_default();
    let schedulers: Vec<String> = running.filter(|unit| names.contains(unit)).chain(enabled).collect();
    if !schedulers.is_empty() {
        let message =
            format!("a pool lies beside {}, which would hand out leased instances too", join(schedulers, ", "));
        findings.push(Finding::warning("pools", message, "disable that, or apply a layout without `on-demand`"));
    }
    let unable = (context.driver)(settings).can_give_device_nodes().err();
    let exposure = unable.map(|error| format!("leased instances cannot be made private: {error}"));
    let exposure = exposure.or_else(|| leases.iter().find_map(|it| Some(format!("{it}: {}", it.warnings.first()?))));
    findings.push(match exposure {
        Some(message) => Finding::warning("privacy", message, "mend that, or trust every user with every instance"),
        None => Finding::ok("privacy", "each leased instance is private to its owner"),
    });
    findings
}
