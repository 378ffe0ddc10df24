//! The rules that a proposal's names and units must keep on this host.

use std::collections::BTreeMap;

use super::proposal::{Basis, Proposal};
use crate::engine::context::Context;
use crate::engine::leases;
use crate::host::Starter;
use crate::model::{Binding, Change, Fault, FaultKind, Remedy, Request, ServiceState, SmallChange, Want, join};
use crate::store::Choice;

/// Refuses names and units that cannot work, and notes in the proposal's choice the units that lose their name.
pub fn settle(context: &Context, basis: Basis<'_>, request: &Request, proposal: &mut Proposal) -> Result<(), Fault> {
    if let Some((choice, saved)) = proposal.choice.as_mut().zip(basis.saved) {
        retire_units(context, choice, saved)?;
    }
    refuse_to_split(basis, proposal)?;
    if !proposal.wants.values().any(Want::has_names) {
        return Ok(());
    }
    refuse_repeats(basis, proposal)?;
    let is_wanted = |name: &str| proposal.wants.values().any(|want| want.has_name(name));
    if let Some(lease) = leases::list(context)?.leases.iter().find(|it| it.name.as_deref().is_some_and(is_wanted)) {
        let message = format!("{lease} has a name that the layout uses; change the name in the layout");
        return Err(Fault::new(FaultKind::InvalidLayout, message).advise(Remedy::GiveUp { lease: lease.id }));
    }
    let asks_for_units = match &request.change {
        Change::Layout(_) => proposal.wants.values().any(Want::has_units),
        Change::Small(SmallChange::Add(_, binding)) => binding.as_ref().is_some_and(|it| !it.units.is_empty()),
        _ => false,
    };
    let refuse = |message: &str| Err(Fault::new(FaultKind::InvalidLayout, message));
    match asks_for_units && !request.hardware_only {
        true if !request.persist => refuse("`units` needs a saved layout; leave out --no-persist, or the `units`"),
        true if !context.host.binds_units() => {
            refuse("`units` needs systemd, and migd manages no units here; remove `units`, since names work without it")
        }
        true if request.steered && !request.force => {
            let message = "kubelet would hand out the instances to which the layout binds units";
            Err(Fault::new(FaultKind::Vetoed, message).advise(Remedy::DropUnits))
        }
        _ => Ok(()),
    }
}

/// Refuses to bind a unit that systemd does not have. One that is bound already may be masked for a while, and a boot
/// job only warns, since the unit may be installed later in that boot.
pub fn refuse_absent_units(context: &Context, saved: Option<&Choice>, proposal: &Proposal) -> Result<(), Fault> {
    let bound = saved.map(Choice::bindings).unwrap_or_default();
    let wanted = proposal.wants.values().flat_map(Want::bindings).flat_map(|binding| &binding.units);
    let new: Vec<String> = wanted.filter(|unit| !matches!(bound.get(*unit), Some(Some(_)))).cloned().collect();
    if new.is_empty() {
        return Ok(());
    }
    let mut states = context.host.service_states(&new)?;
    states.retain(|_, state| *state == ServiceState::Absent);
    if states.is_empty() {
        return Ok(());
    }
    let message = format!(
        "systemd has no unit {}, or it is masked or an alias; give the unit's own name, or install it and run \
         `systemctl daemon-reload`",
        join(states.keys(), ", ")
    );
    Err(Fault::new(FaultKind::InvalidLayout, message))
}

/// A unit that was retired earlier, and that nothing starts any more, is no longer migd's concern.
fn retire_units(context: &Context, choice: &mut Choice, saved: &Choice) -> Result<(), Fault> {
    choice.retire_units_of(saved);
    let earlier: Vec<String> = choice.retired.intersection(&saved.retired).cloned().collect();
    if !earlier.is_empty() {
        let starters = context.host.starters(&earlier)?;
        let is_wanted = |unit: &String| starters.get(unit).is_some_and(|starter| *starter != Starter::Nothing);
        choice.retired.retain(|unit| !earlier.contains(unit) || is_wanted(unit));
    }
    Ok(())
}

