//! The names of migd's own units, and of patterns.

pub const DAEMON_UNIT: &str = "migd.service";
/// The boot gate.
pub const GATE_UNIT: &str = "mig-ready.service";

/// Whether a name in the settings is a pattern.
pub fn is_glob(pattern: &str) -> bool {
    pattern.contains(['*', '?', '['])
}
