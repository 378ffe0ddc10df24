//! Judges the host: from the hardware and the stored state to a state word, its problems and the next step.

use crate::engine::live::Reading;
use crate::engine::names;
use crate::engine::request::choice::Unreachable;
use crate::engine::request::layout_setting::DueSetting;
use crate::engine::request::target::label;
use crate::host::FailingUnit;
use crate::model::{
    Fault, Gpu, GpuRef, GpuStatus, HostState, JobReport, LeaseList, Observation, Remedy, Status, Want, join,
};
use crate::plan;
use crate::store::{Choice, FailureCause, JobState, State};

/// All that the judgement rests on.
pub struct Evidence<'a> {
    pub reading: &'a Reading,
    pub choice: &'a Result<Option<&'a Choice>, Fault>,
    /// The stored state. It has a running job only if that is rebooting the host, or its process is gone.
    pub state: &'a State,
    /// Why `intent.json` is unreadable or out of date, or the choice cannot be saved.
    pub state_fault: Option<Fault>,
    /// Enabled clients that are down, where a damaged `intent.json` may have been all that knew of them.
    pub clients_down: Vec<String>,
    /// Clients that a job has restarted, and that have failed since.
    pub failing_clients: Vec<FailingUnit>,
    pub settings_fault: Option<Fault>,
    pub has_layout_setting: bool,
    pub due_setting: Option<DueSetting>,
    pub last_job: Option<JobReport>,
    pub leases: LeaseList,
}

/// The status as if no job ran.
pub fn assess(evidence: Evidence<'_>) -> Status {
    let (nothing_saved, nothing_read) = (Choice::default(), Observation::default());
    let choice = evidence.choice.as_ref().ok().copied().flatten();
    let saved = choice.unwrap_or(&nothing_saved);
    let observation = evidence.reading.as_ref().unwrap_or(&nothing_read);
    let gpus: Vec<GpuStatus> = observation.gpus.iter().map(|gpu| gpu_status(gpu, saved)).collect();
    let (unreachable, departed) = match evidence.reading {
        Ok(observation) => (saved.unreachable(observation), saved.departed(observation)),
        Err(_) => Default::default(),
    };

    let mut problems = problems(&evidence, observation, &gpus, &unreachable);
    let has_only_failing_clients = problems.is_empty() && !evidence.failing_clients.is_empty();
    // These come last, because any other problem may be their cause.
    let retried = evidence.state.failure.iter().flat_map(|failure| &failure.units.clients).collect::<Vec<_>>();
    let failing = evidence.failing_clients.iter().filter(|unit| !retried.contains(&&unit.name));
    problems.extend(failing.map(|unit| (HostState::Degraded, format!("the client {unit}"))));
    let healthy = if choice.is_some() { HostState::Ready } else { HostState::Unmanaged };
    let state = problems.first().map_or(healthy, |(state, _)| *state);
    let mut missing_gpus: Vec<GpuRef> = unreachable.iter().filter_map(|gpu| gpu.device.clone()).collect();
    let mut warnings = warnings(&evidence, saved, observation, &departed);
    // A job that waits for the next boot comes before the setting.
    let due = evidence.due_setting.as_ref().filter(|_| evidence.state.parked.is_none());
    warnings.extend(
        due.filter(|_| state.is_healthy()).map(|due| due.failure().unwrap_or_else(|| setting_warning(&due.name))),
    );
    missing_gpus.extend(departed);
    Status {
        allocated_usec: None,
        names: Vec::new(),
        maintenance: None,
        serving: None,
        state,
        layout: choice.map(|choice| choice.layout.clone()),
        next_boot_layout: due.map(|due| due.name.clone()),
        problems: problems.into_iter().map(|(_, message)| message).collect(),
        remedy: match has_only_failing_clients {
            true => {
                Some(Remedy::MendClients { units: evidence.failing_clients.into_iter().map(|it| it.name).collect() })
            }
            false => (!state.is_healthy()).then(|| remedy(&evidence, saved, &gpus, &unreachable)),
        },
        warnings,
        driver_version: evidence.reading.is_ok().then(|| observation.driver_version.clone()),
        gpus,
        lost_gpus: observation.lost.clone(),
        missing_gpus,
        stable: evidence.reading.is_ok(),
        job: None,
        last_job: evidence.last_job,
        leases: evidence.leases,
    }
}

