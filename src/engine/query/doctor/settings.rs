//! The doctor's findings about settings that are valid, and still do not do what their author meant.

use std::path::PathBuf;
use std::sync::PoisonError;

use crate::config::{self, DroppedUnit, LoadedSettings};
use crate::engine::context::Context;
use crate::engine::ignored::{AbsentUnit, absent_units};
use crate::host::{Host, sandbox};
use crate::model::{Finding, PublishSettings};

/// The files that are not read.
pub fn unread_findings(context: &Context) -> Vec<Finding> {
    config::unread_findings(&context.sources.loaded_settings().unread)
}

/// Units that are absent or have dropped out of a list, and files that are not published.
pub fn settings_findings(context: &Context) -> Vec<Finding> {
    let LoadedSettings { settings, dropped, .. } = context.sources.loaded_settings();
    let host = &*context.host;
    let mut findings = Vec::new();
    let absent = absent_units(host, &settings.clients, &context.sources.defaults().clients, &[]);
    findings.extend(absent.into_iter().map(|AbsentUnit { list, message }| {
        let check = if ["before", "after"].contains(&list) { "hooks" } else { "clients" };
        Finding::warning(check, message, "correct the name, install or unmask the unit, or take it out of [clients]")
    }));
    findings.extend(dropped.iter().filter_map(|dropped| dropped_finding(host, dropped)));
    let PublishSettings { metrics_file, features_file, status_file } = settings.publish;
    let published = [metrics_file, features_file, status_file].into_iter().flatten();
    findings.extend(published.filter_map(|path| publish_finding(context, path)));
    findings
}

fn dropped_finding(host: &dyn Host, DroppedUnit { list, unit }: &DroppedUnit) -> Option<Finding> {
    let units = std::slice::from_ref(unit);
    let (matters, state) = match *list {
        "refresh" | "before" | "after" => (!host.present(units).ok()?.is_empty(), "is installed"),
        _ => (!host.running(units).ok()?.is_empty(), "runs"),
    };
    let message = format!("{unit} {state}, but is not in `{list}`, because a settings file replaces the default list");
    let remedy = format!(
        "change `{list}` to `extend-{list}` in that file; to leave the unit out on purpose, also \
         write `{list} = []`"
    );
    matters.then(|| Finding::warning("clients", message, remedy))
}

fn publish_finding(context: &Context, path: PathBuf) -> Option<Finding> {
    let hidden = sandbox::obstacle(&path).map(|obstacle| format!("{} is not published: {obstacle}", path.display()));
    let failed = || context.unpublished.lock().unwrap_or_else(PoisonError::into_inner).get(&path).cloned();
    let remedy = "choose a path under /var/lib or /run, or create Node Feature Discovery's own folder; then \
                  `systemctl restart migd`";
    hidden.or_else(failed).map(|message| Finding::warning("publish", message, remedy))
}
