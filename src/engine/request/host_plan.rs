//! What stands between the GPUs and their targets: the steps, the clients to stop, and other people's work.

use std::collections::BTreeMap;

use super::target::{Targets, present};
use crate::engine::processes::{ends_with, holders, user_lists};
use crate::host::{Host, RunningUnit};
use crate::model::{Blocker, ClientSettings, Fault, Gpu, GpuPlan, GpuRef, Observation, PciAddress, Step, Want, digest};
use crate::plan;
use crate::store::Permissions;

/// The plans for some targets, and what carrying them out would take.
#[derive(Default)]
pub struct HostPlan {
    pub plans: Vec<GpuPlan>,
    /// GPUs for which there is no plan.
    pub misfits: BTreeMap<PciAddress, Fault>,
    /// The names and patterns of the clients that must be down. Empty if none has to be.
    pub client_patterns: Vec<String>,
    /// Those that run.
    pub clients: Vec<RunningUnit>,
    /// Processes in the way that stopping those will not end.
    pub blockers: Vec<Blocker>,
    provisional_wants: Vec<Want>,
}

impl HostPlan {
    /// The plans alone, as if there were no clients.
    pub fn of_gpus(targets: &Targets, observation: &Observation) -> Self {
        let mut host_plan = Self::default();
        for (address, target) in targets {
            match present(observation, *address).and_then(|gpu| target.plan(gpu)) {
                Ok(plan) => {
                    host_plan.provisional_wants.extend(plan.provisional.then(|| target.want.clone()));
                    host_plan.blockers.extend_from_slice(&plan.blockers);
                    host_plan.plans.push(plan);
                }
                Err(fault) => _ = host_plan.misfits.insert(*address, fault),
            }
        }
        host_plan
    }

    /// The plans with the clients that they call for stopping, and with every process in the way.
    pub fn of_host(
        host: &dyn Host,
        targets: &Targets,
        observation: &Observation,
        settings: &ClientSettings,
        permissions: &Permissions,
    ) -> Result<Self, Fault> {
        let mut host_plan = Self::of_gpus(targets, observation);
        if permissions.manage_clients && host_plan.disrupts() {
            let mut patterns = settings.stop.clone();
            if host_plan.plans.iter().any(GpuPlan::changes_mode) {
                patterns.extend_from_slice(&settings.stop_for_mode);
            }
            patterns.retain(|pattern| !permissions.keep_running.contains(pattern));
            let clients = running_clients(host, &patterns, permissions)?;
            let mut remaining = observation.clone();
            for (_, users) in remaining.gpus.iter_mut().flat_map(user_lists) {
                users.retain(|user| !ends_with(&clients, user));
            }
            if remaining != *observation {
                host_plan = Self::of_gpus(targets, &remaining);
            }
            host_plan.client_patterns = patterns;
            host_plan.clients = clients;
        }
        host_plan.add_holders(host, observation);
        Ok(host_plan)
    }

    /// Adds the processes that would block a reset merely by having the GPU open.
    pub fn add_holders(&mut self, host: &dyn Host, observation: &Observation) {
        for holder in holders(host, &self.resetting(observation)) {
            let is_listed =
                |other: &Blocker| other.address == holder.address && other.process.pid == holder.process.pid;
            if !ends_with(&self.clients, &holder.process) && !self.blockers.iter().any(is_listed) {
                self.blockers.push(holder);
            }
        }
    }

    pub fn changes(&self) -> bool {
        self.plans.iter().any(|plan| !plan.steps.is_empty())
    }

    /// Whether a client would notice. Cancelling a pending mode is the one change that none does.
    pub fn disrupts(&self) -> bool {
        let disrupts = |plan: &GpuPlan| plan.steps.iter().any(|step| !matches!(step, Step::SetMode { .. }));
        self.plans.iter().any(|plan| plan.changes_mode() || disrupts(plan))
    }

    /// The GPUs whose change of mode takes a reset.
    pub fn resetting<'o>(&self, observation: &'o Observation) -> Vec<&'o Gpu> {
        let changing = self.plans.iter().filter(|plan| plan.changes_mode());
        changing.filter_map(|plan| observation.gpu(plan.address)).filter(|gpu| gpu.mode_needs_reset()).collect()
    }

    /// Itself if every GPU has a plan, and otherwise the first misfit.
    pub fn all_fit(self) -> Result<Self, Fault> {
        self.misfits.values().next().cloned().map_or(Ok(self), Err)
    }

    /// A name for the changes alone, so that work which starts elsewhere on the host does not spoil it.
    pub fn digest(&self) -> String {
        let changing = self.plans.iter().filter(|plan| !plan.steps.is_empty());
        let steps: Vec<(GpuRef, &[Step])> =
            changing.map(|plan| (GpuRef::Address(plan.address), &plan.steps[..])).collect();
        // A provisional plan has no instance steps yet, so what it is for counts too.
        digest(&(steps, &self.provisional_wants))
    }

    /// What may yet go wrong: a split that the driver may refuse, or a restart of kubelet under running pods.
    pub fn warnings(&self, host: &dyn Host, observation: &Observation) -> Vec<String> {
        let doubts = self.plans.iter().filter_map(|own| Some(plan::warnings(observation.gpu(own.address)?, own)));
        doubts.flatten().chain(self.pod_warning(host)).collect()
    }

    fn pod_warning(&self, host: &dyn Host) -> Option<String> {
        let stops_kubelet = self.clients.iter().any(|unit| unit.name == "kubelet.service");
        (stops_kubelet && host.runs_pods()).then(|| {
            "this restarts kubelet, which admits its pods again: one whose devices it cannot find at that moment \
             fails, on any GPU. To spare them, drain the node first, or apply through mig-node-agent"
                .to_owned()
        })
    }
}

/// The running units that `patterns` reach, less those that the job has to leave running.
pub fn running_clients(
    host: &dyn Host,
    patterns: &[String],
    permissions: &Permissions,
) -> Result<Vec<RunningUnit>, Fault> {
    let mut units = host.running(patterns)?;
    units.retain(|unit| !permissions.keep_running.contains(&unit.name));
    Ok(units)
}
