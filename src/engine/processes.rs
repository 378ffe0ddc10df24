//! The processes on the GPUs: describes them, finds those that block a change, and hides those that a viewer may not
//! see.

use std::collections::{BTreeMap, BTreeSet};

use crate::host::accounts::FIRST_PERSON;
use crate::host::{Host, RunningUnit};
use crate::model::{Fault, FaultKind, Gpu, Holder, HolderKind, Holding, Observation, Process, Remedy, Viewer, join};

/// The commands of daemons that keep a GPU open, but close it when the driver asks. The kernel cuts a command's name to
/// 15 bytes.
const COOPERATIVE: [&str; 2] = ["nvidia-persiste", FABRIC_MANAGER];
const FABRIC_MANAGER: &str = "nv-fabricmanage";
/// The commands of the GPU Operator's pods.
const OPERATOR_COMMANDS: [&str; 4] = ["nvidia-device-p", "gpu-feature-dis", "dcgm-exporter", "nv-hostengine"];

/// The start of a blocker's reason, where its device stays and would go to a service.
pub const GIVEN_TO_SERVICE: &str = "the layout would give that device to the units of";

/// The lists of processes of a GPU and of each of its MIG devices.
pub fn user_lists(gpu: &mut Gpu) -> impl Iterator<Item = &mut Vec<Process>> {
    gpu.device_holders().map(|device| device.users)
}

pub fn all_users(observation: &mut Observation) -> impl Iterator<Item = &mut Process> {
    observation.gpus.iter_mut().flat_map(user_lists).flatten()
}

/// Fills in what the host knows of each PID.
pub fn describe_users(host: &dyn Host, gpu: &mut Gpu) {
    user_lists(gpu).flatten().for_each(|user| *user = host.describe(user.pid));
}

/// Fills in the name of each process's account. It may block on the network, so hold no lock meanwhile.
pub fn name_owners(host: &dyn Host, observation: &mut Observation) {
    let mut names = BTreeMap::new();
    for process in all_users(observation) {
        process.user = process.uid.and_then(|uid| names.entry(uid).or_insert_with(|| host.user_name(uid)).clone());
    }
}

/// The processes that have these GPUs open and will not let go by themselves. Monitors have no compute context, so
/// the driver's lists leave them out.
pub fn open_handles(host: &dyn Host, gpus: &[&Gpu]) -> Vec<Holding> {
    let open = if gpus.is_empty() { Vec::new() } else { host.open_nodes() };
    let mut found = Vec::new();
    for gpu in gpus {
        let processes = open.iter().filter(|open| Some(open.minor) == gpu.minor).map(|open| host.describe(open.pid));
        let holding = |process| gpu.holding(None, Holder::Process(process));
        found.extend(processes.filter(|process| !is_daemon(process, &COOPERATIVE)).map(holding));
    }
    found
}

pub fn fabric_manager_runs(host: &dyn Host) -> bool {
    host.open_nodes().iter().any(|open| is_daemon(&host.describe(open.pid), &[FABRIC_MANAGER]))
}

/// Whether a process is one of these daemons of NVIDIA's. Anyone can take their names, so it must also have a system
/// account or run in a unit of NVIDIA's.
fn is_daemon(process: &Process, commands: &[&str]) -> bool {
    let has_system_account = process.uid.is_some_and(|uid| uid < FIRST_PERSON);
    let has_nvidias_unit = process.unit.as_deref().is_some_and(|unit| unit.starts_with("nvidia-"));
    runs_one_of(process, commands) && (has_system_account || has_nvidias_unit)
}

/// Whether stopping these units ends the process.
pub fn ends_with(units: &[RunningUnit], process: &Process) -> bool {
    units.iter().any(|unit| unit.stop_ends(process))
}

pub fn runs_one_of(process: &Process, commands: &[&str]) -> bool {
    process.command.as_deref().is_some_and(|command| commands.iter().any(|name| command.starts_with(name)))
}

