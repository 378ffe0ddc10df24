//! The names of migd's own units, and the patterns with which settings name other units.

pub const DAEMON_UNIT: &str = "migd.service";
/// The boot gate.
pub const GATE_UNIT: &str = "mig-ready.service";

/// Whether a name in the settings is a pattern.
pub fn is_glob(pattern: &str) -> bool {
    pattern.contains(['*', '?', '['])
}

/// Whether a name or a pattern in the settings covers this unit.
pub fn matches_unit(pattern: &str, unit: &str) -> bool {
    pattern == unit || glob::Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(unit))
}
