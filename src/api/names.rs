//! The names and paths on the bus.

pub const BUS_NAME: &str = "org.nvidia.Mig1";
pub const OBJECT_PATH: &str = "/org/nvidia/Mig1";
pub const JOBS_PATH: &str = "/org/nvidia/Mig1/job";
/// A copy of the objects under [`OBJECT_PATH`], on which the message of an error is the whole fault as JSON. An
/// ordinary error cannot carry that as a second argument, because GLib would then drop its message.
pub const JSON_ERRORS_PATH: &str = "/org/nvidia/Mig1/json_errors";
pub const JSON_ERRORS_JOBS_PATH: &str = "/org/nvidia/Mig1/json_errors/job";
pub const JOB_INTERFACE: &str = "org.nvidia.Mig1.Job";
pub const PROPERTIES_INTERFACE: &str = "org.freedesktop.DBus.Properties";

pub fn job_path(id: u64) -> zbus::ObjectPath<'static> {
    zbus::ObjectPath::from_string_unchecked(format!("{JOBS_PATH}/{id}"))
}

pub fn job_id(path: &str) -> Option<u64> {
    path.strip_prefix(JOBS_PATH).or(path.strip_prefix(JSON_ERRORS_JOBS_PATH))?.strip_prefix('/')?.parse().ok()
}

/// The uids that systemd gives to services with `DynamicUser=`.
pub const DYNAMIC_UIDS: std::ops::RangeInclusive<u32> = 61184..=65519;
/// The socket on which those services reach the daemon, relative to the root. dbus-daemon refuses a user that it cannot
/// look up.
pub const DYNAMIC_USERS_SOCKET: &str = "run/migd/dynamic-users.sock";
