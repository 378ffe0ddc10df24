//! What an apply would do. It changes nothing.

use super::slurm;
use crate::engine::context::Context;
use crate::engine::ignored;
use crate::engine::processes::{add_allocations, redact};
use crate::engine::request::host_plan::HostPlan;
use crate::engine::request::proposal::{self, Basis};
use crate::engine::request::resolve::resolve;
use crate::engine::sources::Sources;
use crate::model::{Fault, Observation, Plan, PlannedUnits, Request, SLURMD_UNIT, SlurmAnswer, SlurmQuestion, Viewer};
use crate::store::State;

pub fn plan(
    context: &Context,
    sources: &dyn Sources,
    request: &Request,
    observation: &Observation,
    viewer: &Viewer,
) -> Result<Plan, Fault> {
    let mut plan = plan_without_slurm(context, sources, request, observation, viewer)?;
    if !(plan.changes && request.manage_clients && sources.settings()?.slurm.enabled) {
        return Ok(plan);
    }
    match slurm::read(context) {
        Ok(SlurmAnswer { allocated, has_jobs, warnings, .. }) => {
            let mut request = request.clone();
            request.allocated.extend(allocated.clone());
            request.keep_running.extend(has_jobs.then(|| SLURMD_UNIT.to_owned()));
            plan = plan_without_slurm(context, sources, &request, observation, viewer)?;
            plan.warnings.extend(warnings.into_iter().chain(slurm::bystander_warning(&allocated, &plan.blockers)));
        }
        Err(fault) => plan.warnings.push(format!("an apply would be refused now: {fault}")),
    }
    plan.units.before.insert(0, SlurmQuestion::Drain.unit());
    plan.units.after.insert(0, SlurmQuestion::Update.unit());
    Ok(plan)
}

fn plan_without_slurm(
    context: &Context,
    sources: &dyn Sources,
    request: &Request,
    observation: &Observation,
    viewer: &Viewer,
) -> Result<Plan, Fault> {
    let host = &*context.host;
    let settings = sources.settings()?;
    ignored::check_keep_running(host, &settings.clients, &request.keep_running)?;
    let saved = context.store.choice()?;
    let state = context.store.load::<State>();
    if let Some(error) = state.unreadable {
        return Err(error.into());
    }
    let mut observation = observation.clone();
    observation.gpus.iter_mut().for_each(|gpu| add_allocations(gpu, &request.allocated));
    let basis = Basis { sources, settings: &settings, saved: saved.as_ref(), observation: &observation };
    let mut proposal = resolve(basis, request, &context.store, &state.value)?;
    observation.gpus.iter_mut().for_each(|gpu| add_allocations(gpu, &proposal.spared));
    let permissions = proposal::permissions(request);
    let mut host_plan =
        HostPlan::of_host(host, &proposal.targets, &observation, &settings.clients, &permissions)?.all_fit()?;

    let mut units = PlannedUnits::default();
    if request.manage_clients && host_plan.disrupts() {
        units = PlannedUnits {
            before: host.present(&settings.clients.before)?,
            stop: host_plan.clients.iter().rev().map(|unit| unit.name.clone()).collect(),
            refresh: host.present(&settings.clients.refresh)?,
            after: host.present(&settings.clients.after)?,
        };
    }
    proposal.warnings.extend(host_plan.warnings(host, &observation));
    proposal.warnings.extend(ignored::warnings(sources, host, &request.keep_running));
    let blockers = host_plan.plans.iter_mut().flat_map(|plan| &mut plan.blockers).chain(&mut host_plan.blockers);
    redact(host, viewer, blockers.map(|blocker| &mut blocker.process));
    let reset = host_plan.resetting(&observation);
    Ok(Plan {
        layout: proposal.name,
        changes: host_plan.changes(),
        saves: proposal.choice.is_some_and(|choice| !saved.unwrap_or_default().is_same(&choice)),
        provisional: host_plan.plans.iter().any(|plan| plan.provisional),
        units,
        reset: reset.iter().map(|gpu| gpu.address).collect(),
        reboot_likely: reset.iter().any(|gpu| gpu.virtualized)
            || (!reset.is_empty() && host.holding_module().is_some()),
        reboot: request.reboot.unwrap_or(settings.reboot),
        warnings: proposal.warnings,
        digest: host_plan.digest(),
        blockers: host_plan.blockers,
        gpus: host_plan.plans,
    })
}
