//! What the schedulers' answers mean for a plan, and what `force` overrides of that.
//!
//! A scheduler that is steered has only the holders of what must go in the way. The planner has found those. One that
//! is not steered cannot be told of new devices, so it has more to object to.

use std::collections::BTreeSet;

use super::host_plan::HostPlan;
use super::target::Targets;
use crate::engine::holders::{Consulted, Holders};
use crate::model::{
    Fault, FaultKind, Gpu, Holder, Holding, Observation, ProfileName, Remedy, Settings, Want, join, mixed_shards,
};
use crate::scheduler::{Answer, Intent};
use crate::store::Choice;

/// What a plan is for.
#[derive(Clone, Copy)]
pub struct Purpose<'a> {
    pub layout: &'a str,
    /// `None` for a job that puts the GPUs back as they were.
    pub targets: Option<&'a Targets>,
    pub observation: &'a Observation,
    pub saved: &'a Choice,
    /// What would be saved.
    pub choice: Option<&'a Choice>,
}

impl<'a> Purpose<'a> {
    /// Whether a scheduler could mind. Otherwise none is asked, so that a request for what is in place costs nothing.
    pub fn concerns_schedulers(&self, host_plan: &HostPlan) -> bool {
        host_plan.disrupts() || self.new_pools().next().is_some() || self.needs_every_answer()
    }

    /// Whether even a scheduler that migd steers could veto it before its node is closed.
    pub fn needs_every_answer(&self) -> bool {
        self.newly_bound().next().is_some() || self.changes_hands() || !self.beside_shards().is_empty()
    }

    /// Whether saving the choice alone would take a device from a job that has just been given it.
    fn changes_hands(&self) -> bool {
        self.pooled_as_they_are().next().is_some() || self.new_shards().next().is_some()
    }

    /// The GPUs that join a pool of whole GPUs with MIG already off. That takes no step, so the planner finds no holder
    /// in the way, and yet the pool closes the GPU to whoever has it.
    fn pooled_as_they_are(&self) -> impl Iterator<Item = &'a Gpu> {
        let is_pooled = |choice: &Choice, gpu: &Gpu| choice.want(gpu).is_some_and(Want::is_whole_pool);
        let is_new = move |gpu: &&Gpu| self.choice.is_some_and(|it| is_pooled(it, gpu)) && !is_pooled(self.saved, gpu);
        self.observation.gpus.iter().filter(|gpu| gpu.mig.as_ref().is_none_or(|mig| !mig.enabled)).filter(is_new)
    }

    /// Each GPU whose `slurm-shard` changes, with the old size and the new.
    fn new_shards(&self) -> impl Iterator<Item = (u32, [Option<&'a ProfileName>; 2])> {
        let sizes = |gpu: &Gpu| Some([self.saved, self.choice?].map(|it| it.want(gpu).and_then(Want::slurm_shard)));
        let all = self.observation.gpus.iter().filter_map(move |gpu| Some((gpu.index, sizes(gpu)?)));
        all.filter(|(_, [old, new])| old != new)
    }

    fn gives_slurm_a_pool(&self) -> bool {
        self.new_shards().any(|(_, [_, new])| new.is_some())
    }

    /// The warning that shards are resized or taken away, which needs no step and so shows nowhere else in a plan.
    fn shard_warning(&self) -> Option<String> {
        let changes = self.new_shards().filter_map(|(gpu, [old, new])| {
            Some(format!("from {} to {} on GPU {gpu}", old?, new.map_or("none".to_owned(), ToString::to_string)))
        });
        let changes = Some(join(changes, ", ")).filter(|changes| !changes.is_empty())?;
        Some(format!("Slurm's shards change {changes}; the node is drained until its jobs have ended"))
    }

    /// The indexes of the GPUs that Slurm would get beside others that have shards.
    fn beside_shards(&self) -> Vec<u32> {
        let gpus = &self.observation.gpus;
        let Some(choice) = self.choice.filter(|it| gpus.iter().any(|gpu| it.serves_slurm(gpu))) else {
            return Vec::new();
        };
        gpus.iter().filter(|gpu| !choice.has_pool(gpu)).map(|gpu| gpu.index).collect()
    }

    /// The GPUs on which the choice binds a unit that the saved one does not.
    fn newly_bound(&self) -> impl Iterator<Item = &'a Gpu> {
        let units = |choice: &'a Choice, gpu: &Gpu| {
            let bindings = choice.want(gpu).map(Want::bindings).unwrap_or_default();
            bindings.into_iter().flat_map(|binding| &binding.units).collect::<BTreeSet<_>>()
        };
        let is_new = move |gpu: &&Gpu| self.choice.is_some_and(|it| !units(it, gpu).is_subset(&units(self.saved, gpu)));
        self.observation.gpus.iter().filter(is_new)
    }

    fn new_pools(&self) -> impl Iterator<Item = &'a Gpu> {
        let is_for_users = |choice: &Choice, gpu| choice.has_pool(gpu) && !choice.serves_slurm(gpu);
        let is_new = move |gpu: &&'a Gpu| {
            self.choice.is_some_and(|it| is_for_users(it, *gpu)) && !is_for_users(self.saved, *gpu)
        };
        self.observation.gpus.iter().filter(is_new)
    }

    fn intent(&self, host_plan: &HostPlan) -> Intent<'a> {
        let Self { layout, observation, saved, .. } = *self;
        let saved_wants = saved.wants(observation);
        let changing = host_plan.plans.iter().filter(|plan| !plan.steps.is_empty()).map(|plan| plan.address);
        let departing = changing.filter(|address| {
            self.targets.and_then(|all| all.get(address)).is_some_and(|it| saved_wants.get(address) != Some(&it.want))
        });
        Intent { layout, observation, saved, departing: departing.filter_map(|it| observation.gpu(it)).collect() }
    }
}

