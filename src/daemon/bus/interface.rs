//! `org.nvidia.Mig1`. The XML in `dbus/` documents each member.

use std::time::Duration;

use zbus::message::Header;
use zbus::object_server::SignalEmitter;
use zbus::{Connection, ObjectPath, OwnedObjectPath};

use super::access::{self, Caller};
use super::departure::{connection_name, departure};
use super::lease_calls;
use crate::api::{self, BusError, CallOptions, Strings};
use crate::daemon::service::followed_label::Follower;
use crate::daemon::service::handle::Service;
use crate::daemon::service::limits::Permit;
use crate::daemon::service::queries::Served;
use crate::engine::brings_units;
use crate::lease::queue::Wanted;
use crate::model::{HostState, RebootPolicy, Request, Viewer};

/// How long a property waits for the daemon's first read before it answers `applying`.
const FIRST_READ: Duration = Duration::from_secs(2);

/// The object at `/org/nvidia/Mig1`.
pub struct Manager(pub Service);

pub fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

/// An answer as a JSON string. It holds the caller's permit until it has been sent.
pub struct JsonReply {
    text: String,
    _permit: Permit,
}

impl<T: serde::Serialize> From<Served<T>> for JsonReply {
    fn from(Served { answer, permit }: Served<T>) -> Self {
        Self { text: json(&answer), _permit: permit }
    }
}

impl serde::Serialize for JsonReply {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.text.serialize(serializer)
    }
}

impl zbus::Type for JsonReply {
    const SIGNATURE: &'static zbus::Signature = <String as zbus::Type>::SIGNATURE;
}

/// Sets `reboot` to `never` if the request leaves it open and the caller may not reboot. Such a caller can still apply
/// a layout.
async fn limit_reboot(request: &mut Request, caller: &Caller<'_>) {
    if request.reboot.is_none() && !caller.holds(access::REBOOT).await {
        request.reboot = Some(RebootPolicy::Never);
    }
}

impl Manager {
    /// Starts a job. With `wait` it returns at the job's end, and a failure is an error.
    async fn start(&self, request: Request, wait: bool, caller: &Caller<'_>) -> Result<OwnedObjectPath, BusError> {
        let id = self.0.apply(request, caller.requester().await).await?;
        if wait && let Some(fault) = self.0.follow(id, &|_| ()).await?.fault() {
            return Err(fault.into());
        }
        Ok(api::job_path(id).into())
    }

    async fn first_read(&self) {
        let _ = tokio::time::timeout(FIRST_READ, self.0.view.subscribe().wait_for(|view| view.state.is_some())).await;
    }
}

#[zbus::interface(name = "org.nvidia.Mig1", introspection_docs = false)]
impl Manager {
    #[zbus(out_args("job"))]
    async fn apply(
        &self,
        layout: &str,
        options: CallOptions<'_>,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<OwnedObjectPath, BusError> {
        let (mut request, wait) = api::decode_options(layout, options)?;
        let caller = Caller::admit(&self.0, connection, &header).await?;
        caller.require(access::APPLY).await?;
        if request.reboot.is_some_and(|policy| policy != RebootPolicy::Never) {
            caller.require(access::REBOOT).await?;
        }
        if caller.viewer() != Viewer::Root {
            let own = request.clone();
            if self.0.blocking(move |_| brings_units(&own)).await {
                caller.require(access::MANAGE_UNITS).await?;
            }
        }
        limit_reboot(&mut request, &caller).await;
        self.start(request, wait, &caller).await
    }

    #[zbus(out_args("job"))]
    async fn self_test(
        &self,
        gpus: Strings<'_>,
        options: CallOptions<'_>,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<OwnedObjectPath, BusError> {
        let (request, wait) = api::decode_selftest(&gpus.0, options)?;
        let caller = Caller::admit(&self.0, connection, &header).await?;
        caller.require(access::APPLY).await?;
        self.start(request, wait, &caller).await
    }

    #[zbus(out_args("json"))]
    async fn plan_each(
        &self,
        layouts: Strings<'_>,
        options: CallOptions<'_>,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<JsonReply, BusError> {
        let (names, request) = api::decode_plan_each(&layouts.0, options)?;
        let caller = Caller::admit(&self.0, connection, &header).await?;
        Ok(self.0.plan_each(&caller.viewer(), names, request).await?.into())
    }

    #[zbus(out_args("json"))]
    async fn plan_self_test(
        &self,
        gpus: Strings<'_>,
        options: CallOptions<'_>,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<JsonReply, BusError> {
        let (request, _) = api::decode_selftest(&gpus.0, options)?;
        let caller = Caller::admit(&self.0, connection, &header).await?;
        Ok(self.0.plan(&caller.viewer(), request).await?.into())
    }