/// Whether a missing driver keeps a layout from the host.
fn needs_driver(evidence: &Evidence<'_>) -> bool {
    !matches!(evidence.choice, Ok(None)) || evidence.has_layout_setting || evidence.state.parked.is_some()
}

/// What is wrong with the host, in order of precedence: the first one names the state.
fn problems(
    evidence: &Evidence<'_>,
    observation: &Observation,
    gpus: &[GpuStatus],
    unreachable: &[Unreachable],
) -> Vec<(HostState, String)> {
    let State { running, parked, failure, .. } = evidence.state;
    let mut problems: Vec<(HostState, String)> = Vec::new();
    let mut add = |state: HostState, message: String| {
        if problems.iter().all(|(_, told)| *told != message) {
            problems.push((state, message));
        }
    };
    if let Err(fault) = evidence.reading
        && needs_driver(evidence)
    {
        add(HostState::NoDriver, fault.to_string());
    }
    if let Some(failure) = failure {
        add(failure.cause.host_state(), failure.message.clone());
    }
    for fault in [evidence.settings_fault.as_ref(), evidence.choice.as_ref().err(), evidence.state_fault.as_ref()] {
        fault.into_iter().for_each(|fault| add(HostState::Degraded, fault.to_string()));
    }
    if !evidence.clients_down.is_empty() {
        add(HostState::Degraded, format!("these enabled clients are down: {}", evidence.clients_down.join(", ")));
    }
    match (running, parked) {
        (Some(job), _) if job.state == JobState::Rebooting => {
            add(HostState::RebootRequired, format!("the host is rebooting to finish {:?}", job.layout));
        }
        (Some(job), _) => {
            add(HostState::Degraded, format!("job {} was interrupted, and has not been recovered yet", job.id))
        }
        (None, Some(job)) => add(HostState::RebootRequired, format!("{:?} needs a reboot to finish", job.layout)),
        (None, None) => {}
    }
    for status in gpus {
        let place = label(observation, status.gpu.address);
        status.differences.iter().for_each(|difference| add(HostState::Drifted, format!("{place}: {difference}")));
    }
    // A failure about a GPU has already said that it is gone.
    let told = failure.as_ref().map_or(&[][..], |failure| &failure.gpus);
    for gpu in unreachable.iter().filter(|gpu| !gpu.fault.details.gpus.iter().any(|own| told.contains(own))) {
        add(HostState::Drifted, gpu.fault.to_string());
    }
    problems
}

fn warnings(evidence: &Evidence<'_>, saved: &Choice, observation: &Observation, departed: &[GpuRef]) -> Vec<String> {
    let mut warnings = Vec::new();
    if !needs_driver(evidence) {
        warnings.extend(evidence.reading.as_ref().err().map(Fault::to_string));
    }
    warnings.extend(departure_warning(departed));
    for gpu in &observation.gpus {
        let renames = saved.target(gpu).map(|target| target.renames(gpu)).unwrap_or_default();
        let new: Vec<String> = renames.warnings().filter(|warning| !warnings.contains(warning)).collect();
        warnings.extend(new);
    }
    warnings
}

/// The warning of a `layout` setting that has yet to be applied.
pub fn setting_warning(layout: &str) -> String {
    let remedy = Remedy::ApplySetting { layout: layout.to_owned(), after_reset: false };
    format!(
        "the next boot will apply {layout:?}, which the `layout` setting names; unset that, or to apply it now {remedy}"
    )
}

/// The warning of GPUs that an entry for all had covered, and that are gone.
pub fn departure_warning(departed: &[GpuRef]) -> Option<String> {
    let (gone, remedy) = (join(departed, ", "), Remedy::Forget { gpus: departed.to_vec() });
    (!departed.is_empty())
        .then(|| format!("these GPUs had a saved layout and are gone: {gone}; if you removed them, {remedy}"))
}

