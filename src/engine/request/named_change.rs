//! The parts of `add`, `remove` and `resize` that find a name, and keep the other names of its GPU.

use super::proposal::Basis;
use super::target::label;
use crate::config::closest;
use crate::engine::names;
use crate::model::{Fate, Fault, FaultKind, Gpu, GpuInstance, ListedInstance, Mig, PlacedInstance, Remedy, Want, join};
use crate::plan;

/// The GPU instance that has a name, with its GPU.
pub fn find<'a>(basis: Basis<'a>, name: &str) -> Result<(&'a Gpu, &'a Mig, &'a GpuInstance), Fault> {
    let refuse = |message: String| Fault::new(FaultKind::InvalidArgs, message);
    let named =
        || basis.observation.gpus.iter().flat_map(|gpu| gpu.names().map(move |(name, start)| (name, gpu, start)));
    if let Some((_, gpu, start)) = named().find(|(own, ..)| *own == name) {
        let whole = || refuse(format!("{name} names whole GPUs, not a MIG instance; edit its layout, and apply that"));
        let instance = start.and_then(|start| gpu.instance_at(start));
        return gpu.mig.as_ref().zip(instance).map(|(mig, instance)| (gpu, mig, instance)).ok_or_else(whole);
    }
    if basis.saved.is_some_and(|saved| saved.gpus_named(name).next().is_some()) {
        return Err(refuse(format!("{name} has no instance now")).advise(Remedy::Reapply));
    }
    let known: Vec<&str> = named().map(|(name, ..)| name.as_str()).collect();
    let hint = match closest(name, &known) {
        Some(meant) => format!("did you mean {meant}?"),
        None if known.is_empty() => {
            "the layout has no names; `migctl add PROFILE --name NAME` makes a named instance, \
            and `migctl remove` also takes a profile such as 3g.40gb or a whole UUID"
                .to_owned()
        }
        None => format!("the names are {}", join(known, ", ")),
    };
    Err(refuse(format!("no instance is named {name:?}; {hint}")))
}

/// The want that is saved for a GPU, if that has names. It refuses a GPU on which a small change would lose one.
pub fn saved_names<'a>(basis: Basis<'a>, gpu: &Gpu) -> Result<Option<&'a Want>, Fault> {
    let place = label(basis.observation, gpu.address);
    if let Some(name) = &gpu.instance_name {
        return Err(Fault::new(
            FaultKind::InUse,
            format!("all of {place} belongs to {name}; apply a layout to change that"),
        ));
    }
    let want = basis.saved_want(gpu).filter(|want| want.has_names());
    match want.map(|want| names::differences(gpu, want)).unwrap_or_default().first() {
        Some(missing) => Err(Fault::new(FaultKind::InvalidArgs, format!("{place}: {missing}")).advise(Remedy::Reapply)),
        None => Ok(want),
    }
}

/// The instances of a GPU once `new` has a place beside those that are `staying`. `None` if the driver lists no
/// profiles yet, so that the place is found later.
pub fn place_beside(
    basis: Basis<'_>,
    gpu: &Gpu,
    staying: Vec<PlacedInstance>,
    new: ListedInstance,
) -> Result<Option<Vec<PlacedInstance>>, Fault> {
    let want = Want::listed(staying.into_iter().map(ListedInstance::from).chain([new]));
    let plan = plan::plan_gpu(gpu, &basis.with_pool(gpu, want), &[])?;
    if plan.instances.iter().any(|it| it.lease.is_some() && it.busy && it.fate == Fate::Removed) {
        return Err(
            Fault::new(FaultKind::DoesNotFit, "a lease occupies the slices that this needs").advise(Remedy::ListLeases)
        );
    }
    Ok((!plan.provisional).then(|| plan.fixed_outcome()))
}

/// What to save for instances of which some have names. Only a name whose `start` was saved, and holds, keeps that.
pub fn to_save(instances: &[PlacedInstance], saved: Option<&Want>) -> Vec<ListedInstance> {
    let loosened = |instance: &PlacedInstance| {
        let own = instance.name.as_ref().and_then(|name| saved?.listed_as(name));
        ListedInstance {
            start: own.and_then(|it| it.start).filter(|start| *start == instance.start),
            ..instance.clone().into()
        }
    };
    instances.iter().map(loosened).collect()
}
