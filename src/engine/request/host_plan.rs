//! What stands between the GPUs and their targets: the steps, the units to stop, and other people's work.

use std::collections::BTreeMap;

use super::services::{ServicePlan, Services};
use super::stops::{dependent_work, running_clients, without_bound};
use super::target::{Targets, present};
use crate::engine::processes::{ends_with, open_handles, user_lists};
use crate::host::{Host, RunningUnit};
use crate::model::{
    ClientSettings, Fault, Gpu, GpuPlan, GpuRef, Holder, Holding, Observation, PciAddress, Process, Step, Want, digest,
};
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
    pub services: ServicePlan,
    /// Whether it stops every client with no change to a GPU, as maintenance does.
    pub stops_all: bool,
    /// Whether it takes GPUs or shards from a steered scheduler, which may need no step.
    pub takes_from_scheduler: bool,
    /// The holders in the way, less the processes that stopping the clients ends.
    pub blockers: Vec<Holding>,
    /// A scheduler's refusal that no drain would lift.
    pub veto: Option<Fault>,
    /// A scheduler's refusal that counts once the `before` units have run.
    pub objection: Option<Fault>,
    /// What the change means for a scheduler, or leaves to do in one that is not steered.
    pub chores: Vec<String>,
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

    /// The plans with the units that they call for stopping, and with every holder in the way.
    pub fn of_host(
        host: &dyn Host,
        targets: &Targets,
        observation: &Observation,
        settings: &ClientSettings,
        permissions: &Permissions,
        services: &Services<'_>,
    ) -> Result<Self, Fault> {
        let observation = services.as_holders(observation, targets);
        let (mut host_plan, mut remaining) = (Self::of_gpus(targets, &observation), observation.clone());
        let mut work = Vec::new();
        if permissions.manage_clients && host_plan.disrupts() {
            let mut patterns = settings.stop.clone();
            if host_plan.plans.iter().any(GpuPlan::changes_mode) {
                patterns.extend_from_slice(&settings.stop_for_mode);
            }
            patterns.retain(|pattern| !permissions.keep_running.contains(pattern));
            let patterns = without_bound(host, patterns, services.bound_units())?;
            let clients = running_clients(host, &patterns, permissions)?;
            work = dependent_work(host, &clients, settings, &observation);
            let is_at_work = |unit: &&RunningUnit| work.iter().any(|(name, _)| *name == unit.name);
            let stoppable: Vec<_> = clients.iter().filter(|unit| !is_at_work(unit)).cloned().collect();
            for users in remaining.gpus.iter_mut().flat_map(user_lists) {
                users.retain(|user| !ends_with(&stoppable, user));
            }
            if remaining != observation {
                host_plan = Self::of_gpus(targets, &remaining);
            }
            host_plan.client_patterns = patterns;
            host_plan.clients = clients;
        }
        host_plan.services = services.plan(&remaining, targets, &host_plan.plans)?;
        let may_stop = |unit: &&String| permissions.manage_clients && !permissions.keep_running.contains(unit);
        let leaving: Vec<String> = host_plan.services.leaving.keys().filter(may_stop).cloned().collect();
        if !leaving.is_empty() {
            host_plan.services.stop = running_clients(host, &leaving, permissions)?;
            work.extend(dependent_work(host, &host_plan.services.stop, settings, &observation));
            host_plan.clients.retain(|client| host_plan.services.stop.iter().all(|unit| unit.name != client.name));
        }
        if !permissions.manage_clients {
            host_plan.services.start.clear();
        }
        work.into_iter().filter(|(unit, _)| !leaving.contains(unit)).for_each(|(_, it)| host_plan.add_blocker(it));
        host_plan.add_other_blockers(host, targets, &remaining, services);
        Ok(host_plan)
    }

    /// The plans once the units have stopped, so that whatever is left on a device is in the way.
    pub fn of_stopped_host(
        host: &dyn Host,
        targets: &Targets,
        observation: &Observation,
        services: &Services<'_>,
    ) -> Result<Self, Fault> {
        let observation = services.as_holders(observation, targets);
        let mut host_plan = Self::of_gpus(targets, &observation);
        host_plan.services = services.plan(&observation, targets, &host_plan.plans)?;
        host_plan.add_other_blockers(host, targets, &observation, services);
        Ok(host_plan)
    }

    /// The clients and the services that it stops.
    pub fn stopping(&self) -> impl Iterator<Item = &RunningUnit> {
        self.services.stop.iter().chain(&self.clients)
    }

    /// Adds the blockers that the planner does not know: a service that may not be stopped, the work on an instance
    /// that a service would get, and a process that blocks a reset merely by having the GPU open.
    fn add_other_blockers(
        &mut self,
        host: &dyn Host,
        targets: &Targets,
        observation: &Observation,
        services: &Services<'_>,
    ) {
        let is_stopped = |unit: &String| self.services.stop.iter().any(|stopped| stopped.name == *unit);
        let unstoppable =
            self.services.leaving.iter().filter(|(unit, _)| !is_stopped(unit)).filter_map(|(unit, place)| {
                let gpu = observation.gpu(place.map(|(address, _)| address).or(targets.keys().next().copied())?)?;
                Some(gpu.holding(None, Holder::Service(unit.clone())))
            });
        // A container may belong to a service that stops. The look after the stop settles that.
        let may_end = |process: &Process| {
            self.stopping().any(|unit| unit.stop_ends(process))
                || (process.is_plain_container() && !self.services.stop.is_empty())
        };
        let held = services
            .displaced(observation, targets, &self.plans)
            .into_iter()
            .chain(open_handles(host, &self.resetting(observation)));
        let blockers: Vec<Holding> =
            unstoppable.chain(held.filter(|it| !it.holder.process().is_some_and(may_end))).collect();
        blockers.into_iter().for_each(|blocker| self.add_blocker(blocker));
    }

    /// Adds a blocker, unless its holder is already in the way on that GPU.
    pub fn add_blocker(&mut self, new: Holding) {
        let identity =
            |it: &Holding| (it.address, it.holder.process().map(|it| it.pid), it.holder.name().map(str::to_owned));
        if self.blockers.iter().all(|other| identity(other) != identity(&new)) {
            self.blockers.push(new);
        }
    }

    /// Whether any GPU has a step or a blocker. A lease of a whole GPU blocks the end of its pool, which takes no step.
    pub fn changes(&self) -> bool {
        self.plans.iter().any(|plan| !plan.steps.is_empty() || !plan.blockers.is_empty())
    }

    /// Whether a client would notice. Cancelling a pending mode is the one change that none does.
    pub fn disrupts(&self) -> bool {
        let disrupts = |plan: &GpuPlan| plan.steps.iter().any(|step| !matches!(step, Step::SetMode { .. }));
        self.stops_all || self.plans.iter().any(|plan| plan.changes_mode() || disrupts(plan))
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
        let hardware = (steps, &self.provisional_wants);
        let renamed: Vec<&String> = self.services.withdrawn().collect();
        if renamed.is_empty() { digest(&hardware) } else { digest(&(hardware, renamed)) }
    }

    /// What may yet go wrong, such as a split that the driver may refuse.
    pub fn warnings(&self, observation: &Observation) -> Vec<String> {
        let of_gpus = self.plans.iter().filter_map(|own| Some(plan::warnings(observation.gpu(own.address)?, own)));
        of_gpus.flatten().chain(self.services.warnings.clone()).chain(self.chores.clone()).collect()
    }
}
