//! `migctl doctor --settings`: checks a folder like `/etc/migd`, with no GPU or daemon.

use std::path::Path;

use super::query::findings_reply;
use crate::config::{self, LoadedSettings};
use crate::model::{Fault, FaultKind, Finding, LayoutList, Settings};
use crate::terminal::reply::Reply;

/// Refuses a folder that is not like `/etc/migd`. Every settings file is optional, so a mistyped folder would pass.
pub fn require_settings_folder(dir: &Path) -> Result<(), Fault> {
    let refuse = |what: &str| {
        let message = format!("{} {what}; name the folder that holds config.toml or config.d", dir.display());
        Err(Fault::new(FaultKind::InvalidArgs, message))
    };
    if !dir.is_dir() {
        return refuse("is not a folder");
    }
    if !["config.toml", "config.d", "layouts.d"].iter().any(|name| dir.join(name).symlink_metadata().is_ok()) {
        return refuse("is not a folder like /etc/migd");
    }
    Ok(())
}

pub fn run(dir: &Path) -> Result<Reply, Fault> {
    require_settings_folder(dir)?;
    let LoadedSettings { settings, fault, unread, .. } = config::read_settings(dir, &Settings::default(), None);
    fault.map_or(Ok(()), Err)?;
    let layouts = config::load_layouts(&dir.join("layouts.d"));
    let mut findings = config::unread_findings(&unread);
    findings.extend(layouts.warnings.iter().map(|it| Finding::warning("files", it, "correct or remove that file")));
    findings.extend(settings.layout.and_then(|name| unknown_layout_setting(dir, &name, &layouts)));
    if findings.is_empty() {
        findings.push(Finding::ok("files", "the settings are valid"));
    }
    Ok(findings_reply(&findings))
}

/// The finding for a `layout` setting that names nothing, as far as that shows without a GPU.
fn unknown_layout_setting(dir: &Path, name: &str, layouts: &LayoutList) -> Option<Finding> {
    let mut known = vec!["all-disabled", "all-enabled", "all-on-demand", "all-balanced"];
    known.extend(layouts.layouts.iter().map(|known| known.layout.name.as_str()));
    let fills_gpus = name.strip_prefix("all-").is_some_and(|profile| profile.starts_with(|c: char| c.is_ascii_digit()));
    let fault = match layouts.broken.get(name) {
        Some(fault) => fault.clone(),
        None if known.contains(&name) || fills_gpus || config::parse_inline(name).is_some() => return None,
        None => config::unknown_layout(name, &known),
    };
    let message = format!("the `layout` setting: {fault}");
    // A file that is checked by itself may name a layout that only the host has.
    Some(match dir.join("layouts.d").exists() {
        true => Finding::error("layout", message, "correct the setting, or define that layout in layouts.d"),
        false => Finding::warning("layout", message, "make sure that the host's layouts.d defines it"),
    })
}
