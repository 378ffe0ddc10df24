//! The commands that only read.

use std::path::Path;
use std::time::Duration;

use serde_json::json;

use crate::model::{
    Fault, FaultKind, Finding, GpuRef, GpuStatus, HostState, KnownLayout, LayoutList, Remedy, Severity,
};
use crate::terminal::layout_file::LayoutFile;
use crate::terminal::reply::{EXIT_DIFFERS, Reply};
use crate::terminal::session::Session;
use crate::terminal::view;

pub async fn status(session: &Session<'_>, brief: bool, only: &[GpuRef]) -> Reply {
    let status = match async { session.client().await?.status().await?.narrowed(only) }.await {
        Ok(status) => status,
        Err(fault) => return state_unknown(&fault),
    };
    let code = match status.driver_version {
        // A job may not have read the driver yet, so during one a missing version is no error.
        None if status.state != HostState::Applying => FaultKind::NoDriver.exit_code(),
        _ if status.state.is_healthy() => 0,
        _ => EXIT_DIFFERS,
    };
    Reply::new(&status, view::status::status(&status, brief)).warnings(&status.warnings).code(code)
}

pub async fn wait(session: &Session<'_>, serving: bool, timeout: Duration) -> Reply {
    let waited = async {
        let client = session.client().await?;
        if serving { client.wait_serving(timeout).await } else { client.wait(timeout).await }
    };
    let status = match waited.await {
        Ok(status) => status,
        Err(fault) => return state_unknown(&fault),
    };
    let mut shown = view::status::headline(&status);
    if serving {
        shown += &view::status::named_instances(&status);
    }
    let mut reply = Reply::new(&status, shown);
    if serving {
        let ignored = status.names.iter().flat_map(|name| &name.units).filter(|it| !it.enabled && !it.state.runs());
        let ignored =
            ignored.map(|it| format!("{} is {}, but is not enabled, so migd does not wait for it", it.unit, it.state));
        reply = reply.warnings(&ignored.collect::<Vec<_>>());
    }
    let mut outages = if serving { status.outages() } else { Vec::new() };
    if outages.is_empty() && status.serving == Some(false) && status.state != HostState::Applying {
        outages
            .push("a service has been active for less than 2 s, or keeps restarting; see `migctl status`".to_owned());
    }
    if !outages.is_empty() {
        return outages.iter().chain(&status.problems).fold(reply, Reply::error).code(EXIT_DIFFERS);
    }
    if status.state.is_healthy() {
        return reply;
    }
    // Only a client has failed, so succeed. Otherwise one that runs `migctl wait` as it starts could never restart.
    if status.state == HostState::Degraded && matches!(status.remedy, Some(Remedy::MendClients { .. })) {
        return reply.warnings(&status.problems);
    }
    if status.state == HostState::Applying {
        let waited = humantime::format_duration(timeout);
        reply = reply.error(format!("migd has not finished applying the layout after {waited}; see `migctl status`"));
    }
    status.problems.iter().fold(reply, Reply::error).code(EXIT_DIFFERS)
}

fn state_unknown(fault: &Fault) -> Reply {
    Reply::new(&json!({ "state": "unknown", "error": fault }), "").fault(fault)
}

pub async fn layouts(session: &Session<'_>, file: Option<&Path>) -> Result<Reply, Fault> {
    let list = match file {
        Some(path) => layouts_in(path)?,
        None => session.client().await?.layouts().await?,
    };
    Ok(Reply::new(&list, view::layouts::list(&list.layouts)).warnings(&list.warnings))
}

fn layouts_in(path: &Path) -> Result<LayoutList, Fault> {
    let document = LayoutFile::read(path)?.document;
    let mut list = LayoutList::default();
    for (name, layout) in document.layouts() {
        match layout {
            Ok(layout) => list.layouts.push(KnownLayout { layout, file: Some(path.display().to_string()) }.into()),
            Err(fault) => {
                list.warnings.push(fault.message.clone());
                list.broken.insert(name.to_owned(), fault);
            }
        }
    }
    Ok(list)
}

pub async fn profiles(session: &Session<'_>, only: &[GpuRef]) -> Result<Reply, Fault> {
    let status = session.client().await?.status().await?;
    if status.driver_version.is_none() {
        let causes: Vec<String> = status.problems.into_iter().chain(status.warnings).collect();
        return Err(Fault::new(FaultKind::NoDriver, format!("the driver cannot be read: {}", causes.join("\n"))));
    }
    GpuRef::require_readable(only, |device| status.has_read(device), &status.lost_gpus)?;
    let gpus = status.narrowed(only)?.gpus;
    let offers = gpus.iter().map(|GpuStatus { gpu, room, devices, .. }| {
        let profiles = gpu.mig.as_ref().map_or(&[][..], |mig| &mig.profiles);
        json!({
            "index": gpu.index, "address": gpu.address, "name": gpu.name,
            "profiles": profiles, "devices": devices, "room": room,
        })
    });
    Ok(Reply::new(&json!({ "gpus": offers.collect::<Vec<_>>() }), view::profiles::offers(&gpus)))
}

pub async fn history(session: &Session<'_>, job: Option<u64>, last: Option<usize>) -> Result<Reply, Fault> {
    let mut jobs = session.client().await?.history().await?;
    if let Some(id) = job {
        let report = jobs.iter().find(|report| report.id == id).ok_or_else(|| {
            Fault::new(FaultKind::NoJob, format!("the history has no job {id}; `migctl history` lists those it has"))
        })?;
        return Ok(Reply::new(report, view::job::record(report)));
    }
    jobs.drain(..last.map_or(0, |last| jobs.len().saturating_sub(last)));
    Ok(Reply::new(&json!({ "jobs": jobs }), view::job::history(&jobs)))
}

pub async fn doctor(session: &Session<'_>) -> Result<Reply, Fault> {
    match async { session.client().await?.doctor().await }.await {
        Ok(findings) => Ok(findings_reply(&findings)),
        Err(fault) if fault.kind == FaultKind::NoDaemon => {
            let remedy = "run the other checks without it: `sudo migctl --direct doctor`";
            let findings = [Finding::error("daemon", &fault.message, remedy)];
            let object = json!({ "findings": findings, "error": fault });
            Ok(Reply::new(&object, view::doctor::findings(&findings)).code(fault.kind.exit_code()))
        }
        Err(fault) => Err(fault),
    }
}

/// The reply of `doctor`, which fails if any finding is an error.
pub fn findings_reply(findings: &[Finding]) -> Reply {
    let failed = findings.iter().any(|finding| finding.severity == Severity::Error);
    Reply::new(&json!({ "findings": findings }), view::doctor::findings(findings)).code(if failed {
        EXIT_DIFFERS
    } else {
        0
    })
}
