//! Reads units from systemd. Nothing is cached: unit state changes under us.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime};

use zbus::proxy::CacheProperties;
use zbus::{Connection, OwnedObjectPath, OwnedVariant};
use zbus_systemd::systemd1::{ManagerProxy, ServiceProxy, SocketProxy, UnitProxy};

use crate::model::{Fault, FaultKind, GATE_UNIT, is_glob};

const CALL_TIMEOUT: Duration = Duration::from_secs(25);

/// A connection to systemd.
#[derive(Clone)]
pub struct Manager {
    pub proxy: ManagerProxy<'static>,
}

/// A unit as systemd lists it.
#[derive(Debug, Clone)]
pub struct Unit {
    /// The real name, where an alias was asked for.
    pub name: String,
    /// False if it is absent or masked.
    pub loaded: bool,
    /// False only if it is absent.
    pub exists: bool,
    pub state: String,
    /// The finer state of its type of unit, such as `running` or `auto-restart`.
    pub sub_state: String,
    /// The type of its queued job, or empty.
    pub job: String,
    pub path: OwnedObjectPath,
}

impl Unit {
    /// Whether it runs or is about to. A unit that waits to be restarted is `activating`.
    pub fn is_up(&self) -> bool {
        !self.is_down() && self.state != "deactivating"
    }

    /// Whether it has stopped, or has never started.
    pub fn is_down(&self) -> bool {
        matches!(self.state.as_str(), "inactive" | "failed")
    }

    /// Whether it has finished starting, and still runs.
    pub fn is_active(&self) -> bool {
        matches!(self.state.as_str(), "active" | "reloading" | "refreshing")
    }

    pub fn awaits_restart(&self) -> bool {
        self.sub_state.starts_with("auto-restart")
    }

    /// Whether a start or a restart is queued or under way.
    pub fn has_start_job(&self) -> bool {
        self.job.ends_with("start")
    }
}

/// The properties of a unit, by name.
pub struct Properties(HashMap<String, OwnedVariant>);

impl Properties {
    /// One property. The default stands for a property that this systemd does not have yet.
    pub fn get<T: TryFrom<OwnedVariant> + Default>(&self, name: &str) -> T {
        self.0.get(name).and_then(|value| T::try_from(value.try_clone().ok()?).ok()).unwrap_or_default()
    }

    /// The units that these dependencies, such as `After`, name.
    pub fn units(&self, dependencies: &[&str]) -> Vec<String> {
        dependencies.iter().flat_map(|name| self.get::<Vec<String>>(name)).collect()
    }

    /// What `systemctl is-enabled` prints.
    pub fn file_state(&self) -> String {
        self.get("UnitFileState")
    }

    /// When the unit last became active.
    pub fn active_since(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.get("ActiveEnterTimestamp"))
    }
}

impl Manager {
    pub async fn connect() -> Result<Self, Fault> {
        let connect = async {
            let connection = zbus::connection::Builder::system().method_timeout(CALL_TIMEOUT).build().await?;
            let proxy = ManagerProxy::builder(&connection).cache_properties(CacheProperties::No).build().await?;
            despite_reexec(|| proxy.subscribe()).await?;
            Ok(Self { proxy })
        };
        let silent = || zbus::Error::Failure("the system bus does not answer".to_owned());
        tokio::time::timeout(CALL_TIMEOUT, connect).await.unwrap_or_else(|_| Err(silent())).map_err(bus_fault)
    }

    pub fn connection(&self) -> &Connection {
        self.proxy.inner().connection()
    }

    /// The units that match. Named units come first, in the order given. A glob finds only units that systemd has
    /// loaded.
    pub async fn list(&self, patterns: &[String]) -> Result<Vec<Unit>, Fault> {
        let (globs, names): (Vec<_>, Vec<_>) = patterns.iter().cloned().partition(|pattern| is_glob(pattern));
        let mut rows = Vec::new();
        if !names.is_empty() {
            rows.extend(call(|| self.proxy.list_units_by_names(names.clone())).await?);
        }
        // No pattern at all would match every unit.
        if !globs.is_empty() {
            let list = || self.proxy.list_units_by_patterns(Vec::new(), globs.clone());
            rows.extend(call(list).await?);
        }
        let mut units: Vec<Unit> = Vec::new();
        for (name, _, load, state, sub_state, _, path, _, job, _) in rows {
            if units.iter().all(|unit| unit.name != name) {
                let (loaded, exists) = (load == "loaded", load != "not-found");
                units.push(Unit { name, loaded, exists, state, sub_state, job, path });
            }
        }
        Ok(units)
    }

