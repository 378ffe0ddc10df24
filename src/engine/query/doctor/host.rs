//! The doctor's findings in their order, and those about the files, the driver, resets and holders.

use super::layout::{layout_findings, state_findings};
use super::leases::lease_findings;
use super::mig_support::support_findings;
use super::schedulers::scheduler_findings;
use super::services::{drop_services, service_findings};
use super::settings::{settings_findings, unread_findings};
use crate::engine::client_health::failing_among;
use crate::engine::context::Context;
use crate::engine::live::Reading;
use crate::engine::processes::{ends_with, open_handles, redact, runs_one_of};
use crate::engine::query::files::Files;
use crate::engine::query::health::departure_warning;
use crate::engine::query::status::status_and_files;
use crate::engine::request::stops::dependent_work;
use crate::host::FailingUnit;
use crate::model::{
    Fault, FaultKind, Finding, Gpu, GpuRef, HostState, Observation, Process, RebootPolicy, Remedy, Settings, Status,
    Viewer, join,
};
use crate::store::{Choice, LastChange, LockKind};

/// The commands of other programs that change instances. The kernel cuts a command to 15 bytes.
const RIVALS: [&str; 3] = ["nvidia-mig-mana", "nvidia-mig-part", "gpu-kubelet-plu"];

/// Every finding, the good ones too.
pub fn doctor(context: &Context, reading: &Reading, viewer: &Viewer) -> Vec<Finding> {
    let settings = context.usable_settings();
    let (status, files) = status_and_files(context, reading);
    let saved = files.choice.or_empty();
    let mut findings = file_findings(context, &files);
    match reading {
        Ok(observation) => {
            findings.extend(driver_findings(observation, saved.has_any_pool()));
            findings.extend(card_findings(saved, observation));
            if status.state != HostState::Applying {
                findings.extend(layout_findings(
                    context,
                    observation,
                    &settings,
                    files.choice.get().unwrap_or_default(),
                    files.state.value.parked.as_ref(),
                ));
            }
            findings.extend(reset_findings(context, observation, &settings));
            findings.extend(holder_findings(context, observation, &settings, viewer));
            findings.extend(lease_findings(context, observation, &settings, &files));
        }
        Err(fault) => findings.push(unreadable(fault)),
    }
    findings.extend(failed_client_findings(context, &settings, &status));
    findings.extend(service_findings(context, &status, saved));
    findings.extend(settings_findings(context));
    findings.extend(context.host.findings(&settings));
    if let Ok(observation) = reading {
        findings.extend(scheduler_findings(context, observation, &settings, saved));
    }
    // The finding of missing GPUs takes this warning's place.
    let departure = reading.as_ref().ok().and_then(|observation| departure_warning(&saved.departed(observation)));
    let told: Vec<&str> = findings.iter().map(|finding| finding.message.as_str()).chain(departure.as_deref()).collect();
    [state_findings(&status, &told), findings].concat()
}

fn unreadable(fault: &Fault) -> Finding {
    match fault.kind {
        FaultKind::NoPermission => Finding::error("permissions", &fault.message, "run as root, or in a privileged pod"),
        FaultKind::Busy => Finding::warning("driver", "a job is using the driver", Remedy::Wait.to_string()),
        _ => {
            let remedy = fault.details.remedy.as_ref().unwrap_or(&Remedy::MendDriver);
            Finding::error("driver", &fault.message, remedy.to_string())
        }
    }
}

fn file_findings(context: &Context, files: &Files) -> Vec<Finding> {
    let Context { sources, store, .. } = context;
    let mut findings = Vec::new();
    findings
        .extend(files.settings.clone().err().map(|fault| Finding::error("files", fault.message, "correct that file")));
    findings.extend(unread_findings(context));
    let broken = |warning: &String| Finding::warning("files", warning, "correct or remove that file");
    findings.extend(sources.layouts().warnings.iter().map(broken));
    let stored = [
        files.state.problem().cloned(),
        files.reboots_error.clone(),
        files.history.unreadable.clone(),
        store.load::<LastChange>().unreadable,
    ];
    let faults = files.choice.get().err().into_iter().chain(stored.into_iter().flatten().map(Fault::from));
    findings.extend(faults.map(|Fault { message, details, .. }| {
        Finding::error("files", message, details.remedy.unwrap_or(Remedy::ResetFailed).to_string())
    }));
    if findings.is_empty() {
        findings.push(Finding::ok("files", "the settings, layouts and saved state are readable"));
    }
    findings.push(match store.try_lock(LockKind::NoJob) {
        Ok(_) => Finding::ok("permissions", "migd may take its lock"),
        Err(error) => Finding::warning(
            "permissions",
            format!("this user can read the state, but not change it: {error}"),
            "use sudo to apply",
        ),
    });
    findings
}

fn driver_findings(observation: &Observation, has_pool: bool) -> Vec<Finding> {
    let capable: Vec<&Gpu> = observation.gpus.iter().filter(|gpu| gpu.mig.is_some()).collect();
    let mut findings = support_findings(observation, has_pool);
    let lost = observation.lost.iter();
    findings.extend(lost.map(|lost| Finding::error("driver", lost.to_string(), "look for Xid errors in `dmesg`")));
    let cold: Vec<u32> = capable.iter().filter(|gpu| gpu.persistence == Some(false)).map(|gpu| gpu.index).collect();
    findings.push(if cold.is_empty() {
        Finding::ok("persistence", "no GPU has persistence mode turned off")
    } else {
        let message =
            format!("persistence is off on GPU {}, so each use of the driver starts slowly", join(cold, ", "));
        let remedy = "systemctl enable --now nvidia-persistenced; if it runs, take --no-persistence-mode out of its \
                      unit, where Ubuntu puts it";
        Finding::warning("persistence", message, remedy)
    });
    findings
}

