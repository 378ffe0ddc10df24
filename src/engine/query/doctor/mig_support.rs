//! Which GPUs support MIG, and what would give it to those that could have it.

use crate::model::{Finding, Gpu, Observation};

/// The count of GPUs with MIG, then a finding for each card whose firmware rules it out.
pub fn support_findings(observation: &Observation, has_pool: bool) -> Vec<Finding> {
    let Observation { driver_version, gpus, .. } = observation;
    let capable = gpus.iter().filter(|gpu| gpu.mig.is_some()).count();
    let summary = format!("driver {driver_version}; {capable} of {} GPUs support MIG", gpus.len());
    let summary = if capable == 0 && !has_pool {
        let other_cards = "use migd on a host with A30, A100, Hopper or Blackwell GPUs";
        Finding::warning("driver", summary, gpus.iter().find_map(Gpu::mig_prerequisite).unwrap_or(other_cards))
    } else {
        Finding::ok("driver", summary)
    };
    [summary].into_iter().chain(gpus.iter().filter_map(display_mode_finding)).collect()
}

fn display_mode_finding(gpu: &Gpu) -> Option<Finding> {
    let remedy = gpu.mig_prerequisite()?;
    let message = format!(
        "GPU {} ({}) offers MIG only in the compute display mode, and with a recent vBIOS",
        gpu.index, gpu.name
    );
    Some(Finding::warning("display-mode", message, remedy))
}
