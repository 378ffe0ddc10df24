//! Picks the proposal for each kind of request. An apply and its preview share this, so they cannot differ.

use super::add_remove::{for_add, for_remove};
use super::parked::{loss_warning, remainder};
use super::proposal::{Basis, Proposal, for_name, for_saved};
use super::selftest_targets;
use super::undo::for_undo;
use crate::model::{Change, Fault, Request, SmallChange};
use crate::store::{State, Store};

/// The proposal of an operator's request. It takes its GPUs from a parked job, whose other GPUs go on waiting.
pub fn resolve(basis: Basis<'_>, request: &Request, store: &Store, state: &State) -> Result<Proposal, Fault> {
    let mut proposal = match &request.change {
        Change::SelfTest(options) => {
            let targets = selftest_targets::stand_ins(basis.observation, &request.gpus, *options)?;
            let warnings = selftest_targets::left_out(basis.observation, &targets, *options);
            return Ok(Proposal { name: selftest_targets::NAME.to_owned(), targets, warnings, ..Proposal::default() });
        }
        Change::Layout(layout) => for_name(basis, request, layout),
        Change::Small(SmallChange::Reapply) => for_saved(basis, request, state),
        Change::Small(SmallChange::Undo) => for_undo(basis, request, store, state),
        Change::Small(SmallChange::Add(profile)) => for_add(basis, request, profile),
        Change::Small(SmallChange::Remove(device)) => for_remove(basis, request, device),
    }?;
    if let Some(parked) = &state.parked {
        let base = proposal.choice.as_ref().or(basis.saved).cloned().unwrap_or_default();
        let rest = remainder(parked, |address| proposal.targets.contains_key(&address), &base, basis.observation);
        proposal.warnings.extend(loss_warning(parked, rest.as_ref(), &proposal.wants, basis.observation));
        proposal.still_parked = rest;
    }
    Ok(proposal)
}
