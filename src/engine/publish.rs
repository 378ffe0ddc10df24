//! Tells the journal, node_exporter and Node Feature Discovery how the host stands.

use std::fmt::Write;

use super::{Engine, events};
use crate::model::{HostState, JobResult, Status};
use crate::store::History;

impl Engine {
    /// A running job publishes at its end, and what it publishes is newer.
    pub fn publish_if_idle(&self, status: &Status) {
        if let Ok(Some(_no_job)) = self.store.try_lock(false)
            && status.last_job.as_ref().map(|job| job.id) == self.history().unwrap_or_default().last().map(|job| job.id)
        {
            self.publish(status);
        }
    }

    /// A file that cannot be written is logged: it is no reason to fail a job.
    pub(super) fn publish(&self, status: &Status) {
        if self.live.shared().logged_state.replace(status.state) != Some(status.state) {
            events::log_state(status);
        }
        let paths = self.usable_settings().publish;
        let files = [
            paths.metrics_file.map(|path| (path, metrics(status, &self.store.load().unwrap_or_default()))),
            paths.features_file.map(|path| (path, features(status))),
            paths.status_file.map(|path| (path, serde_json::to_string_pretty(status).unwrap_or_default() + "\n")),
        ];
        for (path, text) in files.into_iter().flatten() {
            self.store.publish(&path, &text).unwrap_or_else(|error| tracing::warn!("{error}"));
        }
    }
}

fn metrics(status: &Status, history: &History) -> String {
    let mut text = String::new();
    let mut family = |name: &str, help: &str, samples: Vec<(String, f64)>| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(text, "# HELP migd_{name} {help}\n# TYPE migd_{name} {kind}");
        samples.iter().for_each(|(labels, value)| _ = writeln!(text, "migd_{name}{labels} {value}"));
    };
    let flag = f64::from;
    let plain = |value: Option<f64>| value.map(|value| (String::new(), value)).into_iter().collect();
    let of_gpu = |gpu: &crate::model::GpuStatus, more: &[(&str, &str)]| {
        let (index, address) = (gpu.gpu.index.to_string(), gpu.gpu.address.to_string());
        labels(&[&[("gpu", index.as_str()), ("address", &address)], more].concat())
    };

    let states =
        HostState::ALL.iter().map(|state| (labels(&[("state", state.as_str())]), flag(*state == status.state)));
    family("state", "1 for the state that the host is in.", states.collect());
    let layout = status.layout.iter().map(|layout| (labels(&[("layout", layout)]), 1.0));
    family("layout_info", "The layout last saved.", layout.collect());
    let rebooting = flag(status.state == HostState::RebootRequired);
    family("reboot_required", "Whether a layout waits for a reboot.", plain(Some(rebooting)));
    let drift = status.gpus.iter().map(|gpu| (of_gpu(gpu, &[]), flag(!gpu.differences.is_empty())));
    family("gpu_drifted", "Whether a GPU differs from the saved layout.", drift.collect());
    let modes = status.gpus.iter().filter_map(|gpu| Some((of_gpu(gpu, &[]), flag(gpu.gpu.mig.as_ref()?.enabled))));
    family("gpu_mig_enabled", "Whether MIG is on.", modes.collect());
    let instances = status.gpus.iter().flat_map(|gpu| {
        gpu.devices
            .iter()
            .map(|(profile, count)| (of_gpu(gpu, &[("profile", &profile.to_string())]), f64::from(*count)))
    });
    family("instances", "MIG devices that exist.", instances.collect());
    let total = |result| history.totals.get(result).copied().unwrap_or(0) as f64;
    let jobs = JobResult::ALL.iter().map(|result| (labels(&[("result", result.as_str())]), total(result)));
    family("jobs_total", "Jobs by result.", jobs.collect());
    let outage = history.jobs.iter().rfind(|job| !job.stopped.is_empty()).map_or(0.0, |job| job.outage_seconds);
    family(
        "last_outage_seconds",
        "How long the clients were down in the last job that stopped any.",
        plain(Some(outage)),
    );
    let started = history.jobs.last().map(|job| (job.started_usec / 1_000_000) as f64);
    family("last_job_timestamp_seconds", "When the last job began.", plain(started));
    text
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let escaped = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{{{}}}", super::join(pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escaped(value))), ","))
}

/// The keys differ from the node agent's labels, or the two would fight over them.
fn features(status: &Status) -> String {
    let (state, mode) = (status.state, status.mode_label().unwrap_or("unknown"));
    let layout = status.layout_label().unwrap_or_else(|| "none".to_owned());
    format!(
        "nvidia.com/migd.host.state={state}\nnvidia.com/migd.host.mode={mode}\nnvidia.com/migd.host.layout={layout}\n"
    )
}
