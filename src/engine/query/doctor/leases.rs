//! The doctor's findings about pools and leases.

use super::privacy::privacy_findings;
use crate::engine::context::Context;
use crate::engine::leases::{show_losses, trouble};
use crate::engine::query::files::Files;
use crate::model::{Fault, Finding, LeaseState, Observation, Remedy, Settings};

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
            LeaseState::Overdue | LeaseState::Releasing if lease.problem.is_some() => {
                Some(Finding::warning("leases", trouble(lease), "let that process end; migd tries again by itself"))
            }
            _ => None,
        });
    }
    findings.extend(privacy_findings(context, observation, settings, files.choice.or_empty()));
    findings
}
