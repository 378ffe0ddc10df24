//! Gathers what the host's status rests on, and lays the running job over it.

use super::files::Files;
use super::health::{Evidence, assess, setting_warning};
use super::names::name_statuses;
use crate::engine::client_health::failing_since_restart;
use crate::engine::context::Context;
use crate::engine::holders::mark_last_answers;
use crate::engine::leases;
use crate::engine::live::{Activity, Reading};
use crate::engine::lock::{LockOwner, lock_owner};
use crate::engine::processes::{redact, user_lists};
use crate::engine::request::layout_setting::due_setting;
use crate::engine::request::proposal::Basis;
use crate::engine::saved::SavedChoice;
use crate::host::FailingUnit;
use crate::model::{
    Fault, FaultKind, GATE_UNIT, HostState, JobReport, LayoutList, Observation, PublishSettings, Remedy, Settings,
    Status, Viewer, Want, matches_unit,
};
use crate::plan;
use crate::store::{Choice, JobState, State, StoreError};

/// How a job affects someone who waits for the layout.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WaitRole {
    /// The job does not wait for it.
    Bystander,
    /// The boot gate. The job does not wait for it either, and it needs only the host's state.
    Gate,
    /// It runs in a unit that the job starts, so it must have its answer as soon as the GPUs are final.
    Client,
    /// The job is waiting for its unit to finish or stop, so it must have its answer now.
    Awaited,
}

/// The status, with the running job. Once that job's GPUs are final, the state is the one that it will leave.
pub fn status(context: &Context, reading: &Reading) -> Status {
    status_and_files(context, reading).0
}

/// The status, with the files that it was made from.
pub(super) fn status_and_files(context: &Context, reading: &Reading) -> (Status, Files) {
    let owner = lock_owner(context);
    let mut state = context.store.load::<State>();
    let unsaved = state
        .value
        .running
        .as_ref()
        .filter(|job| job.state == JobState::StartingServices && owner.activity().is_some());
    let unsaved = unsaved.and_then(|job| job.choice.clone());
    // Only with the lock in hand is a stored job known to have lost its process.
    if !matches!(owner, LockOwner::Nobody(Some(_))) {
        state.value.running.take_if(|job| job.state != JobState::Rebooting);
    }
    let activity = owner.activity();
    let is_elsewhere = matches!(owner, LockOwner::Other(_));
    drop(owner);
    let job = {
        let shared = context.live.shared();
        if shared.activity.is_some_and(Activity::has_final_gpus) {
            state.value.failure.clone_from(&shared.final_failure);
        }
        shared.progress.clone()
    };
    let mut files = Files::load(context, state);
    // The services of a job that has yet to save its choice see the layout that they start on.
    if unsaved.is_some() {
        files.choice = SavedChoice::of(unsaved);
    }
    // A job leaves its clients failed for a moment, if that is how they stop.
    let failing = if job.is_none() && !is_elsewhere { failing_since_restart(context) } else { Vec::new() };
    let mut status = Status { job, ..gather(context, reading, &files, failing) };
    let is_at_work = match &status.job {
        Some(job) => job.host_state() == HostState::Applying,
        None => is_elsewhere,
    };
    let is_busy = reading.as_ref().is_err_and(|fault| fault.kind == FaultKind::Busy);
    if is_busy || (is_at_work && !activity.is_some_and(Activity::has_final_gpus)) {
        status.state = HostState::Applying;
        status.problems.clear();
        // The job may be the very one that applies the setting.
        let due = status.next_boot_layout.take().map(|layout| setting_warning(&layout));
        status.warnings.retain(|warning| Some(warning) != due.as_ref());
        status.remedy = Some(Remedy::Wait);
        status.stable &= matches!(activity, Some(Activity::Waiting | Activity::StoppingClients));
    }
    (status, files)
}

/// The status as if no job ran.
pub fn status_at_rest(context: &Context, reading: &Reading) -> Status {
    let mut state = context.store.load::<State>();
    state.value.running.take_if(|job| job.state != JobState::Rebooting);
    gather(context, reading, &Files::load(context, state), failing_since_restart(context))
}

/// Takes out of a status what `/proc` would not show to `viewer`.
pub fn redact_status(context: &Context, status: &mut Status, viewer: &Viewer) {
    let users = status.gpus.iter_mut().flat_map(|status| user_lists(&mut status.gpu)).flatten();
    redact(&*context.host, viewer, users);
}

/// Whether nothing is chosen, amiss or published, so that nobody would learn anything from a read of the GPUs.
pub fn has_nothing_to_watch(context: &Context) -> bool {
    let state = context.store.load::<State>();
    let is_idle = |settings: Settings| settings.layout.is_none() && settings.publish == PublishSettings::default();
    context.store.choice() == Ok(None)
        && state.value.is_clear()
        && state.problem().is_none()
        && context.sources.settings().is_ok_and(is_idle)
}

/// Whether a job is stored as running whose process is gone. Its clients may be down.
pub fn has_interrupted_job(context: &Context) -> bool {
    let LockOwner::Nobody(Some(_no_job)) = lock_owner(context) else { return false };
    context.store.load::<State>().value.running.is_some_and(|job| job.state != JobState::Rebooting)
}

