//! What an apply would do. It changes nothing.

use std::collections::BTreeSet;

use crate::engine::context::Context;
use crate::engine::holders::Holders;
use crate::engine::ignored;
use crate::engine::processes::{all_users, redact_holdings};
use crate::engine::reboot_terms::RebootTerms;
use crate::engine::request::host_plan::HostPlan;
use crate::engine::request::objections::{Purpose, add_objections};
use crate::engine::request::proposal::{self, Basis, Proposal};
use crate::engine::request::resolve::resolve;
use crate::engine::request::services::{Revival, Services};
use crate::engine::sources::Sources;
use crate::model::{Change, Fault, Holder, Observation, Plan, PlannedUnits, Process, Request, Settings, Viewer, join};
use crate::store::{Choice, State};

pub fn plan(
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
    let mut holders = Holders::new(context, &settings, request);
    if request.picks_a_device() && !request.hardware_only {
        holders.read(&settings, &observation);
    }
    holders.mark(&mut observation.gpus);
    let basis = Basis { sources, settings: &settings, saved: saved.as_ref(), observation: &observation };
    let mut proposal = resolve(context, basis, request, &state.value)?;
    holders.name(std::mem::take(&mut proposal.spared));

    let saved = saved.unwrap_or_default();
    let services = Services::load(context, proposal.choice.as_ref().unwrap_or(&saved), Revival::of(request))?;
    let plan_with = |holders: &Holders<'_>, observation: &mut Observation| {
        holders.mark(&mut observation.gpus);
        let permissions = proposal::permissions(request, holders);
        HostPlan::of_host(host, &proposal.targets, observation, &settings.clients, &permissions, &services)?.all_fit()
    };
    let mut host_plan = plan_with(&holders, &mut observation)?;
    if !request.hardware_only && purpose(request, &proposal, &observation, &saved).concerns_schedulers(&host_plan) {
        holders.read(&settings, &observation);
        if holders.answers().next().is_some() {
            host_plan = plan_with(&holders, &mut observation)?;
        }
        add_objections(&mut host_plan, &holders, &settings, purpose(request, &proposal, &observation, &saved));
    }

    let mut units = PlannedUnits::default();
    if request.manage_clients && host_plan.disrupts() {
        units = planned_units(context, &settings, &holders, &host_plan)?;
        proposal.warnings.extend(bystander_warning(&holders, &host_plan));
    } else if host_plan.takes_from_scheduler {
        (units.before, units.after) = steering_units(&settings, &holders);
    }
    units.stop.extend(host_plan.services.stop.iter().rev().map(|unit| unit.name.clone()));
    units.start.clone_from(&host_plan.services.start);
    if let Some(record) = context.store.maintenance().filter(|_| !units.start.is_empty() && !request.ends_maintenance())
    {
        proposal
            .warnings
            .push(format!("on the GPUs in {}, no service starts until the maintenance ends", record.terms.describe()));
    }
    proposal.warnings.extend(host_plan.warnings(&observation).into_iter().chain(holders.warnings()));
    proposal.warnings.extend(ignored::warnings(sources, host, &request.keep_running));
    redact_holdings(host, viewer, &mut host_plan.blockers);
    host_plan.plans.iter_mut().for_each(|plan| redact_holdings(host, viewer, &mut plan.blockers));
    let reboot_obstacle = RebootTerms::after_drain(&settings, request).and_then(|terms| {
        let is_client = |user: &Process| host_plan.clients.iter().any(|unit| user.unit.as_ref() == Some(&unit.name));
        let user = all_users(&mut observation).find(|user| user.pod.is_none() && !is_client(user)).cloned();
        terms.obstacle(context, &observation, user, &[])
    });
    let reset = host_plan.resetting(&observation);
    Ok(Plan {
        layout: proposal.name,
        changes: host_plan.changes(),
        saves: proposal.choice.is_some_and(|choice| !saved.is_same(&choice)),
        provisional: host_plan.plans.iter().any(|plan| plan.provisional),
        units,
        reset: reset.iter().map(|gpu| gpu.address).collect(),
        reboot_likely: reset.iter().any(|gpu| gpu.virtualized)
            || (!reset.is_empty() && host.holding_module().is_some()),
        reboot: request.reboot.unwrap_or(settings.reboot),
        reboot_obstacle,
        warnings: proposal.warnings,
        digest: host_plan.digest(),
        names: host_plan.services.names,
        blockers: host_plan.blockers,
        refusal: host_plan.veto.or(host_plan.objection),
        forced: host_plan.forced,
        gpus: host_plan.plans,
    })
}

fn purpose<'a>(
    request: &Request,
    proposal: &'a Proposal,
    observation: &'a Observation,
    saved: &'a Choice,
) -> Purpose<'a> {
    let targets = (!matches!(request.change, Change::SelfTest(_))).then_some(&proposal.targets);
    Purpose { layout: &proposal.name, targets, observation, saved, choice: proposal.choice.as_ref() }
}

fn planned_units(
    context: &Context,
    settings: &Settings,
    holders: &Holders<'_>,
    host_plan: &HostPlan,
) -> Result<PlannedUnits, Fault> {
    let (close, update) = steering_units(settings, holders);
    Ok(PlannedUnits {
        before: [close, context.host.present(&settings.clients.before)?].concat(),
        stop: host_plan.clients.iter().rev().map(|unit| unit.name.clone()).collect(),
        refresh: context.host.present(&settings.clients.refresh)?,
        start: Vec::new(),
        after: [update, context.host.present(&settings.clients.after)?].concat(),
    })
}

/// The units that close the steered schedulers' nodes, and those that update them.
fn steering_units(settings: &Settings, holders: &Holders<'_>) -> (Vec<String>, Vec<String>) {
    let steering = holders.schedulers().iter().filter_map(|it| it.scheduler.steering_units(settings));
    steering.map(|units| (units.close, units.update)).unzip()
}

/// A warning of the work that the change leaves running, and that a steered scheduler may yet make the node wait for.
fn bystander_warning(holders: &Holders<'_>, host_plan: &HostPlan) -> Option<String> {
    let steered = holders.answers().filter(|(it, _)| it.is_steered);
    let held = steered.flat_map(|(_, answer)| answer.allocated.values().flatten());
    // A job's lease has the job's name in parentheses.
    let stands_for =
        |blocker: &Holder, job: &Holder| blocker == job || blocker.to_string().contains(&format!("({job})"));
    let is_bystander = |holder: &&Holder| !host_plan.blockers.iter().any(|it| stands_for(&it.holder, holder));
    let names: BTreeSet<String> = held.filter(is_bystander).map(Holder::to_string).collect();
    (!names.is_empty()).then(|| {
        let names = join(names, ", ");
        format!("an apply does not wait for {names}, but the node may stay drained while any job has a GPU")
    })
}