/// Adds the schedulers' objections to a plan, or with `force` moves them and their holders to `forced`.
pub fn add_objections(host_plan: &mut HostPlan, holders: &Holders<'_>, settings: &Settings, purpose: Purpose<'_>) {
    let (mut vetoes, mut objections) = (Vec::new(), Vec::new());
    if purpose.gives_slurm_a_pool() && !settings.slurm.enabled {
        let message = "`slurm-shard` needs the Slurm integration; set `enabled = true` under [slurm] in the settings";
        vetoes.push(Fault::new(FaultKind::Vetoed, message));
    }
    host_plan.takes_from_scheduler = purpose.changes_hands() && holders.schedulers().iter().any(|it| it.is_steered);
    host_plan.chores.extend(purpose.shard_warning());
    vetoes.extend(mixed_shards(&purpose.beside_shards()));
    for consulted in holders.schedulers() {
        let Some(answer) = &consulted.answer else { continue };
        if !consulted.is_steered {
            vetoes.extend(consulted.scheduler.veto(holders.site(settings), &purpose.intent(host_plan)));
        }
        if let Ok(answer) = answer {
            vetoes.extend(answer.unready_for_shards.clone().filter(|_| purpose.gives_slurm_a_pool()));
            let what = "the instances to which the layout binds units";
            vetoes.extend(hand_out_veto(consulted, answer, purpose.newly_bound(), what, Remedy::DropUnits));
        }
        match answer {
            Err(fault) if host_plan.disrupts() => objections.push(fault.clone()),
            Err(fault) if purpose.concerns_schedulers(host_plan) => vetoes.push(fault.clone()),
            Ok(answer) if !consulted.is_steered => {
                let what = "the leased instances of a pool";
                vetoes.extend(hand_out_veto(consulted, answer, purpose.new_pools(), what, Remedy::DropPool));
                if host_plan.disrupts() {
                    objections.extend(answer.objection.clone());
                    host_plan
                        .chores
                        .extend(answer.chore.clone().filter(|_| purpose.targets.is_some() && !host_plan.stops_all));
                    let harm = consulted.scheduler.harm_to_all(&host_plan.clients);
                    harm.into_iter().for_each(|harm| block_with_all(host_plan, answer, purpose.observation, &harm));
                }
            }
            Ok(answer) if host_plan.disrupts() || host_plan.takes_from_scheduler => {
                objections.extend(answer.refusal.clone())
            }
            _ => {}
        }
    }
    let holdings = purpose.pooled_as_they_are().flat_map(Gpu::holdings);
    holdings.filter(|it| it.holder.is_scheduled()).for_each(|it| host_plan.add_blocker(it));
    if !holders.force {
        (host_plan.veto, host_plan.objection) = (Fault::combine(&vetoes), Fault::combine(&objections));
        return;
    }
    let is_overridden = |blocker: &mut Holding| blocker.holder.is_scheduled();
    host_plan.plans.iter_mut().for_each(|plan| plan.blockers.retain_mut(|blocker| !is_overridden(blocker)));
    host_plan.forced = host_plan.blockers.extract_if(.., is_overridden).map(|blocker| blocker.to_string()).collect();
    host_plan.forced.extend(vetoes.iter().chain(&objections).map(Fault::cause));
}

/// Refuses devices that migd gives out itself, on those of `gpus` whose devices the scheduler gives out too.
fn hand_out_veto<'g>(
    consulted: &Consulted<'_>,
    answer: &Answer,
    gpus: impl Iterator<Item = &'g Gpu>,
    what: &str,
    remedy: Remedy,
) -> Option<Fault> {
    let offered: Vec<&Gpu> = gpus.filter(|gpu| answer.offered.contains(&gpu.address)).collect();
    let gpus = join(offered.iter().map(|gpu| gpu.index), ", ");
    let message = format!("{} would hand out {what} on GPU {gpus}", consulted.scheduler.name());
    let fault = offered.iter().fold(Fault::new(FaultKind::Vetoed, message), |fault, gpu| fault.on_gpu(gpu.address));
    (!offered.is_empty()).then(|| fault.advise(remedy))
}

/// Puts each holder of an answer in the way, once, whichever device it has.
fn block_with_all(host_plan: &mut HostPlan, answer: &Answer, observation: &Observation, reason: &str) {
    let mut unnamed: BTreeSet<&str> = answer.allocated.values().flatten().filter_map(Holder::name).collect();
    unnamed.retain(|name| host_plan.blockers.iter().all(|blocker| blocker.holder.name() != Some(name)));
    for holding in observation.gpus.iter().flat_map(Gpu::holdings) {
        if holding.holder.name().is_some_and(|name| unnamed.remove(name)) {
            host_plan.blockers.push(Holding { reason: Some(reason.to_owned()), ..holding });
        }
    }
}