/// What the process `pid` is to the running job.
pub fn wait_role(context: &Context, pid: u32) -> WaitRole {
    let Some(unit) = context.host.describe(pid).unit else { return WaitRole::Bystander };
    if unit == GATE_UNIT {
        return WaitRole::Gate;
    }
    let Some(activity) = lock_owner(context).activity() else { return WaitRole::Bystander };
    let clients = context.usable_settings().clients;
    let is_stopped = context
        .store
        .load::<State>()
        .value
        .running
        .is_some_and(|job| job.stopped.iter().chain(job.services.all()).any(|own| *own == unit));
    let matches = |pattern: &String| matches_unit(pattern, &unit);
    if clients.before.contains(&unit) || (is_stopped && activity == Activity::StoppingClients) {
        WaitRole::Awaited
    } else if is_stopped || [clients.holdable(), clients.refresh, clients.after].concat().iter().any(matches) {
        WaitRole::Client
    } else {
        WaitRole::Bystander
    }
}

fn gather(context: &Context, reading: &Reading, files: &Files, failing_clients: Vec<FailingUnit>) -> Status {
    let Files { settings, state, history, .. } = files;
    let choice = files.choice.get();
    let clients_down = match state.unreadable {
        Some(_) => context.host.enabled_but_down(&context.usable_settings().clients.stoppable()).unwrap_or_default(),
        None => Vec::new(),
    };

    let last_job = history.value.reports().rfind(|job| job.kind.is_layout_job());
    let state_fault = state.problem().cloned().or_else(|| still_full(context, &state.value, last_job.as_ref()?));
    let mut leases = files.leases.clone();
    if let (Ok(list), Ok(observation)) = (&mut leases, reading) {
        leases::show_losses(list, observation);
    }
    let state_fault = state_fault.or(leases.as_ref().err().cloned());
    let nothing_read = Observation::default();
    let observation = reading.as_ref().unwrap_or(&nothing_read);
    let due_setting = match (settings, &choice) {
        (Ok(settings), Ok(saved)) => {
            due_setting(Basis { sources: &*context.sources, settings, saved: *saved, observation })
        }
        _ => None,
    };
    let mut status = assess(Evidence {
        due_setting,
        reading,
        choice: &choice,
        state_fault: state_fault.map(Fault::from),
        state: &state.value,
        clients_down,
        failing_clients,
        has_layout_setting: settings.as_ref().is_ok_and(|settings| settings.layout.is_some()),
        settings_fault: settings.as_ref().err().cloned(),
        last_job,
        leases: leases.unwrap_or_default(),
    });
    status.allocated_usec = mark_last_answers(context, status.gpus.iter_mut().map(|each| &mut each.gpu));
    status.maintenance = context.store.maintenance().map(|record| record.terms);
    status.names = name_statuses(context, observation, files.choice.or_empty(), status.maintenance.as_ref());
    status.warnings.extend(leases::warnings(&status.leases));
    let history_fault = history.unreadable.as_ref().or(history.stale.as_ref().map(|(_, why)| why));
    let lesser = [history_fault, files.reboots_error.as_ref(), files.ledger_damage.as_ref()];
    status.warnings.extend(lesser.into_iter().flatten().map(|error| error.to_string()));
    let layouts = context.sources.layouts();
    status.warnings.extend_from_slice(&layouts.warnings);
    // With a card gone or moved the indexes have shifted, and that is no edit.
    if let (Ok(Some(saved)), Ok(observation), []) = (&choice, reading, &status.missing_gpus[..]) {
        status.warnings.extend(edits(&layouts, saved, observation));
    }
    status
}

/// Whether the disk that failed the last job is still full. Until it has room, any other remedy fails too.
fn still_full(context: &Context, state: &State, last_job: &JobReport) -> Option<StoreError> {
    let remedy = last_job.error.as_ref()?.details.remedy.as_ref()?;
    if state.failure.is_none() || !matches!(remedy, Remedy::MendDisk { .. }) {
        return None;
    }
    let LockOwner::Nobody(Some(_no_job)) = lock_owner(context) else { return None };
    context.store.check_choice_writable(&Choice::default()).err().filter(StoreError::is_full_disk)
}

/// Warnings of saved layouts that have been edited since: an edit alone changes no GPU.
fn edits(layouts: &LayoutList, saved: &Choice, observation: &Observation) -> Vec<String> {
    let decided: Vec<_> = observation.gpus.iter().filter_map(|gpu| Some((gpu, saved.decides(gpu)?))).collect();
    let mut warnings = Vec::new();
    for layout in layouts.layouts.iter().map(|known| &known.layout) {
        let mut own = decided.iter().filter(|(_, (name, want))| *name == layout.name && **want != Want::Keep);
        let edit = own.find_map(|(gpu, (_, want))| {
            let now = &layout.entries.iter().rfind(|entry| entry.selects(gpu))?.want.for_gpu(gpu.index);
            let mut differences = if now == *want { Vec::new() } else { plan::differences(gpu, now) };
            differences.extend((now.is_pool() != want.is_pool()).then(|| "`on-demand` has changed".to_owned()));
            let has_other_shard = now.slurm_shard() != want.slurm_shard();
            differences.extend(has_other_shard.then(|| "`slurm-shard` has changed".to_owned()));
            differences
                .extend((now.bindings() != want.bindings()).then(|| "a name or its units have changed".to_owned()));
            (!differences.is_empty()).then(|| format!("GPU {}: {}", gpu.index, differences.join("; ")))
        });
        warnings.extend(
            edit.map(|edit| format!("{:?} has been edited since it was applied ({edit}); apply it again", layout.name)),
        );
    }
    warnings
}