/// The managed cards that the driver no longer counts. Those that it counts and cannot read are its own finding.
fn card_findings(saved: &Choice, observation: &Observation) -> Option<Finding> {
    let is_lost = |device: &GpuRef| {
        observation.lost.iter().any(|lost| lost.address.map(GpuRef::Address).as_ref() == Some(device))
    };
    let mut gpus = [saved.unreachable_names(observation), saved.departed(observation)].concat();
    gpus.retain(|device| !is_lost(device));
    gpus.sort();
    gpus.dedup();
    if gpus.is_empty() {
        return None;
    }
    let message = format!("these GPUs had a saved layout and are gone: {}", join(&gpus, ", "));
    let remedy = format!("look for them with `lspci`; if they are gone for good, {}", Remedy::Forget { gpus });
    Some(Finding::error("missing-gpus", message, remedy))
}

fn reset_findings(context: &Context, observation: &Observation, settings: &Settings) -> Vec<Finding> {
    let gpus: Vec<&Gpu> = observation.gpus.iter().filter(|gpu| gpu.mode_needs_reset()).collect();
    if gpus.is_empty() {
        return vec![Finding::ok("reset", "no GPU needs a reset to change its mode")];
    }
    let reset = match (context.driver)(settings).can_reset() {
        Err(error) => {
            Finding::warning("reset", error.message, "install nvidia-smi, or expect a reboot for a mode change")
        }
        Ok(()) if gpus.iter().any(|gpu| gpu.virtualized) => Finding::warning(
            "reset",
            "the GPUs are passed through to this machine, which often rules out a reset",
            format!("expect a reboot for a mode change; `reboot` is \"{}\"", settings.reboot),
        ),
        Ok(()) => Finding::ok("reset", "nvidia-smi is installed, so migd can reset a GPU"),
    };
    let module = match context.host.holding_module() {
        Some(module) => Finding::warning(
            "nvidia-drm",
            format!("the {module} module holds the GPUs, so a mode change takes a reboot"),
            format!("modprobe -r {module}, or load it with modeset=0"),
        ),
        None => Finding::ok("nvidia-drm", "the nvidia_drm module does not appear to hold a GPU"),
    };
    [reset, module].into_iter().chain(guard_finding(context, settings)).collect()
}

/// Warns where the settings allow a reboot that migd will never make.
fn guard_finding(context: &Context, settings: &Settings) -> Option<Finding> {
    let reason = (settings.reboot != RebootPolicy::Never).then(|| context.guard_would_be_lost())??;
    let remedy = "keep that folder on a disk, or set reboot = \"never\" and reboot by hand when a job asks for it";
    Some(Finding::warning("reboot", format!("migd will not reboot for a mode change, because {reason}"), remedy))
}

/// The listed units that have failed, less those that the status names. No job starts a unit that it found down.
fn failed_client_findings(context: &Context, settings: &Settings, status: &Status) -> Vec<Finding> {
    let mut failing = failing_among(context, &settings.gated_units());
    failing.retain(|unit| status.names.iter().flat_map(|name| &name.units).all(|bound| bound.unit != unit.name));
    failing.retain(|unit| !status.problems.iter().any(|problem| problem.contains(&unit.name)));
    let finding = |unit: FailingUnit| {
        let message = format!("the client {unit}");
        Finding::warning("clients", message, Remedy::MendClients { units: vec![unit.name] }.to_string())
    };
    failing.into_iter().map(finding).collect()
}

fn holder_findings(context: &Context, observation: &Observation, settings: &Settings, viewer: &Viewer) -> Vec<Finding> {
    let host = &*context.host;
    let mut clients = match host.running(&settings.clients.stoppable()) {
        Ok(clients) => clients,
        Err(fault) => return vec![Finding::error("holders", fault.message, "correct [clients] or that unit")],
    };
    let work = dependent_work(host, &clients, &settings.clients, observation);
    clients.retain(|client| work.iter().all(|(unit, _)| *unit != client.name));
    // The driver lists a process on an instance even where `/proc` does not show its open nodes.
    let listed = observation.gpus.iter().flat_map(Gpu::holdings);
    let holders = listed.chain(open_handles(host, &observation.gpus.iter().collect::<Vec<_>>()));
    let mut others: Vec<Process> =
        holders.filter_map(|held| held.holder.process().cloned()).filter(|it| !ends_with(&clients, it)).collect();
    drop_services(&mut others, observation);
    others.sort_by_key(|process| process.pid);
    others.dedup_by_key(|process| process.pid);
    redact(host, viewer, &mut others);
    if others.is_empty() {
        return vec![Finding::ok("holders", "only configured clients hold a GPU")];
    }
    others.iter().map(holder_finding).collect()
}

fn holder_finding(process: &Process) -> Finding {
    if runs_one_of(process, &RIVALS) {
        let remedy = "let one program own the layout: stop it, or use `mig-devices: keep`";
        return Finding::warning("rival-managers", format!("{process} can change MIG instances too"), remedy);
    }
    let remedy = match process.unit.as_ref().filter(|unit| unit.ends_with(".service")) {
        Some(unit) => format!(
            "bind {unit} to its instance in the layout, add it to clients.extend-stop, or let it end before an apply"
        ),
        None => "let it end before an apply".to_owned(),
    };
    Finding::warning("holders", format!("{process} holds a GPU and is not a configured client"), remedy)
}
