//! The doctor's findings about the schedulers that run this node.

use std::collections::BTreeSet;

use crate::engine::context::Context;
use crate::engine::holders::{Consulted, refresh_last_answers};
use crate::model::{Finding, Holder, Observation, Settings, join};
use crate::scheduler::Answer;
use crate::store::Choice;

/// Asks each scheduler afresh. A host with none has no finding.
pub fn scheduler_findings(
    context: &Context,
    observation: &Observation,
    settings: &Settings,
    saved: &Choice,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for consulted in refresh_last_answers(context, settings, observation).schedulers() {
        let check = consulted.scheduler.name().to_lowercase();
        match &consulted.answer {
            Some(Ok(answer)) => {
                findings.extend_from_slice(&answer.findings);
                findings.extend(holder_finding(consulted, answer));
                findings.extend(pool_finding(consulted, answer, observation, saved));
            }
            Some(Err(fault)) => {
                findings.push(Finding::error(&check, fault.cause(), "fix that; until then migd refuses every change"));
            }
            None => {}
        }
    }
    findings
}

fn holder_finding(consulted: &Consulted<'_>, answer: &Answer) -> Option<Finding> {
    let names: BTreeSet<String> = answer.allocated.values().flatten().map(Holder::to_string).collect();
    let message = format!("{} has given devices to {}", consulted.scheduler.name(), join(&names, ", "));
    (!names.is_empty()).then(|| Finding::ok("allocations", message))
}

/// A scheduler that migd steers is never told of a pool's GPU.
fn pool_finding(it: &Consulted<'_>, answer: &Answer, observation: &Observation, saved: &Choice) -> Option<Finding> {
    let is_offered = observation.gpus.iter().any(|gpu| saved.has_pool(gpu) && answer.offered.contains(&gpu.address));
    let message = format!("this host has a pool, and {} would hand out its leased instances too", it.scheduler.name());
    let remedy = "hide that GPU from the scheduler, or apply a layout without `on-demand`";
    (is_offered && !it.is_steered).then(|| Finding::warning("pools", message, remedy))
}
