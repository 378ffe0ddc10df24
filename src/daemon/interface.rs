//! `org.nvidia.Mig1`. The XML in `dbus/` documents each member.

use std::time::Duration;

use zbus::message::Header;
use zbus::object_server::SignalEmitter;
use zbus::{Connection, ObjectPath, OwnedObjectPath};

use super::access::{self, Caller};
use super::service::Service;
use crate::api::{self, BusError, Options};
use crate::model::{Fault, FaultKind, HostState, RebootPolicy, Request};

/// How long a property waits for the daemon's first read before it answers `applying`.
const FIRST_READ: Duration = Duration::from_secs(2);

pub struct Manager(pub Service);

pub fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

/// A caller who may not reboot still applies, unless the request itself asks for a reboot.
async fn limit_reboot(request: &mut Request, caller: &Caller<'_>) {
    if request.reboot.is_none() && !caller.holds(access::REBOOT).await {
        request.reboot = Some(RebootPolicy::Never);
    }
}

impl Manager {
    async fn first_read(&self) {
        let _ = tokio::time::timeout(FIRST_READ, self.0.view.subscribe().wait_for(|view| view.state.is_some())).await;
    }
}

#[zbus::interface(name = "org.nvidia.Mig1", introspection_docs = false)]
impl Manager {
    #[zbus(out_args("job"))]
    async fn apply(
        &self,
        layout: String,
        options: Options,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<OwnedObjectPath, BusError> {
        let (mut request, wait) = api::decode_options(layout, &options)?;
        let caller = Caller::of(connection, &header).await;
        caller.require(access::APPLY).await?;
        if request.reboot.is_some_and(|policy| policy != RebootPolicy::Never) {
            caller.require(access::REBOOT).await?;
        }
        limit_reboot(&mut request, &caller).await;
        let id = self.0.apply(request, caller.name()).await?;
        if wait && let Some(fault) = self.0.follow(id, &|_| ()).await?.fault() {
            return Err(fault.into());
        }
        Ok(api::job_path(id).into())
    }

    #[zbus(out_args("json"))]
    async fn plan(&self, layout: String, options: Options) -> Result<String, BusError> {
        Ok(json(&self.0.plan(api::decode_options(layout, &options)?.0).await?))
    }

    #[zbus(out_args("json"))]
    async fn status(&self) -> String {
        json(&self.0.status().await)
    }

    #[zbus(out_args("json"))]
    async fn wait(&self, timeout_usec: u64) -> String {
        json(&self.0.wait(Duration::from_micros(timeout_usec)).await)
    }

    #[zbus(out_args("json"))]
    async fn list_layouts(&self) -> String {
        json(&self.0.layouts().await)
    }

    #[zbus(out_args("json"))]
    async fn history(&self) -> Result<String, BusError> {
        Ok(json(&self.0.history().await?))
    }

    #[zbus(out_args("json"))]
    async fn doctor(&self) -> String {
        json(&self.0.doctor().await)
    }

    async fn cancel(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        Caller::of(connection, &header).await.require(access::APPLY).await?;
        Ok(self.0.cancel(None).await?)
    }

    async fn forget(
        &self,
        gpus: Vec<String>,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        Caller::of(connection, &header).await.require(access::APPLY).await?;
        let gpus: Result<_, crate::model::ParseError> = gpus.iter().map(|gpu| gpu.parse()).collect();
        Ok(self.0.forget(gpus.map_err(|error| Fault::new(FaultKind::InvalidArgs, error.to_string()))?).await?)
    }

    async fn reset_failed(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        Caller::of(connection, &header).await.require(access::RESET_FAILED).await?;
        Ok(self.0.reset_failed().await?)
    }

    async fn reload(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        Caller::of(connection, &header).await.require(access::RELOAD).await?;
        Ok(self.0.reload().await?)
    }

    #[zbus(property)]
    async fn state(&self) -> String {
        self.first_read().await;
        self.0.view.borrow().state.unwrap_or(HostState::Applying).to_string()
    }

    #[zbus(property)]
    async fn layout(&self) -> String {
        self.first_read().await;
        self.0.view.borrow().layout.replace('\0', "")
    }

    #[zbus(property)]
    fn current_job(&self) -> OwnedObjectPath {
        current_job(self.0.view.borrow().job.as_ref().map(|job| job.id)).into()
    }

    #[zbus(property(emits_changed_signal = "const"))]
    fn version(&self) -> &str {
        env!("CARGO_PKG_VERSION")
    }

    #[zbus(signal)]
    pub async fn job_finished(emitter: &SignalEmitter<'_>, job: ObjectPath<'_>, result: &str) -> zbus::Result<()>;

    #[zbus(signal)]
    pub async fn changed(emitter: &SignalEmitter<'_>) -> zbus::Result<()>;
}

/// `/` stands for no job, as it does in systemd.
pub fn current_job(id: Option<u64>) -> ObjectPath<'static> {
    id.map_or(ObjectPath::from_static_str_unchecked("/"), api::job_path)
}
