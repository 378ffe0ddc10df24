//! The host as systemd and logind present it on the system bus.

mod bindings;
mod checks;
mod clients;
pub mod generator;
mod health;
mod jobs;
mod manager;
mod ordering;
mod rivals;
mod services;
mod unit_changes;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::Mutex;
use zbus_systemd::login1;

use super::{FailingUnit, Host, RunningUnit, ServiceFailure, Starter, UnitWait, Verb};
use crate::model::{Bindings, Fault, FaultKind, Finding, Process, ServiceState, Settings};
use manager::Manager;
pub use unit_changes::UnitChanges;

/// `SD_LOGIND_ROOT_CHECK_INHIBITORS`.
const CHECK_INHIBITORS: u64 = 0x01;

/// A host that systemd manages. Call it from outside the runtime's own thread: it blocks.
pub struct SystemdHost {
    runtime: Handle,
    manager: Mutex<Option<Manager>>,
}

impl SystemdHost {
    pub fn new(runtime: Handle) -> Self {
        Self { runtime, manager: Mutex::new(None) }
    }

    /// Whether systemd is this machine's init.
    pub fn is_running() -> bool {
        libsystemd::daemon::booted()
    }

    fn ask<T>(&self, question: impl AsyncFnOnce(&Manager) -> Result<T, Fault>) -> Result<T, Fault> {
        self.runtime.block_on(async {
            let manager = {
                let mut cached = self.manager.lock().await;
                match cached.as_ref().filter(|manager| !manager.connection().is_closed()) {
                    Some(manager) => manager.clone(),
                    None => cached.insert(Manager::connect().await?).clone(),
                }
            };
            question(&manager).await
        })
    }
}

impl Host for SystemdHost {
    fn running(&self, patterns: &[String]) -> Result<Vec<RunningUnit>, Fault> {
        self.ask(async |manager| clients::running(manager, patterns).await)
    }

    fn present(&self, patterns: &[String]) -> Result<Vec<String>, Fault> {
        self.ask(async |manager| Ok(manager.loaded(patterns).await?.into_iter().map(|unit| unit.name).collect()))
    }

    fn held(&self, patterns: &[String]) -> Result<Vec<String>, Fault> {
        self.ask(async |manager| health::held(manager, patterns).await)
    }

    fn enabled_but_down(&self, patterns: &[String]) -> Result<Vec<String>, Fault> {
        self.ask(async |manager| health::enabled_but_down(manager, patterns).await)
    }

    fn failing(&self, patterns: &[String]) -> Result<Vec<FailingUnit>, Fault> {
        self.ask(async |manager| health::failing(manager, patterns).await)
    }

    fn not_started(&self, units: &[String]) -> Result<Vec<String>, Fault> {
        self.ask(async |manager| health::not_started(manager, units).await)
    }

    fn unusable(&self, units: &[String]) -> Result<Vec<String>, Fault> {
        self.ask(async |manager| {
            let units = manager.list(units).await?;
            Ok(units.into_iter().filter(|unit| unit.exists && !unit.loaded).map(|unit| unit.name).collect())
        })
    }

    fn binds_units(&self) -> bool {
        true
    }

    fn bind(&self, bindings: &Bindings) -> Result<(), Fault> {
        self.ask(async |manager| bindings::enforce(manager, bindings).await)
    }

    fn service_states(&self, units: &[String]) -> Result<BTreeMap<String, ServiceState>, Fault> {
        self.ask(async |manager| services::states(manager, units).await)
    }

    fn starters(&self, units: &[String]) -> Result<BTreeMap<String, Starter>, Fault> {
        self.ask(async |manager| services::starters(manager, units).await)
    }

    fn await_services(&self, units: &[String], cancel: &AtomicBool) -> Result<Duration, ServiceFailure> {
        let waited = self.ask(async |manager| Ok(services::await_up(manager, units, cancel).await));
        waited.map_err(|fault| ServiceFailure { unit: None, fault })?
    }

