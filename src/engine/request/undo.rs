//! `undo`: back to the instances and the saved choice from before the last change.

use super::proposal::{Basis, Proposal, configured, require_pools};
use super::target::ProfileNames;
use crate::model::{Fault, FaultKind, Remedy, Request, Want};
use crate::store::{Choice, LastChange, Loaded, State, Store};

/// The proposal that reverses the last change. It is a change itself, so a second one reverses the first.
pub fn for_undo(basis: Basis<'_>, request: &Request, store: &Store, state: &State) -> Result<Proposal, Fault> {
    let last = match store.load::<LastChange>() {
        Loaded { unreadable: Some(error), stale: None, .. } => return Err(error.into()),
        loaded => loaded.value,
    };
    let refuse = |message: String| Fault::new(FaultKind::NoJob, message);
    if last == LastChange::default() {
        return Err(refuse("no change is on record, so there is none to undo".to_owned()).advise(Remedy::ListJobs));
    }
    if !last.led_to(basis.saved) {
        let message = format!(
            "the saved layout has been replaced since job {}, the last that could be undone; apply the one you want",
            last.job
        );
        return Err(refuse(message).advise(Remedy::ListJobs));
    }
    let LastChange { job, old: mut wants, choice, .. } = last;
    let gone = wants.extract_if(.., |address, _| basis.observation.gpu(*address).is_none());
    let warnings = gone.map(|(address, _)| format!("GPU {address} cannot be read, so it is left out")).collect();
    // Leases come and go by themselves, so the pools of the choice decide whether those of today may stay.
    let lasting = if request.persist { Some(&choice) } else { basis.saved };
    for gpu in &basis.observation.gpus {
        let pool = lasting.and_then(|choice| choice.want(gpu)).filter(|want| want.is_pool());
        let can_have_pool =
            |want: &&mut Want| matches!(want.fixed(), Want::Placed(_) | Want::Listed(_) | Want::Disabled);
        if let Some(want) = wants.get_mut(&gpu.address).filter(can_have_pool) {
            let fixed = want.fixed().clone();
            *want = if pool.is_some_and(|pool| pool.enabled() == fixed.enabled()) { fixed.pooled() } else { fixed };
        }
        if let Some(shards @ Want::SlurmShards(_)) = pool {
            wants.insert(gpu.address, shards.clone());
        }
        // A change of the choice alone names no GPU. It may have been a `forget` of names, or have made a pool.
        if let Some(want) = choice.want(gpu).filter(|want| want.has_names() && gpu.names().next().is_none()) {
            wants.entry(gpu.address).or_insert_with(|| want.clone());
        }
        if gpu.mig.iter().any(|mig| mig.leases().next().is_some()) {
            wants.entry(gpu.address).or_insert(Want::Keep);
        }
        if gpu.lease.is_some() {
            wants.entry(gpu.address).or_insert_with(|| pool.cloned().unwrap_or(Want::Disabled));
        }
    }
    let mut targets = choice.targets(&wants, ProfileNames::Stored, basis.observation);
    lasting.into_iter().for_each(|choice| require_pools(&mut targets, choice, basis.observation));
    // A later job that is parked is what the caller takes for the last change.
    // An undo that waits for its own reboot may be asked for again.
    if let Some(parked) = state.parked.as_ref().filter(|parked| parked.id > job && parked.target != wants) {
        let message = format!("job {} waits for a reboot, and has changed nothing yet", parked.id);
        return Err(refuse(message).advise(Remedy::Cancel));
    }
    let layout = if choice.entries.is_empty() { "unmanaged".to_owned() } else { choice.names() };
    Ok(Proposal {
        name: format!("{layout} (job {job} undone)"),
        targets,
        wants,
        choice: request.persist.then(|| Choice { configured: configured(basis), ..choice }),
        warnings,
        ..Proposal::default()
    })
}
