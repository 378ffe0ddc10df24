//! Converts faults to D-Bus errors and back. The error names are part of the API, and the messages are not.

use zbus::message::{Header, Message};
use zbus::names::ErrorName;

use super::names::JSON_ERRORS_PATH;
use crate::model::{Fault, FaultKind};

const OWN: &str = "org.nvidia.Mig1.Error.";
const STANDARD: &str = "org.freedesktop.DBus.Error.";
const OLDER_DAEMON: &str =
    "the migd daemon is older than this program; upgrade the daemon first, and restart it if it is already upgraded";

/// A fault as a D-Bus error.
#[derive(Debug)]
pub struct BusError {
    name: String,
    fault: Fault,
}

impl BusError {
    pub fn name_of(kind: FaultKind) -> String {
        let is_standard = matches!(kind, FaultKind::InvalidArgs | FaultKind::AccessDenied);
        format!("{}{kind}", if is_standard { STANDARD } else { OWN })
    }

    /// Replaces the message, and keeps the error's name.
    pub fn with_message(self, message: String) -> Self {
        Self { fault: Fault { message, ..self.fault }, ..self }
    }

    /// The error of a call that polkit would allow if the caller let it ask for a password.
    pub fn needs_prompt(message: String) -> Self {
        let name = format!("{STANDARD}InteractiveAuthorizationRequired");
        Self { name, fault: Fault::new(FaultKind::AccessDenied, message) }
    }
}

impl From<Fault> for BusError {
    fn from(fault: Fault) -> Self {
        // A NUL from a user's file would make the bus drop the connection.
        let message = fault.message.replace('\0', "\\0");
        Self { name: Self::name_of(fault.kind), fault: Fault { message, ..fault } }
    }
}

impl zbus::DBusError for BusError {
    fn create_reply(&self, call: &Header<'_>) -> zbus::Result<Message> {
        let wants_json = call.path().is_some_and(|path| path.starts_with(JSON_ERRORS_PATH));
        let json = wants_json.then(|| serde_json::to_string(&self.fault).ok()).flatten();
        Message::error(call, self.name()).build(json.as_ref().unwrap_or(&self.fault.message))
    }

    fn name(&self) -> ErrorName<'_> {
        ErrorName::from_str_unchecked(&self.name)
    }

    fn description(&self) -> Option<&str> {
        Some(&self.fault.message)
    }
}

pub fn to_fault(error: zbus::Error) -> Fault {
    use zbus::DBusError;
    let (name, message) = match &error {
        zbus::Error::MethodError(name, message, _) => (name.to_string(), message.as_deref()),
        zbus::Error::FDO(standard) => (standard.name().to_string(), standard.description()),
        _ => return no_daemon(&error),
    };
    if let Some(fault) = message.and_then(|json| serde_json::from_str(json).ok()) {
        return fault;
    }
    let kind = match name.strip_prefix(STANDARD) {
        Some("InvalidArgs") => Some(FaultKind::InvalidArgs),
        Some("AccessDenied" | "InteractiveAuthorizationRequired") => Some(FaultKind::AccessDenied),
        Some("UnknownMethod" | "UnknownObject") => return Fault::new(FaultKind::NoDaemon, OLDER_DAEMON),
        Some(_) => None,
        // A newer daemon may know more kinds than this client.
        None => name.strip_prefix(OWN).map(|word| word.parse().unwrap_or(FaultKind::Unknown)),
    };
    kind.map_or_else(|| no_daemon(&error), |kind| Fault::new(kind, message.unwrap_or_default()))
}

/// The fault of a daemon that is there and sends no reply.
pub fn silent_daemon(waited: std::time::Duration) -> Fault {
    let message = format!(
        "the migd daemon runs, but no answer has come for {} s; SELinux or a bus policy may be dropping its replies \
         (see `ausearch -m USER_AVC` and the bus's log), or it is stuck (see `journalctl -u migd`); \
         `sudo migctl --direct` does without it",
        waited.as_secs()
    );
    Fault::new(FaultKind::NoDaemon, message)
}

pub fn no_daemon(cause: &dyn std::fmt::Display) -> Fault {
    let next = "start it with `systemctl start migd`, or do without it: `sudo migctl --direct`, or `migctl --simulate 8xA100-80GB`";
    Fault::new(FaultKind::NoDaemon, format!("cannot reach the migd daemon ({cause}); {next}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_daemon_that_lacks_a_method_is_to_be_upgraded_first() {
        let fault = to_fault(zbus::fdo::Error::UnknownMethod("Unknown method 'FollowLabel'".to_owned()).into());
        assert!(fault.kind == FaultKind::NoDaemon && fault.message.contains("upgrade the daemon first"), "{fault}");
    }
}
