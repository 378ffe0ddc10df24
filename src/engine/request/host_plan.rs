//! What stands between the GPUs and their targets: the steps, the clients to stop, and other people's work.

use std::collections::BTreeMap;

use super::stops::{dependent_work, running_clients};
use super::target::{Targets, present};
use crate::engine::processes::{ends_with, open_handles, user_lists};
use crate::host::{Host, RunningUnit};
use crate::model::{ClientSettings, Fault, Gpu, GpuPlan, GpuRef, Holding, Observation, PciAddress, Step, Want, digest};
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
    /// The holders in the way, less the processes that stopping the clients ends.
    pub blockers: Vec<Holding>,
    /// A scheduler's refusal that no drain would lift.
    pub veto: Option<Fault>,
    /// A scheduler's refusal that counts once the `before` units have run.
    pub objection: Option<Fault>,
    /// What `force` overrides.
    pub forced: Vec<String>,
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

    /// The plans with the clients that they call for stopping, and with every holder in the way.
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
            let (at_work, work): (Vec<String>, Vec<Holding>) =
                dependent_work(host, &clients, settings, observation).into_iter().unzip();
            let stoppable: Vec<_> = clients.iter().filter(|unit| !at_work.contains(&unit.name)).cloned().collect();
            let mut remaining = observation.clone();
            for users in remaining.gpus.iter_mut().flat_map(user_lists) {
                users.retain(|user| !ends_with(&stoppable, user));
            }
            if remaining != *observation {
                host_plan = Self::of_gpus(targets, &remaining);
            }
            work.into_iter().for_each(|holding| host_plan.add_blocker(holding));
            host_plan.client_patterns = patterns;
            host_plan.clients = clients;
        }
        host_plan.add_open_handles(host, observation);
        Ok(host_plan)
    }

    /// Adds the processes that would block a reset merely by having the GPU open.
    pub fn add_open_handles(&mut self, host: &dyn Host, observation: &Observation) {
        for holding in open_handles(host, &self.resetting(observation)) {
            if !holding.holder.process().is_some_and(|process| ends_with(&self.clients, process)) {
                self.add_blocker(holding);
            }
        }
    }

    /// Adds a blocker, unless its holder is already in the way on that GPU.
    fn add_blocker(&mut self, new: Holding) {
        let identity =
            |it: &Holding| (it.address, it.holder.process().map(|it| it.pid), it.holder.name().map(str::to_owned));
        if self.blockers.iter().all(|other| identity(other) != identity(&new)) {
            self.blockers.push(new);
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

    /// What may yet go wrong, such as a split that the driver may refuse.
    pub fn warnings(&self, observation: &Observation) -> Vec<String> {
        self.plans.iter().filter_map(|own| Some(plan::warnings(observation.gpu(own.address)?, own))).flatten().collect()
    }
}
