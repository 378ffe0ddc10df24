//! Unit names in the settings. They end up in generated unit files and in paths, so they are checked strictly.

use glob::Pattern;

use super::suggest::quoted;
use crate::model::OWN_UNITS;

const MAX_NAME_BYTES: usize = 255;
const TYPES: [&str; 11] =
    ["service", "socket", "target", "timer", "path", "mount", "automount", "swap", "slice", "scope", "device"];

/// A unit's full name. As with systemctl, a name without a type is a service.
pub fn with_type(name: &str) -> String {
    match name.rsplit_once('.') {
        Some((_, suffix)) if TYPES.contains(&suffix) => name.to_owned(),
        _ => format!("{name}.service"),
    }
}

/// A name or pattern as `clients.stop` would hold it, or why it cannot.
pub fn client_unit(name: &str) -> Result<String, String> {
    check(name, true).map(|()| with_type(name))
}

pub fn check(name: &str, allow_pattern: bool) -> Result<(), String> {
    let refuse = |why: &str| Err(format!("{} {why}", quoted(name)));
    let unit = with_type(name);
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b":_.-@\\*?[]".contains(&byte);
    if unit.starts_with(['.', '-', '@'])
        || name.ends_with('\\')
        || unit.len() > MAX_NAME_BYTES
        || !unit.bytes().all(is_allowed)
    {
        return refuse("is not a unit name; write one name in each string, such as \"kubelet.service\"");
    }
    // Absent units are skipped, so a misspelt type would silently leave the client running.
    if let Some((stem, suffix)) = name.rsplit_once('.')
        && unit != name
        && !suffix.contains(['*', '?'])
        && strsim::osa_distance(&suffix.to_lowercase(), "service") <= 1
    {
        return refuse(&format!("has no unit type; did you mean \"{stem}.service\"?"));
    }
    if unit.rsplit_once('.').is_some_and(|(stem, _)| stem.ends_with('@')) {
        return refuse("is a template; put an instance after the @, or * for all of them");
    }
    if !allow_pattern && unit.contains(['*', '?', '[', ']']) {
        return refuse("is a pattern, but these units are started by name; list each one");
    }
    let Ok(pattern) = Pattern::new(&unit) else { return refuse("is not a valid pattern; use *, ? and [abc]") };
    match OWN_UNITS.iter().find(|own| pattern.matches(own)) {
        Some(own) => refuse(&format!("covers {own}, which migd itself needs; name only the GPUs' clients")),
        None => Ok(()),
    }
}
