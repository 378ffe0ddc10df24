//! Keeps the record of the Node label that an agent follows, for as long as that agent is connected.

use std::collections::HashSet;
use std::sync::Arc;

use tokio::sync::Mutex;

use crate::host::Host;
use crate::model::{Fault, ProcessId};
use crate::store::{FollowedLabel, Store};

/// The stored record, and the connections that have written it.
pub struct LabelRecord {
    store: Store,
    host: Arc<dyn Host>,
    connections: Mutex<Connections>,
}

#[derive(Default)]
struct Connections {
    /// The connections that a task is already waiting to see closed.
    watched: HashSet<String>,
    /// The connection that wrote the record last. The record is removed only when this one closes, so an old agent that
    /// leaves after its successor has started removes nothing.
    last_writer: String,
}

/// The connection of an agent that follows a label.
pub struct Follower<F> {
    /// A name that no other connection has or will have.
    pub connection: String,
    /// The agent's PID, if the daemon can see it.
    pub pid: Option<u32>,
    /// Returns once the connection has ended.
    pub departure: F,
}

impl LabelRecord {
    pub fn new(store: Store, host: Arc<dyn Host>) -> Self {
        Self { store, host, connections: Mutex::default() }
    }

    fn identify(&self, pid: u32) -> Option<ProcessId> {
        Some(ProcessId { pid, start_time: self.host.start_time(pid)? })
    }

    /// Records the label that an agent follows, until its connection ends. An empty `layout` removes the record.
    pub async fn follow(
        self: &Arc<Self>,
        node: &str,
        layout: &str,
        follower: Follower<impl Future<Output = ()> + Send + 'static>,
    ) -> Result<(), Fault> {
        let Follower { connection, pid, departure } = follower;
        let process = pid.into_iter().chain([std::process::id()]).find_map(|pid| self.identify(pid));
        let label = |process| FollowedLabel { node: node.to_owned(), layout: layout.to_owned(), process };
        let mut connections = self.connections.lock().await;
        self.store_label(process.filter(|_| !layout.is_empty()).map(label)).await?;
        connections.last_writer.clone_from(&connection);
        if connections.watched.insert(connection.clone()) {
            tokio::spawn(self.clone().remove_label_after(departure, connection));
        }
        Ok(())
    }

    async fn remove_label_after(self: Arc<Self>, departure: impl Future<Output = ()>, connection: String) {
        departure.await;
        let mut connections = self.connections.lock().await;
        connections.watched.remove(&connection);
        if connections.last_writer == connection {
            self.store_label(None).await.unwrap_or_else(|fault| tracing::warn!("{fault}"));
        }
    }

    async fn store_label(&self, label: Option<FollowedLabel>) -> Result<(), Fault> {
        let store = self.store.clone();
        let stored = tokio::task::spawn_blocking(move || store.set_followed_label(label)).await;
        Ok(stored.unwrap_or_else(|_| std::process::abort())?)
    }
}
