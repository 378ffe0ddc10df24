//! What stands between the GPUs and their targets: the steps, the clients to stop, and other people's work.

use std::collections::BTreeMap;

use super::converge::{Targets, label};
use super::{Engine, join};
use crate::host::RunningUnit;
use crate::model::{Blocker, Fault, FaultKind, Gpu, GpuPlan, Observation, PciAddress, Process, Settings, Step, Want};
use crate::plan;

/// These keep a GPU open but let go for a reset. The kernel cuts a command to 15 bytes.
const COOPERATIVE: [&str; 2] = ["nvidia-persiste", "nv-fabricmanage"];
const OPERATOR_PODS: [&str; 4] = ["nvidia-device-p", "gpu-feature-dis", "dcgm-exporter", "nv-hostengine"];

#[derive(Default)]
pub struct Survey {
    pub plans: Vec<GpuPlan>,
    /// GPUs for which there is no plan.
    pub misfits: BTreeMap<PciAddress, Fault>,
    pub provisional_wants: Vec<Want>,
    /// The running clients that the plans call for stopping.
    pub units: Vec<RunningUnit>,
    /// Processes in the way that stopping those will not end.
    pub blockers: Vec<Blocker>,
}

impl Survey {
    pub fn changes(&self) -> bool {
        self.plans.iter().any(|plan| !plan.steps.is_empty())
    }

    pub fn disrupts(&self) -> bool {
        self.plans.iter().any(disrupts)
    }

    /// The GPUs whose change of mode takes a reset.
    pub fn resetting<'o>(&self, observation: &'o Observation) -> Vec<&'o Gpu> {
        let changing = self.plans.iter().filter(|plan| plan.changes_mode());
        changing.filter_map(|plan| observation.gpu(plan.address)).filter(|gpu| gpu.mode_needs_reset()).collect()
    }

    pub fn all_fit(self) -> Result<Self, Fault> {
        self.misfits.values().next().cloned().map_or(Ok(self), Err)
    }
}

/// Cancelling a pending mode is the one change that no client notices.
fn disrupts(plan: &GpuPlan) -> bool {
    plan.changes_mode() || plan.steps.iter().any(|step| !matches!(step, Step::SetMode { .. }))
}

impl Engine {
    pub(super) fn survey(
        &self,
        targets: &Targets,
        observation: &Observation,
        settings: &Settings,
        manage_clients: bool,
    ) -> Result<Survey, Fault> {
        let mut survey = plan_all(targets, observation);
        if manage_clients && survey.disrupts() {
            let mut patterns = settings.clients.stop.clone();
            if survey.plans.iter().any(GpuPlan::changes_mode) {
                patterns.extend_from_slice(&settings.clients.stop_for_mode);
            }
            let units = self.host.running(&patterns)?;
            let mut remaining = observation.clone();
            user_lists(&mut remaining).for_each(|users| users.retain(|user| !ends_with(&units, user)));
            if remaining != *observation {
                survey = plan_all(targets, &remaining);
            }
            survey.units = units;
        }

        survey.blockers = survey.plans.iter().flat_map(|plan| plan.blockers.clone()).collect();
        for holder in self.holders(&survey.resetting(observation)) {
            let is_listed =
                |other: &Blocker| other.address == holder.address && other.process.pid == holder.process.pid;
            if !is_cooperative(&holder.process)
                && !ends_with(&survey.units, &holder.process)
                && !survey.blockers.iter().any(is_listed)
            {
                survey.blockers.push(holder);
            }
        }
        Ok(survey)
    }

    /// Monitors have no compute context, so the driver's lists leave them out.
    pub(super) fn holders(&self, gpus: &[&Gpu]) -> Vec<Blocker> {
        if gpus.is_empty() {
            return Vec::new();
        }
        let holders = self.host.holders();
        let of_gpu = |gpu: &&Gpu| -> Vec<Blocker> {
            let own = holders.iter().filter(|holder| Some(holder.minor) == gpu.minor);
            own.map(|holder| Blocker {
                gpu: gpu.index,
                address: gpu.address,
                instance: None,
                process: self.host.describe(holder.pid),
            })
            .collect()
        };
        gpus.iter().flat_map(of_gpu).collect()
    }