/// Removes all but the PID from each process that `/proc` would hide from `viewer`. Says whether any was hidden.
pub fn redact<'a>(host: &dyn Host, viewer: &Viewer, processes: impl IntoIterator<Item = &'a mut Process>) -> bool {
    let processes: Vec<&mut Process> = processes.into_iter().collect();
    if *viewer == Viewer::Root || processes.is_empty() {
        return false;
    }
    let hidden: BTreeSet<u32> = host.hidden_from(viewer, processes.iter().map(|process| process.pid).collect());
    for process in processes.into_iter().filter(|process| hidden.contains(&process.pid)) {
        *process = Process::new(process.pid);
    }
    !hidden.is_empty()
}

/// The same for holdings. The reason goes with a hidden process, because it names the process's unit.
pub fn redact_holdings(host: &dyn Host, viewer: &Viewer, holdings: &mut [Holding]) {
    redact(host, viewer, holdings.iter_mut().filter_map(|holding| holding.holder.process_mut()));
    let is_hidden = |holding: &&mut Holding| holding.holder.process().is_some_and(|it| *it == Process::new(it.pid));
    let reasons = holdings.iter_mut().filter(is_hidden).flat_map(|holding| &mut holding.reason);
    for reason in reasons.filter(|reason| !reason.starts_with(GIVEN_TO_SERVICE)) {
        "its unit would stop with a client".clone_into(reason);
    }
}

/// Blockers as a job's report may hold them. Every user can read that, so under `hidepid` only the journal names them.
pub fn for_report(host: &dyn Host, blockers: &[Holding]) -> Vec<Holding> {
    let mut shown = blockers.to_vec();
    redact_holdings(host, &Viewer::Anyone, &mut shown);
    shown
}

/// Names the holders in a job's way, with no next step.
pub fn held_by(host: &dyn Host, blockers: &[Holding]) -> Fault {
    let shown = for_report(host, blockers);
    let fault = Fault::new(FaultKind::InUse, format!("in use by:\n  {}", join(&shown, "\n  ")));
    let mut fault = blockers.iter().fold(fault, |fault, blocker| fault.on_gpu(blocker.address));
    if shown != blockers {
        tracing::info!("in use by {}", join(blockers, "; "));
        fault = fault.and("/proc hides other users' processes here, so only migd's journal names them");
    }
    fault
}

/// The fault of a job that these holders are in the way of.
pub fn in_use(host: &dyn Host, blockers: &[Holding], layout: &str) -> Fault {
    let is_operators = |process: &Process| process.pod.is_some() && runs_one_of(process, &OPERATOR_COMMANDS);
    let remedy = remedy(blockers, layout);
    let fault = held_by(host, blockers).and(&remedy).with_remedy(remedy.clone());
    if remedy == Remedy::AwaitIdle
        && for_report(host, blockers).iter().filter_map(|blocker| blocker.holder.process()).any(is_operators)
    {
        return fault
            .and("the GPU Operator's pods hold the GPU")
            .advise(Remedy::UseNodeAgent { layout: layout.to_owned() });
    }
    fault
}

/// The next step for these blockers. A lease, a pod or a job comes before the processes that it may own.
fn remedy(blockers: &[Holding], layout: &str) -> Remedy {
    let lease =
        |blocker: &Holding| if let Holder::Lease { id, is_for_job: false, .. } = blocker.holder { id } else { None };
    let leases: Vec<u64> = blockers.iter().filter(|blocker| blocker.reason.is_none()).filter_map(lease).collect();
    let has = |kind| blockers.iter().any(|blocker| blocker.holder.kind() == kind);
    if !leases.is_empty() {
        Remedy::Release { leases }
    } else if has(HolderKind::Pod) {
        Remedy::DrainPods { layout: layout.to_owned() }
    } else if blockers.iter().any(|blocker| blocker.holder.is_of_slurm_job()) {
        Remedy::AwaitSlurmJobs
    } else if blockers.iter().any(|blocker| blocker.reason.as_ref().is_some_and(|it| it.starts_with(GIVEN_TO_SERVICE)))
    {
        Remedy::FreeInstance
    } else if blockers.iter().any(|blocker| blocker.reason.is_some()) {
        Remedy::LoosenDependency
    } else if has(HolderKind::Service) {
        Remedy::StopServices
    } else {
        Remedy::AwaitIdle
    }
}