    #[zbus(out_args("json"))]
    async fn settings(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<JsonReply, BusError> {
        let caller = Caller::admit(&self.0, connection, &header).await?;
        Ok(self.0.settings(&caller.viewer()).await?.into())
    }

    #[zbus(out_args("json"))]
    async fn plan(
        &self,
        layout: &str,
        options: CallOptions<'_>,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<JsonReply, BusError> {
        let (request, _) = api::decode_options(layout, options)?;
        let caller = Caller::admit(&self.0, connection, &header).await?;
        Ok(self.0.plan(&caller.viewer(), request).await?.into())
    }

    #[zbus(out_args("json"))]
    async fn status(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<JsonReply, BusError> {
        let caller = Caller::admit(&self.0, connection, &header).await?;
        Ok(self.0.status(&caller.viewer()).await.into())
    }

    #[zbus(out_args("json"))]
    async fn usage(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<JsonReply, BusError> {
        let caller = Caller::admit(&self.0, connection, &header).await?;
        Ok(self.0.usage(&caller.viewer()).await?.into())
    }

    #[zbus(out_args("json"))]
    async fn wait(
        &self,
        timeout_usec: u64,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<JsonReply, BusError> {
        let caller = Caller::admit(&self.0, connection, &header).await?;
        Ok(self.0.wait(&caller.viewer(), caller.pid(), Duration::from_micros(timeout_usec)).await.into())
    }

    #[zbus(out_args("json"))]
    async fn wait_serving(
        &self,
        timeout_usec: u64,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<JsonReply, BusError> {
        let caller = Caller::admit(&self.0, connection, &header).await?;
        Ok(self.0.wait_serving(&caller.viewer(), caller.pid(), Duration::from_micros(timeout_usec)).await.into())
    }

    #[zbus(out_args("json"))]
    async fn list_layouts(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<JsonReply, BusError> {
        let caller = Caller::admit(&self.0, connection, &header).await?;
        Ok(self.0.layouts(&caller.viewer()).await.into())
    }

    #[zbus(out_args("json"))]
    async fn history(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<JsonReply, BusError> {
        let caller = Caller::admit(&self.0, connection, &header).await?;
        Ok(self.0.history(&caller.viewer()).await?.into())
    }

    #[zbus(out_args("json"))]
    async fn doctor(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<JsonReply, BusError> {
        let caller = Caller::admit(&self.0, connection, &header).await?;
        Ok(self.0.doctor(&caller.viewer()).await.into())
    }

    #[zbus(out_args("json"))]
    async fn acquire(
        &self,
        profile: &str,
        options: CallOptions<'_>,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        let request = api::decode_lease(profile, options)?;
        Ok(json(&lease_calls::acquire(&self.0, request, connection, &header).await?))
    }

    async fn release(
        &self,
        lease: &str,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        lease_calls::release(&self.0, lease, false, connection, &header).await
    }

    async fn force_release(
        &self,
        lease: &str,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        lease_calls::release(&self.0, lease, true, connection, &header).await
    }

    #[zbus(out_args("json"))]
    async fn extend(
        &self,
        lease: &str,
        duration_usec: u64,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        let (lease, duration) = (api::check_lease_word(lease)?, Duration::from_micros(duration_usec));
        let wanted = |is_admin| Wanted::Extend { lease: lease.to_owned(), is_admin, duration };
        Ok(json(&lease_calls::change(&self.0, wanted, connection, &header).await?))
    }

    async fn confine_to_job(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        lease_calls::confine_to_job(&self.0, connection, &header).await
    }

    #[zbus(out_args("json"))]
    async fn accounting(
        &self,
        since_usec: u64,
        until_usec: u64,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<JsonReply, BusError> {
        let caller = Caller::admit(&self.0, connection, &header).await?;
        Ok(self.0.accounting(&caller.viewer(), since_usec, Some(until_usec).filter(|until| *until != 0)).await?.into())
    }

    async fn cancel(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        let caller = Caller::admit(&self.0, connection, &header).await?;
        caller.require(access::APPLY).await?;
        Ok(self.0.cancel(None, caller.requester().await).await?)
    }

    async fn forget(
        &self,
        gpus: Strings<'_>,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        let caller = Caller::admit(&self.0, connection, &header).await?;
        caller.require(access::APPLY).await?;
        Ok(self.0.forget(api::decode_gpus(&gpus.0)?, caller.requester().await).await?)
    }

    async fn follow_label(
        &self,
        node: &str,
        layout: &str,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        api::check_label(node, layout)?;
        let caller = Caller::admit(&self.0, connection, &header).await?;
        caller.require(access::APPLY).await?;
        let follower = Follower {
            connection: connection_name(connection, &header),
            pid: caller.pid(),
            departure: departure(connection, &header),
        };
        Ok(self.0.label_record.follow(node, layout, follower).await?)
    }

    async fn reset_failed(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        let caller = Caller::admit(&self.0, connection, &header).await?;
        caller.require(access::RESET_FAILED).await?;
        Ok(self.0.reset_failed(caller.requester().await).await?)
    }

    async fn reload(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        let caller = Caller::admit(&self.0, connection, &header).await?;
        caller.require(access::RELOAD).await?;
        Ok(self.0.reload().await?)
    }

    // The last argument before the signals must be an output. In a nested node, busctl takes a signal's argument to
    // have the direction of the argument before it, and prints a warning for an input.
    #[zbus(out_args("json"))]
    async fn list_leases(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<JsonReply, BusError> {
        let caller = Caller::admit(&self.0, connection, &header).await?;
        Ok(self.0.leases(&caller.viewer(), caller.account().await.ok()).await?.into())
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

    #[zbus(signal)]
    pub async fn leases_changed(emitter: &SignalEmitter<'_>) -> zbus::Result<()>;

    #[zbus(signal)]
    async fn queued(emitter: &SignalEmitter<'_>, position: u32) -> zbus::Result<()>;
}

/// The value of `CurrentJob`. `/` stands for no job, as it does in systemd.
pub fn current_job(id: Option<u64>) -> ObjectPath<'static> {
    id.map_or(ObjectPath::from_static_str_unchecked("/"), api::job_path)
}
