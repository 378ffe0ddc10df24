//! The doctor's findings about the layout itself: how the host stands, and what the next boot would make of it.

use crate::engine::context::Context;
use crate::engine::request::layout_setting::due_setting;
use crate::engine::request::proposal::Basis;
use crate::engine::request::target::{Target, label};
use crate::model::{Finding, Gpu, GpuRef, HostState, Observation, Remedy, Settings, Status, Want, join};
use crate::store::{Choice, JobRecord};

/// The status's problems and warnings, less those that `told` already has.
pub fn state_findings(status: &Status, told: &[&str]) -> Vec<Finding> {
    let is_new = |text: &&String| !told.contains(&text.as_str());
    let (state, remedy) = (status.state, status.remedy.as_ref().unwrap_or(&Remedy::Wait).to_string());
    let problems = join(status.problems.iter().filter(is_new).map(|problem| format!("\n{problem}")), "");
    let mut findings = vec![match state {
        HostState::Applying => Finding::warning("state", "a job is running, so the layout was not checked", remedy),
        _ if state.is_healthy() => Finding::ok("state", format!("the host is {state}")),
        _ => Finding::error("state", format!("the host is {state}{problems}"), remedy),
    }];
    let warnings = status.warnings.iter().filter(is_new);
    findings.extend(warnings.map(|warning| Finding::warning("state", warning, "do that, and check `migctl status`")));
    findings
}

/// What is wrong with the GPUs' contents, the saved choice and the `layout` setting.
pub fn layout_findings(
    context: &Context,
    observation: &Observation,
    settings: &Settings,
    saved: Option<&Choice>,
    parked: Option<&JobRecord>,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for gpu in &observation.gpus {
        let want = saved.and_then(|saved| saved.want(gpu));
        findings.extend(saved.and_then(|saved| misfit(gpu, saved)));
        // The state already says to reboot, and any other remedy would withdraw the job that waits for that.
        if parked.is_none_or(|job| !job.target.contains_key(&gpu.address)) {
            findings.extend(unusable_parts(gpu, want, &label(observation, gpu.address)));
        }
    }
    let basis = Basis { sources: &*context.sources, settings, saved, observation };
    let failure = due_setting(basis).and_then(|setting| setting.failure());
    findings.extend(failure.map(|message| Finding::error("layout", message, Remedy::MendLayoutSetting.to_string())));
    if findings.is_empty() {
        findings.push(Finding::ok("layout", "every GPU is usable, and can hold what is saved for it"));
    }
    findings
}

fn misfit(gpu: &Gpu, saved: &Choice) -> Option<Finding> {
    let fault = saved.misfit(gpu)?;
    let forget = Remedy::Forget { gpus: vec![GpuRef::Address(gpu.address)] };
    let remedy = format!("apply another layout with `--gpu {}`, or {forget}", gpu.index);
    Some(Finding::error("layout", format!("the saved layout can no longer be applied: {fault}"), remedy))
}

/// What no CUDA program can use, now or after the next reset.
fn unusable_parts(gpu: &Gpu, want: Option<&Want>, place: &str) -> Vec<Finding> {
    let Some(mig) = &gpu.mig else { return Vec::new() };
    let mut messages = Vec::new();
    if mig.pending != mig.enabled {
        messages.push(format!("{place} turns MIG {} at its next reset", if mig.pending { "on" } else { "off" }));
    }
    // Another tool makes the instances as they are needed.
    if want.map(Want::fixed) != Some(&Want::Keep) {
        if mig.enabled && mig.instances.is_empty() && !want.is_some_and(Want::is_pool) {
            messages.push(format!("{place} has MIG on and no instances, so nothing can run on it"));
        }
        for instance in mig.without_leases().instances.iter().filter(|instance| instance.compute.is_empty()) {
            let (profile, start) = (&instance.profile, instance.placement.start);
            messages.push(format!("{place}: {profile} at {start} has no compute instance, so nothing can run on it"));
        }
    }
    let remedy = match want {
        Some(want) if !Target::stored(want.clone()).differences(gpu).is_empty() => Remedy::Reapply.to_string(),
        _ => {
            let example = Remedy::Apply { layout: "all-balanced".to_owned(), gpu: gpu.index };
            format!("give it a layout, or all-disabled; for example, {example}")
        }
    };
    messages.into_iter().map(|message| Finding::warning("layout", message, &remedy)).collect()
}
