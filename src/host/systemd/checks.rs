//! What `migctl doctor` asks of systemd.

use zbus::fdo::DBusProxy;

use super::manager::{Manager, bus_fault};
use super::rivals;
use crate::model::{DAEMON_UNIT, Fault, Finding, GATE_UNIT, Settings};

pub async fn run(manager: &Manager, settings: &Settings) -> Result<Vec<Finding>, Fault> {
    let mut findings = ordering(manager, settings).await?;
    if findings.is_empty() {
        let message = if settings.boot.gate { "clients start after the layout" } else { "the boot gate is turned off" };
        findings.push(Finding::ok("unit-ordering", message));
    }
    findings.extend(rivals::findings(manager, settings).await?);
    Ok(findings)
}

/// Whether polkit runs, or the bus can start it.
pub async fn has_polkit(manager: &Manager) -> Result<bool, Fault> {
    let bus = DBusProxy::new(manager.connection()).await.map_err(bus_fault)?;
    let (running, startable) =
        tokio::try_join!(bus.list_names(), bus.list_activatable_names()).map_err(|error| bus_fault(error.into()))?;
    Ok(running.iter().chain(&startable).any(|name| name.as_str() == "org.freedesktop.PolicyKit1"))
}

async fn ordering(manager: &Manager, settings: &Settings) -> Result<Vec<Finding>, Fault> {
    let mut findings = Vec::new();
    let mut warn = |message: String, remedy: String| findings.push(Finding::warning("unit-ordering", message, remedy));
    let own: &[&str] = if settings.boot.gate { &[DAEMON_UNIT, GATE_UNIT] } else { &[DAEMON_UNIT] };
    for name in own {
        if !starts_at_boot(manager, name).await? {
            warn(format!("{name} does not start at boot"), format!("systemctl enable {name}"));
        }
    }
    let clients = if settings.boot.gate { manager.loaded(&settings.gated_units()).await? } else { Vec::new() };
    for client in clients.iter().filter(|unit| unit.name.ends_with(".service")) {
        let properties = manager.properties(client).await?;
        let lists = |key: &str, unit: &str| properties.units(&[key]).iter().any(|name| name == unit);
        if !lists("After", GATE_UNIT) && !lists("Before", DAEMON_UNIT) {
            let message =
                format!("{} is not ordered after {GATE_UNIT}, so it may start before the layout", client.name);
            warn(
                message,
                "systemctl daemon-reload; if this warning remains, the unit is ordered before migd".to_owned(),
            );
        }
        if ["Wants", "Requires", "BindsTo"].iter().any(|key| lists(key, GATE_UNIT) || lists(key, DAEMON_UNIT)) {
            let message = format!("{} pulls in migd or its gate, which can deadlock or restart it", client.name);
            warn(message, format!("keep only After={GATE_UNIT} in that unit"));
        }
    }
    Ok(findings)
}

async fn starts_at_boot(manager: &Manager, name: &str) -> Result<bool, Fault> {
    let Some(unit) = manager.unit(name).await?.filter(|unit| unit.loaded) else { return Ok(false) };
    Ok(manager.properties(&unit).await?.units(&["WantedBy"]).iter().any(|unit| unit.ends_with(".target")))
}