    fn is_coming_up(&self, unit: &str) -> bool {
        self.ask(async |manager| health::is_coming_up(manager, unit).await).unwrap_or(false)
    }

    fn run_unit(&self, verb: Verb, unit: &str, wait: &UnitWait<'_>) -> Result<(), Fault> {
        let faults = self.ask(async |manager| jobs::run_batch(manager, verb, &[unit.to_owned()], Some(wait)).await)?;
        Fault::combine(&faults).map_or(Ok(()), Err)
    }

    fn gate_is_closed(&self) -> bool {
        self.ask(async |manager| manager.gate_is_closed().await).unwrap_or(false)
    }

    fn main_process(&self, unit: &str) -> Option<Process> {
        let pid = self.ask(async |manager| clients::main_pid(manager, unit).await).ok()??;
        Some(self.describe(pid))
    }

    fn clear_failed(&self, units: &[String]) {
        for unit in units {
            // It fails for a unit that systemd has already forgotten.
            let _ = self.ask(async |manager| Ok(manager.proxy.reset_failed_unit(unit.clone()).await));
        }
    }

    fn change_units(&self, verb: Verb, units: &[String], wait: &UnitWait<'_>) -> Vec<Fault> {
        self.ask(async |manager| jobs::run(manager, verb, units, wait).await).unwrap_or_else(|fault| vec![fault])
    }

    /// The locks that block a shutdown. systemd 252 lets root pass its own inhibitors, so the list is checked here.
    fn inhibitors(&self) -> Result<Vec<String>, Fault> {
        self.ask(async |manager| {
            let locks = logind(manager).await?.list_inhibitors().await.map_err(logind_fault)?;
            let blocking = locks.into_iter().filter(|(what, _, _, mode, ..)| {
                mode.starts_with("block") && what.split(':').any(|kind| kind == "shutdown")
            });
            Ok(blocking.map(|(_, who, why, _, _, pid)| format!("{who:?} (PID {pid}): {why:?}")).collect())
        })
    }

    /// Asks logind for a reboot. `systemctl reboot` may turn into a kexec and skip the firmware's device reset.
    fn reboot(&self) -> Result<(), Fault> {
        self.ask(async |manager| {
            let logind = logind(manager).await?;
            let answer = match logind.reboot_with_flags(CHECK_INHIBITORS).await {
                // The flags came with systemd 248.
                Err(zbus::Error::FDO(error)) if matches!(*error, zbus::fdo::Error::UnknownMethod(_)) => {
                    logind.reboot(false).await
                }
                answer => answer,
            };
            match answer {
                // The shutdown may stop logind before it has answered, as that of systemd 247 does.
                Err(_) if manager.is_stopping().await.unwrap_or(false) => Ok(()),
                answer => answer.map_err(logind_fault),
            }
        })
    }

    fn is_shutting_down(&self) -> bool {
        let preparing = async |manager: &Manager| {
            Ok(manager.is_stopping().await? || logind(manager).await?.preparing_for_shutdown().await.unwrap_or(false))
        };
        self.ask(preparing).unwrap_or(false)
    }

    fn lacks_polkit(&self) -> bool {
        self.ask(async |manager| checks::has_polkit(manager).await).is_ok_and(|has| !has)
    }

    fn findings(&self, settings: &Settings) -> Vec<Finding> {
        self.ask(async |manager| checks::run(manager, settings).await)
            .unwrap_or_else(|fault| vec![Finding::error("systemd", fault.message, "start dbus.service")])
    }
}

async fn logind(manager: &Manager) -> Result<login1::ManagerProxy<'static>, Fault> {
    let builder = login1::ManagerProxy::builder(manager.connection());
    builder.cache_properties(zbus::proxy::CacheProperties::No).build().await.map_err(logind_fault)
}

fn logind_fault(error: zbus::Error) -> Fault {
    Fault::new(FaultKind::Unit, format!("logind answered: {error}; see `journalctl -u systemd-logind`"))
}
