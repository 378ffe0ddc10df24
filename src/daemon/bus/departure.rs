//! Notices that a caller's connection has ended, on the bus or on one of the daemon's sockets.

use futures_util::StreamExt;
use zbus::message::{Header, Type};
use zbus::{Connection, MatchRule, MessageStream};

use super::access;

/// A name for the caller's connection that no other has. Each connection to a socket gets a GUID of its own.
pub fn connection_name(connection: &Connection, header: &Header<'_>) -> String {
    match header.sender() {
        Some(caller) if connection.is_bus() => caller.to_string(),
        _ => connection.server_guid().to_string(),
    }
}

/// Returns once the caller has left the bus, or has closed its socket. It never returns if the bus cannot be asked.
pub fn departure(connection: &Connection, header: &Header<'_>) -> impl Future<Output = ()> + Send + use<> {
    let (caller, connection) = (header.sender().map(|name| name.to_owned()), connection.clone());
    async move {
        let Some(caller) = caller.filter(|_| connection.is_bus()) else { return connection.closed().await };
        let watch = async {
            let bus = access::enquiries().await?;
            let rule =
                MatchRule::builder().msg_type(Type::Signal).sender("org.freedesktop.DBus").member("NameOwnerChanged");
            let mut changes = MessageStream::for_match_rule(rule.arg(0, caller.as_str()).build()?, bus, None).await?;
            // It may have left before the match was added.
            if zbus::fdo::DBusProxy::new(bus).await?.name_has_owner(caller.clone().into()).await? {
                changes.next().await;
            }
            zbus::Result::Ok(())
        };
        if watch.await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}