/// The next step of an unhealthy host. Each one mends its cause or shows the next, so following them ends in a
/// healthy state.
fn remedy(evidence: &Evidence<'_>, saved: &Choice, gpus: &[GpuStatus], unreachable: &[Unreachable]) -> Remedy {
    let State { running, parked, failure, .. } = evidence.state;
    let own = |fault: &Fault| fault.details.remedy.clone();
    if let Some(remedy) = evidence.state_fault.as_ref().or(evidence.choice.as_ref().err()).and_then(own) {
        return remedy;
    }
    if evidence.settings_fault.is_some() {
        return Remedy::MendSettings;
    }
    match evidence.reading {
        Err(fault) if needs_driver(evidence) => return own(fault).unwrap_or(Remedy::MendDriver),
        _ => {}
    }
    match (running, parked) {
        (Some(job), _) if job.state == JobState::Rebooting => return Remedy::Reboot,
        (Some(_), _) => return Remedy::Cancel,
        (None, Some(_)) => return Remedy::Reboot,
        (None, None) => {}
    }
    let drifted: Vec<&Gpu> =
        gpus.iter().filter(|status| !status.differences.is_empty()).map(|status| &status.gpu).collect();
    let hopeless = drifted.iter().filter(|gpu| is_hopeless(gpu, saved, evidence.last_job.as_ref()));
    let to_release: Vec<GpuRef> = (unreachable.iter().filter_map(|gpu| gpu.device.clone()))
        .chain(hopeless.map(|gpu| GpuRef::Address(gpu.address)))
        .collect();
    let missed_setting =
        failure.as_ref().filter(|it| it.cause >= FailureCause::Boot).zip(evidence.due_setting.as_ref());
    if !to_release.is_empty() {
        Remedy::Forget { gpus: to_release }
    } else if !unreachable.is_empty() {
        Remedy::MendDriver
    } else if let Some((failure, setting)) = missed_setting {
        let after_reset = failure.cause == FailureCause::AfterReboot;
        let apply = Remedy::ApplySetting { layout: setting.name.clone(), after_reset };
        if setting.fault.is_some() { Remedy::MendLayoutSetting } else { apply }
    } else if !drifted.is_empty()
        || (evidence.reading.is_ok() && failure.as_ref().is_some_and(|it| !it.units.is_empty()))
    {
        Remedy::Reapply
    } else {
        Remedy::ResetFailed
    }
}

/// Whether the GPU cannot hold what is saved for it: the plan shows that, or else the last job found it out.
fn is_hopeless(gpu: &Gpu, saved: &Choice, last_job: Option<&JobReport>) -> bool {
    let blamed = last_job.and_then(|job| job.error.as_ref()?.details.remedy.as_ref());
    matches!(blamed, Some(Remedy::Forget { gpus }) if gpus.contains(&GpuRef::Address(gpu.address)))
        || saved.misfit(gpu).is_some()
}

fn gpu_status(gpu: &Gpu, saved: &Choice) -> GpuStatus {
    let (layout, want) = saved.decides(gpu).unzip();
    let missing_names = want.map(|want| names::differences(gpu, want)).unwrap_or_default();
    let is_for_whole_leases = gpu.lease.is_some() || want.is_some_and(Want::is_whole_pool);
    GpuStatus {
        gpu: gpu.clone(),
        layout: layout.map(str::to_owned),
        differences: [saved.differences(gpu), missing_names].concat(),
        devices: gpu.mig.as_ref().map(|mig| mig.devices()).unwrap_or_default(),
        room: gpu.mig.as_ref().filter(|_| !is_for_whole_leases).map(plan::room).unwrap_or_default(),
        on_demand: want.is_some_and(Want::is_pool),
        slurm_shard: saved.target(gpu).and_then(|target| target.want_on(gpu).slurm_shard().cloned()),
    }
}