/// Refuses to take from a name some of its whole GPUs, unless the request also says what becomes of the others.
fn refuse_to_split(Basis { saved, observation, .. }: Basis<'_>, proposal: &Proposal) -> Result<(), Fault> {
    let lasting = proposal.choice.as_ref().or(saved);
    for (gpu, name) in observation.gpus.iter().filter_map(|gpu| Some((gpu, gpu.instance_name.as_ref()?))) {
        let stays_saved = lasting.and_then(|choice| choice.want(gpu)).is_some_and(|want| want.has_name(name));
        let loses = |want: &Want| !want.has_name(name) && (want.enabled() || !stays_saved);
        let all = || observation.gpus.iter().filter(|other| other.instance_name.as_ref() == Some(name));
        if proposal.wants.get(&gpu.address).is_some_and(loses)
            && all().any(|it| !proposal.wants.contains_key(&it.address))
        {
            let (index, all) = (gpu.index, join(all().map(|other| other.index), ","));
            let message = format!("GPU {index} is one of the GPUs of {name}; apply a layout that covers all of {all}");
            return Err(Fault::new(FaultKind::InvalidLayout, message).on_gpu(gpu.address));
        }
    }
    Ok(())
}

/// Refuses a name or a unit that the host would have twice, counting the GPUs that the request leaves alone.
fn refuse_repeats(Basis { saved, observation, .. }: Basis<'_>, proposal: &Proposal) -> Result<(), Fault> {
    let lasting = proposal.choice.as_ref().or(saved).cloned().unwrap_or_default();
    let mut all: Vec<(Binding, bool, String)> = Vec::new();
    let mut add = |want: &Want, place: String| {
        all.extend(want.bindings().into_iter().map(|binding| (binding.clone(), !want.enabled(), place.clone())));
    };
    for gpu in &observation.gpus {
        let (asked, kept) = (proposal.wants.get(&gpu.address), lasting.want(gpu));
        asked.or(kept).into_iter().for_each(|want| add(want, format!("GPU {}", gpu.index)));
        let unsaved = gpu.names().filter(|(name, _)| asked.is_none() && !kept.is_some_and(|want| want.has_name(name)));
        for (name, start) in unsaved {
            let binding = Binding::new(name);
            let want = start.and_then(|start| gpu.instance_at(start)).map(|instance| Want::listed([instance.named()]));
            add(&want.unwrap_or(Want::Whole(binding.into())), format!("GPU {}", gpu.index));
        }
    }
    for entry in &lasting.entries {
        let absent =
            entry.selector.devices.iter().flatten().filter(|it| !observation.gpus.iter().any(|gpu| it.matches(gpu)));
        absent.for_each(|device| entry.want.iter().for_each(|want| add(want, format!("the missing GPU {device}"))));
    }

    let mut seen: BTreeMap<(&str, &String), &(Binding, bool, String)> = BTreeMap::new();
    for found @ (binding, is_whole, place) in &all {
        for word in [("name", &binding.name)].into_iter().chain(binding.units.iter().map(|unit| ("unit", unit))) {
            let is_same = |(other, is_other_whole, _): &&(Binding, bool, String)| {
                *is_whole && *is_other_whole && other == binding
            };
            if let Some((.., first)) = seen.insert(word, found).filter(|other| !is_same(other)) {
                let detail = if first == place {
                    format!(" on {place}; choose another, or see `migctl status` for the instance that has it")
                } else {
                    format!(", on {first} and on {place}; change one, or put %g in it for the GPU's index")
                };
                let message = format!("the {} {} would occur twice{detail}", word.0, word.1);
                return Err(Fault::new(FaultKind::InvalidLayout, message));
            }
        }
    }
    Ok(())
}