    /// Adds to the driver's bare "in use" whatever can be seen to hold the GPUs.
    pub(super) fn explain_in_use(
        &self,
        mut fault: Fault,
        gpus: &[&Gpu],
        for_reset: bool,
        layout: &str,
    ) -> (Fault, Vec<Blocker>) {
        let holders = self.holders(gpus);
        if !holders.is_empty() {
            fault.message += &format!("\n{}", in_use(&holders, layout));
        }
        let unload = "stop what draws on the GPU, run `modprobe -r nvidia_drm`, and apply again";
        if for_reset && self.host.has_nvidia_drm() {
            fault.message += &format!("\nthe nvidia_drm module is loaded, and it blocks a reset: {unload}");
        } else if for_reset && holders.iter().all(|holder| is_cooperative(&holder.process)) {
            fault.message +=
                &format!("\nthe nvidia_drm module blocks a reset with no process to show; if it is loaded, {unload}");
        }
        (fault, holders)
    }

    pub(super) fn name_users(&self, observation: &mut Observation) {
        user_lists(observation).flatten().for_each(|user| *user = self.host.describe(user.pid));
    }
}

fn plan_all(targets: &Targets, observation: &Observation) -> Survey {
    let mut survey = Survey::default();
    for (address, target) in targets {
        match present(observation, *address).and_then(|gpu| plan::plan_gpu(gpu, &target.want, &target.hints)) {
            Ok(plan) => {
                survey.provisional_wants.extend(plan.provisional.then(|| target.want.clone()));
                survey.plans.push(plan);
            }
            Err(fault) => _ = survey.misfits.insert(*address, fault),
        }
    }
    survey
}

pub fn present(observation: &Observation, address: PciAddress) -> Result<&Gpu, Fault> {
    observation.gpu(address).ok_or_else(|| {
        let lost = observation.lost.iter().find(|lost| lost.address.is_none_or(|own| own == address));
        let cause = lost.map_or("the driver no longer lists it; look for Xid errors in `dmesg`", |lost| &lost.error);
        Fault::new(FaultKind::Driver, format!("{}: {cause}", label(observation, address)))
    })
}

pub fn user_lists(observation: &mut Observation) -> impl Iterator<Item = &mut Vec<Process>> {
    observation.gpus.iter_mut().flat_map(|gpu| {
        let computes = gpu.mig.iter_mut().flat_map(|mig| &mut mig.instances).flat_map(|instance| &mut instance.compute);
        std::iter::once(&mut gpu.users).chain(computes.map(|compute| &mut compute.users))
    })
}

pub fn ends_with(units: &[RunningUnit], process: &Process) -> bool {
    units.iter().any(|unit| unit.stop_ends(process))
}

pub fn is_cooperative(process: &Process) -> bool {
    process.command.as_deref().is_some_and(|command| COOPERATIVE.iter().any(|name| command.starts_with(name)))
}

pub fn in_use(blockers: &[Blocker], layout: &str) -> Fault {
    let mut message = format!(
        "in use by:\n  {}\nlet these end (`--wait-idle` waits for that), or list their units under [clients]",
        join(blockers, "\n  ")
    );
    let is_operator_pod = |Blocker { process, .. }: &Blocker| {
        let command = process.command.as_deref().unwrap_or_default();
        process.pod.is_some() && OPERATOR_PODS.iter().any(|name| command.starts_with(name))
    };
    if blockers.iter().any(is_operator_pod) {
        // Users paste this, so only a name that is safe in a shell and valid as a label goes in.
        let is_label = layout.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        let layout = if is_label && !layout.is_empty() { layout } else { "<layout>" };
        message += &format!(
            "\nthe GPU Operator's pods hold the GPU; have mig-node-agent pause them:\n  \
             kubectl label node <node> nvidia.com/mig.config={layout} --overwrite"
        );
    }
    Fault::new(FaultKind::InUse, message)
}

/// The observation with a user on each device that a scheduler has given away.
pub fn with_allocations(observation: &Observation, request: &crate::model::Request) -> Observation {
    let mut observation = observation.clone();
    let user = |uuid: &str| Some(Process { holder: Some(request.allocated.get(uuid)?.clone()), ..Process::default() });
    for gpu in &mut observation.gpus {
        gpu.users.extend(user(&gpu.uuid));
        for compute in gpu.mig.iter_mut().flat_map(|mig| &mut mig.instances).flat_map(|instance| &mut instance.compute)
        {
            compute.users.extend(compute.uuid.as_deref().and_then(user));
        }
    }
    observation
}
