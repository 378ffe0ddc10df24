//! Notices that a caller's connection has ended, on the bus or on one of the daemon's sockets.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use futures_util::StreamExt;
use tokio::sync::{OnceCell, watch};
use zbus::fdo::DBusProxy;
use zbus::message::{Header, Type};
use zbus::proxy::CacheProperties;
use zbus::{Connection, MatchRule, MessageStream};

use super::access;

/// The callers whose departure is awaited. A sender is dropped when its caller leaves the bus.
static AWAITED: Mutex<BTreeMap<String, watch::Sender<()>>> = Mutex::new(BTreeMap::new());
/// Set once the bus reports departures. One match rule serves all callers, because the bus allows only 512.
static LISTENING: OnceCell<()> = OnceCell::const_new();

/// A name for the caller's connection that no other has. Each connection to a socket gets a GUID of its own.
pub fn connection_name(connection: &Connection, header: &Header<'_>) -> String {
    match header.sender() {
        Some(caller) if connection.is_bus() => caller.to_string(),
        _ => connection.server_guid().to_string(),
    }
}

/// Returns once the caller has left the bus or has closed its socket, and also if the bus cannot say.
pub fn departure(connection: &Connection, header: &Header<'_>) -> impl Future<Output = ()> + Send + use<> {
    let (caller, connection) = (connection_name(connection, header), connection.clone());
    async move {
        if !connection.is_bus() {
            return connection.closed().await;
        }
        if let Err(error) = LISTENING.get_or_try_init(listen).await {
            return tracing::warn!("cannot watch for callers that leave the bus: {error}; restart migd");
        }
        let mut left = awaited().entry(caller.clone()).or_default().subscribe();
        // It may have left before its name was entered.
        if is_on_bus(&caller).await {
            let _ = left.changed().await;
        }
        awaited().remove(&caller);
    }
}

/// Whether the caller can still hear an answer.
pub async fn is_present(connection: &Connection, header: &Header<'_>) -> bool {
    if connection.is_bus() { is_on_bus(&connection_name(connection, header)).await } else { !connection.is_closed() }
}

async fn is_on_bus(caller: &str) -> bool {
    let ask = async {
        let bus = DBusProxy::builder(access::enquiries().await.ok()?).cache_properties(CacheProperties::No);
        bus.build().await.ok()?.name_has_owner(caller.try_into().ok()?).await.ok()
    };
    ask.await == Some(true)
}

async fn listen() -> zbus::Result<()> {
    let rule = MatchRule::builder().msg_type(Type::Signal).sender("org.freedesktop.DBus").member("NameOwnerChanged");
    let mut departures =
        MessageStream::for_match_rule(rule.arg(2, "").build()?, access::enquiries().await?, None).await?;
    tokio::spawn(async move {
        while let Some(Ok(signal)) = departures.next().await {
            let names = signal.body().deserialize::<(String, String, String)>();
            names.into_iter().for_each(|(name, ..)| drop(awaited().remove(&name)));
        }
    });
    Ok(())
}

fn awaited() -> MutexGuard<'static, BTreeMap<String, watch::Sender<()>>> {
    AWAITED.lock().unwrap_or_else(PoisonError::into_inner)
}
