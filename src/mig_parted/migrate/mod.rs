//! `migctl migrate`: moves a host from nvidia-mig-manager to migd, or back. It changes no GPU.

mod adoption;
mod old_service;
mod record;

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::json;
use zbus_systemd::systemd1::ManagerProxy;

use super::packaged;
use crate::api::Endpoint;
use crate::host::systemd::SystemdHost;
use crate::model::{Fault, FaultKind, LayoutRequest, Request};
use crate::terminal::reply::Reply;
use crate::terminal::session::Session;
use crate::terminal::view::text;
use adoption::{Adoption, SAVED_CHOICE};
use old_service::UNIT;
use record::{Change, Record};

const SYSTEMD_TIMEOUT: Duration = Duration::from_secs(90);
const DRY_RUN: &str = "Nothing was changed. Run this again without --dry-run.";

pub async fn adopt(session: &Session<'_>, dry_run: bool) -> Result<Reply, Fault> {
    let root = root(&session.endpoint)?;
    // If there is a record, an earlier migration has run. It may have been interrupted, so its remaining steps are run.
    let (record, mut warnings) = match Record::load(&root)? {
        Some(record) => (record, Vec::new()),
        None => {
            let Adoption { record, request, mut warnings } = Adoption::prepare(&root)?;
            warnings.extend(compare_with_gpus(session, &request, record.layout.is_some()).await);
            (record, warnings)
        }
    };
    let changes = record.to_do(&root);
    if !dry_run && !changes.is_empty() {
        record.save(&root)?;
        changes.iter().try_for_each(|change| change.make(&root))?;
        warnings.extend(reload(&root).await);
    }
    let summary = match &record.layout {
        _ if dry_run => DRY_RUN.to_owned(),
        _ if changes.is_empty() => "This host was migrated before. Nothing was changed.".to_owned(),
        Some(layout) => format!("No GPU was changed. migd applies {layout:?} from the next boot on."),
        None => "No GPU was changed, and no layout is chosen yet.".to_owned(),
    };
    Ok(reply(&root, &record, &changes, dry_run, &summary, &warnings))
}

pub async fn undo(session: &Session<'_>, dry_run: bool) -> Result<Reply, Fault> {
    let root = root(&session.endpoint)?;
    let record = Record::load(&root)?.ok_or_else(|| {
        Fault::new(FaultKind::InvalidArgs, "this host has no record of `migctl migrate`, so there is nothing to undo")
    })?;
    let changes = record.to_undo(&root);
    let mut warnings = Vec::new();
    let has_choice = root.join(SAVED_CHOICE).exists();
    // If the old unit runs at boot again, migd must not apply a layout there too.
    let forgets = has_choice && old_service::is_installed(&root) && !record.links.is_empty();
    if forgets {
        warnings.push(format!("migd forgets its saved layout, because {UNIT} applies its own at boot"));
    } else if has_choice {
        warnings.push("migd has a saved layout, which it still applies at boot; `migctl forget` drops it".to_owned());
    }
    if !old_service::is_installed(&root) {
        warnings
            .push("nvidia-mig-manager is not installed, so it applies nothing at boot; install it again".to_owned());
    }
    if !dry_run {
        if forgets {
            session.client().await?.forget(&[]).await?;
        }
        changes.iter().try_for_each(|change| change.make(&root))?;
        Record::delete(&root)?;
        warnings.extend(reload(&root).await);
    }
    let summary = match dry_run {
        true => DRY_RUN,
        false => "The migration is undone. No GPU was changed.",
    };
    Ok(reply(&root, &record, &changes, dry_run, summary, &warnings))
}

fn root(endpoint: &Endpoint) -> Result<PathBuf, Fault> {
    if matches!(endpoint, Endpoint::Simulate(_) | Endpoint::Address(_)) {
        let message = "migrate changes this host's own files; leave out --simulate and --address";
        return Err(Fault::new(FaultKind::InvalidArgs, message));
    }
    Ok(packaged::root(endpoint))
}

async fn compare_with_gpus(session: &Session<'_>, request: &LayoutRequest, is_adopted: bool) -> Option<String> {
    let layout = &request.name;
    let request = &Request { persist: false, manage_clients: false, ..request.clone().into() };
    let plan = async { session.client().await?.plan(request).await };
    match plan.await {
        Err(fault) => Some(format!("the old selection {layout:?} could not be compared with the GPUs: {fault}")),
        Ok(plan) if plan.changes => {
            let gpus: Vec<u32> = plan.gpus.iter().filter(|gpu| !gpu.steps.is_empty()).map(|gpu| gpu.index).collect();
            let differs =
                format!("the old selection {layout:?} differs from what GPU {} holds now", text::ranges(&gpus));
            let advice = ", and the next boot applies it; to keep the present instances, run \
                          `migctl export | migctl apply -f -` after migrating";
            Some(differs + if is_adopted { advice } else { "" })
        }
        Ok(_) => None,
    }
}

/// Reloads systemd's units. A failure is only a warning, because the next boot loads them anyway.
async fn reload(root: &Path) -> Option<String> {
    if root != Path::new("/") || !SystemdHost::is_running() {
        return None;
    }
    let calls = async {
        let bus = zbus::Connection::system().await?;
        let systemd = ManagerProxy::new(&bus).await?;
        systemd.reload().await
    };
    let cause = match tokio::time::timeout(SYSTEMD_TIMEOUT, calls).await {
        Ok(Ok(())) => return None,
        Ok(Err(error)) => error.to_string(),
        Err(elapsed) => elapsed.to_string(),
    };
    Some(format!("systemd has not seen the change yet ({cause}); run `systemctl daemon-reload`"))
}

fn reply(root: &Path, record: &Record, changes: &[Change], dry_run: bool, summary: &str, warnings: &[String]) -> Reply {
    let object = json!({
        "changed": !dry_run && !changes.is_empty(),
        "layout": record.layout,
        "changes": changes,
        "warnings": warnings,
    });
    let lines = changes.iter().map(|change| change.describe(root)).chain([summary.to_owned()]);
    Reply::new(&object, text::lines(&text::join(lines, "\n"))).warnings(warnings)
}