    /// The units that match, without those that are absent or masked.
    pub async fn loaded(&self, patterns: &[String]) -> Result<Vec<Unit>, Fault> {
        Ok(self.list(patterns).await?.into_iter().filter(|unit| unit.loaded).collect())
    }

    pub async fn unit(&self, name: &str) -> Result<Option<Unit>, Fault> {
        Ok(self.list(&[name.to_owned()]).await?.into_iter().next())
    }

    pub async fn properties(&self, unit: &Unit) -> Result<Properties, Fault> {
        let destination = Some(self.proxy.inner().destination());
        let interface = Some("org.freedesktop.DBus.Properties");
        let body = &"org.freedesktop.systemd1.Unit";
        let get_all = || self.connection().call_method(destination, &unit.path, interface, "GetAll", body);
        call(get_all).await?.body().deserialize().map(Properties).map_err(bus_fault)
    }

    /// The units that a unit wants. It costs systemd far less than [`Self::properties`], which looks at the disk.
    pub async fn wants(&self, unit: &Unit) -> Result<Vec<String>, Fault> {
        let builder = UnitProxy::builder(self.connection()).path(unit.path.clone());
        let proxy = builder.cache_properties(CacheProperties::No).build().await.map_err(bus_fault)?;
        call(|| proxy.wants()).await
    }

    pub async fn service(&self, unit: &Unit) -> Result<ServiceProxy<'static>, Fault> {
        let builder = ServiceProxy::builder(self.connection()).path(unit.path.clone());
        builder.cache_properties(CacheProperties::No).build().await.map_err(bus_fault)
    }

    /// Whether a unit is a socket with `Accept=yes`, which starts a service of its own for each connection.
    pub async fn accepts_connections(&self, unit: &Unit) -> Result<bool, Fault> {
        if !unit.name.ends_with(".socket") {
            return Ok(false);
        }
        let builder = SocketProxy::builder(self.connection()).path(unit.path.clone());
        let socket = builder.cache_properties(CacheProperties::No).build().await.map_err(bus_fault)?;
        call(|| socket.accept()).await
    }

    /// Whether the gate has yet to finish starting. While this holds, clients cannot start, and to wait for one is to
    /// deadlock.
    pub async fn gate_is_closed(&self) -> Result<bool, Fault> {
        Ok(self.unit(GATE_UNIT).await?.is_some_and(|gate| gate.has_start_job()))
    }

    pub async fn is_stopping(&self) -> Result<bool, Fault> {
        Ok(call(|| self.proxy.system_state()).await? == "stopping")
    }
}

/// Makes a call to systemd through [`despite_reexec`], and turns its error into a fault.
pub async fn call<T, F: Future<Output = zbus::Result<T>>>(request: impl Fn() -> F) -> Result<T, Fault> {
    despite_reexec(request).await.map_err(bus_fault)
}

/// Repeats a call that got no answer. systemd leaves the bus for a moment when it is upgraded, and drops the calls that
/// it had not answered.
pub async fn despite_reexec<T, F: Future<Output = zbus::Result<T>>>(call: impl Fn() -> F) -> zbus::Result<T> {
    use zbus::fdo::Error::{NameHasNoOwner, NoReply, ServiceUnknown};
    const PAUSE: Duration = Duration::from_millis(50);
    let began = Instant::now();
    loop {
        match call().await {
            Err(zbus::Error::FDO(error))
                if matches!(*error, NoReply(_) | ServiceUnknown(_) | NameHasNoOwner(_))
                    && began.elapsed() < CALL_TIMEOUT => {}
            answer => return answer,
        }
        tokio::time::sleep(PAUSE).await;
    }
}

pub fn bus_fault(error: zbus::Error) -> Fault {
    Fault::new(FaultKind::Unit, format!("cannot talk to systemd: {error}; check `systemctl status dbus`"))
}
