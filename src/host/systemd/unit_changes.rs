//! Hears from systemd when some units change their state.

use futures_util::StreamExt;
use zbus::{MatchRule, MessageStream, OwnedObjectPath};

use super::manager::{Manager, bus_fault};
use crate::model::Fault;

const RULE: &str = "type='signal',sender='org.freedesktop.systemd1',interface='org.freedesktop.DBus.Properties',\
                    member='PropertiesChanged',arg0='org.freedesktop.systemd1.Unit'";

/// The signals about some units. It has a connection of its own, because unread signals stall a whole connection.
pub struct UnitChanges {
    signals: MessageStream,
    paths: Vec<OwnedObjectPath>,
}

impl UnitChanges {
    pub async fn listen(units: &[String]) -> Result<Self, Fault> {
        let manager = Manager::connect().await?;
        let paths = manager.list(units).await?.into_iter().map(|unit| unit.path).collect();
        let rule = MatchRule::try_from(RULE).map_err(bus_fault)?;
        let signals = MessageStream::for_match_rule(rule, manager.connection(), None).await.map_err(bus_fault)?;
        Ok(Self { signals, paths })
    }

    /// Waits until one of the units changes. `None` means that the bus has gone.
    pub async fn next(&mut self) -> Option<()> {
        loop {
            let signal = self.signals.next().await?.ok()?;
            if signal.header().path().is_some_and(|path| self.paths.iter().any(|own| own.as_str() == path.as_str())) {
                return Some(());
            }
        }
    }
}
