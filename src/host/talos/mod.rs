//! The host as Talos's machined presents it to an extension service.
//!
//! Nothing here touches `/run/dbus/system_bus_socket`: on Talos it is a relay for one client, and that is kubelet.

mod machined;
mod services;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Host, RunningUnit, UnitWait, Verb, processes};
use crate::model::{ClientSettings, Fault, FaultKind, Finding, Process, PublishSettings, RebootPolicy, Settings};
use machined::Machined;

pub const MACHINED_SOCKET: &str = "/system/run/machined/machine.sock";
/// Where the service's spec mounts the host's `/proc`.
pub const HOST_PROC: &str = "/host/proc";
/// The prefix of extension services, which are all that Talos lets be stopped.
const EXTENSION: &str = "ext-";

pub fn default_settings() -> Settings {
    Settings {
        // Talos's reboot neither cordons nor drains.
        reboot: RebootPolicy::Never,
        clients: ClientSettings {
            stop: Vec::new(),
            // Its socket is mounted too, but a restart of it may replace the folder that the mount holds.
            stop_for_mode: vec!["ext-nvidia-persistenced".to_owned()],
            gate_only: Vec::new(),
            refresh: vec!["ext-nvidia-cdi-gen".to_owned()],
            ..ClientSettings::default()
        },
        publish: PublishSettings { status_file: Some("/run/migd/status.json".into()), ..PublishSettings::default() },
        ..Settings::default()
    }
}

/// A Talos node. Call it from outside an async runtime's own thread: it blocks.
pub struct TalosHost {
    socket: PathBuf,
    reboot_accepted: AtomicBool,
}

impl TalosHost {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, reboot_accepted: AtomicBool::new(false) }
    }

    /// Puts one question to machined. The connection ends with the question, so that an idle daemon holds none.
    fn ask<T>(&self, question: impl AsyncFnOnce(&Machined) -> Result<T, Fault>) -> Result<T, Fault> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(|error| Fault::new(FaultKind::Unit, format!("cannot call machined: {error}; restart ext-migd")))?;
        runtime.block_on(async { question(&Machined::new(&self.socket)?).await })
    }

    fn find(&self, patterns: &[String]) -> Result<Vec<machined::Service>, Fault> {
        if patterns.is_empty() {
            return Ok(Vec::new());
        }
        let mut found = services::matching(self.ask(async |machined| machined.services().await)?, patterns);
        // A pattern such as `ext-*` does not mean migd itself.
        found.retain(|service| service.id != "ext-migd");
        Ok(found)
    }
}

impl Host for TalosHost {
    fn running(&self, patterns: &[String]) -> Result<Vec<RunningUnit>, Fault> {
        let stoppable = |name: String| {
            if !name.starts_with(EXTENSION) {
                let message = format!(
                    "migd cannot stop {name}, because Talos allows that only for ext-* services; \
                     take it out of [clients]"
                );
                return Err(Fault::new(FaultKind::Unit, message));
            }
            Ok(RunningUnit::new(name))
        };
        self.find(patterns)?
            .into_iter()
            .filter(|service| service.is_up())
            .map(|service| stoppable(service.id))
            .collect()
    }

    fn present(&self, patterns: &[String]) -> Result<Vec<String>, Fault> {
        Ok(self.find(patterns)?.into_iter().map(|service| service.id).collect())
    }

    fn change_units(&self, verb: Verb, units: &[String], wait: &UnitWait<'_>) -> Vec<Fault> {
        self.ask(async |machined| Ok(services::change(machined, verb, units, wait).await))
            .unwrap_or_else(|fault| vec![fault])
    }

    fn reboot(&self) -> Result<(), Fault> {
        self.ask(async |machined| machined.power_cycle().await)?;
        self.reboot_accepted.store(true, Ordering::SeqCst);
        Ok(())
    }

    fn is_shutting_down(&self) -> bool {
        self.reboot_accepted.load(Ordering::SeqCst)
    }

    fn findings(&self, _settings: &Settings) -> Vec<Finding> {
        vec![match self.ask(async |machined| machined.services().await) {
            Ok(services) => Finding::ok("machined", format!("it answers, and lists {} services", services.len())),
            Err(fault) => Finding::error("machined", fault.message, "run migd as the ext-migd service, not in a pod"),
        }]
    }

    fn proc_root(&self) -> &Path {
        Path::new(HOST_PROC)
    }

    fn describe(&self, pid: u32) -> Process {
        let cgroups = std::fs::read_to_string(format!("{HOST_PROC}/{pid}/cgroup")).unwrap_or_default();
        Process { unit: extension_service(&cgroups), ..processes::describe(self.proc_root(), pid) }
    }
}

fn extension_service(cgroups: &str) -> Option<String> {
    let path = cgroups.lines().find_map(|line| line.strip_prefix("0::/system/extensions/"))?;
    Some(format!("{EXTENSION}{}", path.split('/').next()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_names_the_extension_service() {
        assert_eq!(extension_service("0::/system/extensions/dcgm\n").as_deref(), Some("ext-dcgm"));
        assert_eq!(extension_service("0::/system/extensions/dcgm/child\n").as_deref(), Some("ext-dcgm"));
        assert_eq!(extension_service("0::/kubepods/burstable/system/extensions/dcgm\n"), None);
    }

    #[test]
    fn a_missing_socket_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let host = TalosHost::new(folder.path().join("machine.sock"));
        let fault = host.present(&default_settings().clients.refresh).unwrap_err();
        assert!(fault.message.contains("machine.sock: No such file"), "{fault}");
        assert!(host.reboot().is_err() && !host.is_shutting_down());
    }
}
