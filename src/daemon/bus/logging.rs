//! Structured logs to the journal or plain ones to standard error, steered through `LogControl1`.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tracing::{Level, Metadata};
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::prelude::*;
use zbus::message::Header;
use zbus::{Connection, fdo};

use super::access::{self, Caller};
use crate::log_escaping::Escaping;

const IDENTIFIER: &str = "migd";
const LEVELS: [(&str, Level); 8] = [
    ("emerg", Level::ERROR),
    ("alert", Level::ERROR),
    ("crit", Level::ERROR),
    ("err", Level::ERROR),
    ("warning", Level::WARN),
    ("notice", Level::WARN),
    ("info", Level::INFO),
    ("debug", Level::DEBUG),
];

struct Control {
    level: (&'static str, Level),
    target: &'static str,
}

fn control() -> MutexGuard<'static, Control> {
    static CONTROL: Mutex<Control> = Mutex::new(Control { level: ("info", Level::INFO), target: "console" });
    CONTROL.lock().unwrap_or_else(PoisonError::into_inner)
}

fn passes(target: &str, event: &Metadata<'_>) -> bool {
    let control = control();
    control.target == target && *event.level() <= control.level.1 && event.target().starts_with(IDENTIFIER)
}

pub fn init() {
    let journal = if libsystemd::logging::connected_to_journal() { tracing_journald::layer().ok() } else { None };
    if journal.is_some() {
        control().target = "journal";
    }
    let journal = journal.map(|layer| {
        let priorities =
            PriorityMappings { info: Priority::Informational, debug: Priority::Debug, ..PriorityMappings::new() };
        let layer = layer.with_field_prefix(None).with_syslog_identifier(IDENTIFIER.to_owned());
        Escaping(layer.with_priority_mappings(priorities))
            .with_filter(dynamic_filter_fn(|event, _| passes("journal", event)))
    });
    // The message says all that the fields do.
    let message_only = tracing_subscriber::fmt::format::debug_fn(|line, field, value| match field.name() {
        "message" => write!(line, "{value:?}"),
        _ => Ok(()),
    });
    let lines = tracing_subscriber::fmt::layer().with_target(false).fmt_fields(message_only.delimited(""));
    let console = Escaping(lines.with_writer(std::io::stderr))
        .with_filter(dynamic_filter_fn(|event, _| passes("console", event)));
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(journal).with(console));
}

/// The object that `systemctl service-log-level` talks to.
pub(crate) struct LogControl;

async fn authorize(connection: &Connection, header: Option<Header<'_>>) -> fdo::Result<()> {
    match &header {
        Some(header) if Caller::of(connection, header).await.holds(access::RELOAD).await => Ok(()),
        _ => Err(fdo::Error::AccessDenied("changing the logging needs root; use sudo".to_owned())),
    }
}

#[zbus::interface(name = "org.freedesktop.LogControl1", introspection_docs = false)]
impl LogControl {
    #[zbus(property(emits_changed_signal = "false"))]
    fn log_level(&self) -> &str {
        control().level.0
    }

    #[zbus(property)]
    async fn set_log_level(
        &self,
        level: String,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Option<Header<'_>>,
    ) -> fdo::Result<()> {
        authorize(connection, header).await?;
        let unknown = || fdo::Error::InvalidArgs(format!("{level:?} is not a syslog level such as info or debug"));
        control().level = LEVELS.into_iter().find(|(name, _)| *name == level).ok_or_else(unknown)?;
        Ok(())
    }

    #[zbus(property(emits_changed_signal = "false"))]
    fn log_target(&self) -> &str {
        control().target
    }

    #[zbus(property)]
    async fn set_log_target(
        &self,
        target: String,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] header: Option<Header<'_>>,
    ) -> fdo::Result<()> {
        authorize(connection, header).await?;
        let has_journal = libsystemd::logging::connected_to_journal();
        control().target = match target.as_str() {
            "journal" | "auto" if has_journal => "journal",
            "console" | "auto" => "console",
            "null" => "null",
            _ => return Err(fdo::Error::InvalidArgs(format!("cannot log to {target:?}; use auto, console or null"))),
        };
        Ok(())
    }

    #[zbus(property(emits_changed_signal = "const"))]
    fn syslog_identifier(&self) -> &str {
        IDENTIFIER
    }
}
