//! `migctl doctor`: what would go wrong at the next apply or boot, and the remedy.

use super::blockers::{ends_with, is_cooperative};
use super::{Engine, Reading, join};
use crate::model::{FaultKind, Finding, Gpu, Observation, Settings};
use crate::store::Guard;

/// The kernel cuts a command to 15 bytes.
const RIVALS: [&str; 3] = ["nvidia-mig-mana", "nvidia-mig-part", "gpu-kubelet-plu"];

impl Engine {
    pub fn doctor(&self, reading: &Reading) -> Vec<Finding> {
        let settings = self.usable_settings();
        let mut findings = self.file_findings();
        match reading {
            Ok(observation) => {
                findings.extend(driver_findings(observation));
                findings.extend(self.reset_findings(observation, &settings));
                findings.extend(self.holder_findings(observation, &settings));
            }
            Err(fault) if fault.kind == FaultKind::NoPermission => {
                findings.push(Finding::error("permissions", fault.to_string(), "run as root, or in a privileged pod"));
            }
            Err(fault) if fault.kind == FaultKind::Busy => {
                findings.push(Finding::warning(
                    "driver",
                    "a job is using the driver",
                    "run `migctl wait`, then this again",
                ));
            }
            Err(fault) => {
                findings.push(Finding::error(
                    "driver",
                    fault.to_string(),
                    "make `nvidia-smi -L` work, or set driver-root",
                ));
            }
        }
        findings.extend(self.host.findings(&settings));
        findings
    }

    fn file_findings(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        findings.extend(
            self.sources.settings().err().map(|fault| Finding::error("files", fault.message, "correct that file")),
        );
        let broken = self.sources.layouts().warnings.into_iter();
        findings.extend(broken.map(|warning| Finding::warning("files", warning, "correct or remove that file")));
        let stored = [self.store.choice().err(), self.store.load::<Guard>().err()].into_iter().flatten();
        findings.extend(stored.map(|error| Finding::error("files", error.to_string(), "restore or discard that file")));
        if findings.is_empty() {
            findings.push(Finding::ok("files", "the settings, layouts and saved state are readable"));
        }
        findings.push(match self.store.try_lock(false) {
            Ok(_) => Finding::ok("permissions", "migd may take its lock"),
            Err(error) => {
                Finding::warning("permissions", format!("this user can only read: {error}"), "use sudo to apply")
            }
        });
        findings
    }

    fn reset_findings(&self, observation: &Observation, settings: &Settings) -> Vec<Finding> {
        let gpus: Vec<&Gpu> = observation.gpus.iter().filter(|gpu| gpu.mode_needs_reset()).collect();
        if gpus.is_empty() {
            return vec![Finding::ok("reset", "no GPU needs a reset to change its mode")];
        }
        let reset = match (self.driver)(settings).can_reset() {
            Err(error) => {
                Finding::warning("reset", error.message, "install nvidia-smi, or expect a reboot for a mode change")
            }
            Ok(()) if gpus.iter().any(|gpu| gpu.virtualized) => Finding::warning(
                "reset",
                "the GPUs are passed through to this machine, which often rules out a reset",
                format!("expect a reboot for a mode change; `reboot` is \"{}\"", settings.reboot),
            ),
            Ok(()) => Finding::ok("reset", "nvidia-smi is there to reset a GPU"),
        };
        let drm = if self.host.has_nvidia_drm() {
            Finding::warning(
                "nvidia-drm",
                "the nvidia_drm module is loaded, and blocks a mode change",
                "modprobe -r nvidia_drm",
            )
        } else {
            Finding::ok("nvidia-drm", "the nvidia_drm module is not loaded")
        };
        vec![reset, drm]
    }

    fn holder_findings(&self, observation: &Observation, settings: &Settings) -> Vec<Finding> {
        let clients = match self.host.running(&[&settings.clients.stop[..], &settings.clients.stop_for_mode].concat()) {
            Ok(clients) => clients,
            Err(fault) => return vec![Finding::error("holders", fault.message, "correct [clients] or that unit")],
        };
        let mut holders = self.holders(&observation.gpus.iter().collect::<Vec<_>>());
        holders.retain(|holder| !is_cooperative(&holder.process) && !ends_with(&clients, &holder.process));
        holders.sort_by_key(|holder| holder.process.pid);
        holders.dedup_by_key(|holder| holder.process.pid);
        let findings: Vec<Finding> = (holders.iter().map(|holder| &holder.process))
            .map(|process| match &process.unit {
                _ if RIVALS.contains(&process.command.as_deref().unwrap_or_default()) => Finding::warning(
                    "rival-managers",
                    format!("{process} can change MIG instances too"),
                    "let one program own the layout: stop it, or use `mig-devices: keep`",
                ),
                unit => Finding::warning(
                    "holders",
                    format!("{process} holds a GPU and is not a configured client"),
                    match unit.as_ref().filter(|unit| unit.ends_with(".service")) {
                        Some(unit) => format!("add {unit} to clients.stop, or let it end before an apply"),
                        None => "let it end before an apply".to_owned(),
                    },
                ),
            })
            .collect();
        if findings.is_empty() { vec![Finding::ok("holders", "only configured clients hold a GPU")] } else { findings }
    }
}

fn driver_findings(observation: &Observation) -> Vec<Finding> {
    let capable: Vec<&Gpu> = observation.gpus.iter().filter(|gpu| gpu.mig.is_some()).collect();
    let summary = format!(
        "driver {}; {} of {} GPUs support MIG",
        observation.driver_version,
        capable.len(),
        observation.gpus.len()
    );
    let mut findings = vec![if capable.is_empty() {
        Finding::warning("driver", summary, "use migd on a host with A30, A100, Hopper or Blackwell GPUs")
    } else {
        Finding::ok("driver", summary)
    }];
    findings.extend(
        observation
            .lost
            .iter()
            .map(|lost| Finding::error("driver", lost.to_string(), "look for Xid errors in `dmesg`")),
    );
    let cold: Vec<u32> = capable.iter().filter(|gpu| gpu.persistence == Some(false)).map(|gpu| gpu.index).collect();
    findings.push(if cold.is_empty() {
        Finding::ok("persistence", "no GPU has persistence off")
    } else {
        let message =
            format!("persistence is off on GPU {}, so each use of the driver starts slowly", join(cold, ", "));
        Finding::warning("persistence", message, "systemctl enable --now nvidia-persistenced")
    });
    findings
}
