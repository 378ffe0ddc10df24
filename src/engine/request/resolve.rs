//! Picks the proposal for each kind of request. An apply and its preview share this, so they cannot differ.

use super::add_remove::{for_add, for_remove, for_resize};
use super::name_rules;
use super::parked::{loss_warning, remainder};
use super::proposal::{Basis, Proposal, for_name, for_saved};
use super::selftest_targets;
use super::undo::for_undo;
use crate::engine::context::Context;
use crate::model::{Change, Fault, FaultKind, Request, SmallChange};
use crate::store::State;

/// The proposal of an operator's request. It takes its GPUs from a parked job, whose other GPUs go on waiting.
pub fn resolve(context: &Context, basis: Basis<'_>, request: &Request, state: &State) -> Result<Proposal, Fault> {
    let mut proposal = match &request.change {
        Change::SelfTest(options) => {
            let targets = selftest_targets::stand_ins(basis.observation, &request.gpus, *options)?;
            let warnings = selftest_targets::left_out(basis.observation, &targets, *options);
            return Ok(Proposal { name: selftest_targets::NAME.to_owned(), targets, warnings, ..Proposal::default() });
        }
        Change::Layout(layout) => for_name(basis, request, layout),
        Change::Small(SmallChange::Reapply) => for_saved(basis, request, state),
        Change::Small(SmallChange::Undo) => for_undo(basis, request, &context.store, state),
        Change::Small(SmallChange::Add(device, binding)) => for_add(basis, request, device, binding.as_ref()),
        Change::Small(SmallChange::Resize(name, device)) => for_resize(basis, request, name, device),
        Change::Small(SmallChange::EndMaintenance) if basis.saved.is_none() => Ok(Proposal::for_units()),
        Change::Small(SmallChange::EndMaintenance) => for_saved(basis, request, state)
            .map(|proposal| Proposal { name: format!("{} (maintenance ended)", proposal.name), ..proposal }),
        Change::BeginMaintenance(_) => {
            Err(Fault::new(FaultKind::InvalidArgs, "maintenance changes no GPU, so it has no plan; call `Apply`"))
        }
        Change::Small(SmallChange::Remove(device)) => for_remove(basis, request, device),
    }?;
    name_rules::settle(context, basis, request, &mut proposal)?;
    if !request.hardware_only && request.change != Change::Small(SmallChange::Undo) {
        name_rules::refuse_absent_units(context, basis.saved, &proposal)?;
    }
    if let Some(parked) = &state.parked {
        let base = proposal.choice.as_ref().or(basis.saved).cloned().unwrap_or_default();
        let rest = remainder(parked, |address| proposal.targets.contains_key(&address), &base, basis.observation);
        proposal.warnings.extend(loss_warning(parked, rest.as_ref(), &proposal.wants, basis.observation));
        proposal.still_parked = rest;
    }
    Ok(proposal)
}
