//! From a request to what each GPU should hold, and what to save.

use std::collections::BTreeMap;

use super::host_plan::HostPlan;
use super::lookup::{find_layout, parse_document};
use super::target::{ProfileNames, Targets, label};
use crate::engine::holders::Holders;
use crate::engine::sources::Sources;
use crate::model::{
    Fault, FaultKind, Gpu, GpuRef, Layout, LayoutRequest, Observation, ProfileName, Remedy, Request, Settings, Want,
    digest, join, lack_mig,
};
use crate::plan::{self, DeviceUse};
use crate::store::{Choice, Configured, JobRecord, Permissions, State, Wants};

/// A request, resolved against the GPUs and the saved choice.
#[derive(Default)]
pub struct Proposal {
    pub name: String,
    pub wants: Wants,
    /// `wants` with their hints, and the withdrawal of a parked job.
    pub targets: Targets,
    /// What to save, if the request persists.
    pub choice: Option<Choice>,
    /// What is left of the parked job afterwards.
    pub still_parked: Option<JobRecord>,
    pub warnings: Vec<String>,
    /// Devices that the plan must take for busy, by UUID, so that it removes their twin instead.
    pub spared: BTreeMap<String, String>,
}

impl Proposal {
    /// The proposal of a job that only starts units, on a host with nothing saved.
    pub fn for_units() -> Self {
        Self { name: "(units)".to_owned(), ..Self::default() }
    }
}

/// What a request is resolved against.
#[derive(Clone, Copy)]
pub struct Basis<'a> {
    pub sources: &'a dyn Sources,
    pub settings: &'a Settings,
    pub saved: Option<&'a Choice>,
    pub observation: &'a Observation,
}

impl<'a> Basis<'a> {
    pub fn saved_want(self, gpu: &Gpu) -> Option<&'a Want> {
        self.saved?.want(gpu)
    }

    pub fn has_pool(self, gpu: &Gpu) -> bool {
        self.saved_want(gpu).is_some_and(Want::is_pool)
    }

    /// `fixed`, with a pool beside it if the GPU has one now.
    pub fn with_pool(self, gpu: &Gpu, fixed: Want) -> Want {
        if self.has_pool(gpu) { fixed.pooled() } else { fixed }
    }
}

/// What a request allows its job.
pub fn permissions(request: &Request, holders: &Holders<'_>) -> Permissions {
    Permissions {
        manage_clients: request.manage_clients,
        reset: !request.skip_reset,
        keep_running: holders.keep_running(),
    }
}

/// The proposal of a named layout. A refusal that took the hardware to find is given its place in the request's file.
pub fn for_name(basis: Basis<'_>, request: &Request, named: &LayoutRequest) -> Result<Proposal, Fault> {
    let document = parse_document(named)?;
    let layout = find_layout(basis.sources, &named.name, document.as_ref(), basis.observation)?;
    let name = layout.name.clone();
    // Alone, a profile's id that is also a GPU's index may be meant as that GPU.
    if let Ok(profile) = name.parse::<ProfileName>()
        && request.gpus.is_empty()
        && basis.observation.gpus.iter().any(|gpu| profile.id == Some(gpu.index))
        && layout.entries.iter().all(|entry| entry.want == Want::Devices([(profile.clone(), 1)].into()))
    {
        plan::refuse_bare_number(&profile, &basis.observation.gpus.iter().collect::<Vec<_>>(), DeviceUse::Create)?;
    }
    let proposal = for_layout(basis, layout, request);
    let (Some(document), Some(_)) = (document, &named.document_name) else { return proposal };
    let fitting =
        |proposal: Proposal| HostPlan::of_gpus(&proposal.targets, basis.observation).all_fit().map(|_| proposal);
    proposal.and_then(fitting).map_err(|fault| document.locate(&name, fault))
}

/// The proposal that brings each GPU back to its own saved want.
pub fn for_saved(basis: Basis<'_>, request: &Request, state: &State) -> Result<Proposal, Fault> {
    let Basis { saved, observation, .. } = basis;
    let Some(saved) = saved else {
        // With nothing saved there may still be units to try again.
        if state.failure.as_ref().is_some_and(|failure| !failure.units.is_empty()) {
            return Ok(Proposal::for_units());
        }
        let message = "no layout is saved, so there is none to reapply; apply one";
        return Err(Fault::new(FaultKind::UnknownLayout, message).advise(Remedy::ListLayouts));
    };
    let mut wants = saved.wants(observation);
    let mut warnings = Vec::new();
    if request.gpus.is_empty() {
        warnings.extend(saved.unreachable(observation).into_iter().map(|gpu| gpu.fault.message));
    } else {
        let managed = |device: &GpuRef| {
            let found = observation.gpus.iter().find(|gpu| device.matches(gpu) && wants.contains_key(&gpu.address));
            let message = || format!("GPU {device} is not here, or has no saved layout");
            found
                .map(|gpu| gpu.address)
                .ok_or_else(|| Fault::new(FaultKind::InvalidArgs, message()).advise(Remedy::ListGpus))
        };
        let named = request.gpus.iter().map(managed).collect::<Result<Vec<_>, _>>()?;
        wants.retain(|address, _| named.contains(address));
    }
    let targets = saved.targets(&wants, ProfileNames::Stored, observation);
    Ok(Proposal { name: saved.names(), wants, targets, choice: Some(saved.clone()), warnings, ..Proposal::default() })
}

/// The proposal that gives the request's GPUs a layout.
pub fn for_layout(basis: Basis<'_>, mut layout: Layout, request: &Request) -> Result<Proposal, Fault> {
    let Basis { sources, saved, observation, .. } = basis;
    let name = layout.name.clone();
    let has_pool = |gpu: &Gpu| basis.has_pool(gpu);
    let has_nothing_to_manage = lack_mig(&observation.gpus) && !observation.gpus.iter().any(has_pool);
    // Fleets turn MIG off on every host, and on one whose GPUs cannot have it on, that is done.
    if layout.only_disables() && request.gpus.is_empty() && observation.lost.is_empty() && has_nothing_to_manage {
        return Ok(Proposal { name, ..Proposal::default() });
    }

    let drops_instances =
        saves_mode_only(request) && layout.entries.iter().any(|entry| entry.want != entry.want.mode_only());
    if drops_instances {
        layout.entries.iter_mut().for_each(|entry| entry.want = entry.want.mode_only());
    }
    let plan::Selection { mut wants, mut warnings } =
        plan::select_beside_pools(&layout, &request.gpus, observation, &has_pool)?;
    // A file that cannot be read at all may hold another definition of this name.
    if request.document().is_none() {
        warnings.extend_from_slice(&sources.layouts().warnings);
    }
    let saved = saved.cloned().unwrap_or_default();
    if drops_instances {
        // Status and node labels show the saved name, and must not promise the instances.
        layout.name += " (mode only)";
    }
    let mut choice = None;
    if request.persist {
        choice = Some(next_choice(basis, &saved, &layout, &wants, request, &mut warnings));
    }
    if request.is_mode_only() && !saves_mode_only(request) {
        HostPlan::of_gpus(&saved.targets(&wants, ProfileNames::Exact, observation), observation).all_fit()?;
        wants.values_mut().for_each(|want| *want = want.mode_only());
    }
    if request.is_mode_only() {
        // A pool that already has the mode stays the target, so that its whole-GPU lease is not in the way.
        let lasting = choice.as_ref().unwrap_or(&saved);
        for gpu in &observation.gpus {
            if let (Some(want), Some(pool)) = (wants.get_mut(&gpu.address), lasting.want(gpu))
                && ((pool.is_whole_pool() && !want.enabled()) || (pool.may_stay_off(gpu) && want.enabled()))
            {
                want.clone_from(pool);
            }
        }
    }
    let mut targets = saved.targets(&wants, ProfileNames::Exact, observation);
    match &choice {
        Some(choice) => require_pools(&mut targets, choice, observation),
        None if observation
            .gpus
            .iter()
            .any(|it| wants.get(&it.address).is_some_and(Want::is_pool) && !saved.has_pool(it)) =>
        {
            warnings.push("a pool needs a saved layout, and this layout is not being saved".to_owned());
        }
        None => {}
    }
    Ok(Proposal { name, targets, wants, choice, warnings, ..Proposal::default() })
}

/// Whether only the MIG mode is to be saved, and not the instances.
fn saves_mode_only(request: &Request) -> bool {
    request.layout().is_some_and(|layout| layout.mode_only && !layout.defer_instances)
}

/// Puts the leases of a GPU in the way where its instances are left alone but its pool is to go.
pub fn require_pools(targets: &mut Targets, choice: &Choice, observation: &Observation) {
    for (gpu, mig) in observation.gpus.iter().filter_map(|gpu| Some((gpu, gpu.mig.as_ref()?))) {
        if let Some(target) = targets.get_mut(&gpu.address).filter(|target| target.want == Want::Keep)
            && mig.leases().next().is_some()
            && !choice.has_pool(gpu)
        {
            target.want = Want::listed(mig.named());
        }
    }
}

fn next_choice(
    basis: Basis<'_>,
    saved: &Choice,
    layout: &Layout,
    wants: &Wants,
    request: &Request,
    warnings: &mut Vec<String>,
) -> Choice {
    let observation = basis.observation;
    let mut replaced = wants.clone();
    if saves_mode_only(request) {
        // Asking for the mode that is already saved must not drop the saved instances.
        let before = saved.wants(observation);
        replaced.retain(|address, want| before.get(address).is_none_or(|old| old.enabled() != want.enabled()));
    }
    let is_narrowed = !request.gpus.is_empty() || replaced.len() < wants.len();
    let mut choice =
        if replaced.is_empty() { saved.clone() } else { saved.merged(layout, &replaced, is_narrowed, observation) };
    let mut capable = observation.gpus.iter().filter(|gpu| gpu.mig.is_some() || saved.has_pool(gpu));
    let is_for_whole_host = capable.all(|gpu| wants.contains_key(&gpu.address))
        || layout.entries.iter().any(|entry| entry.selector.devices.is_none())
        || saved.entries.iter().all(|entry| entry.want.is_none() || entry.layout == layout.name);
    if !is_narrowed && is_for_whole_host {
        warnings.extend(drop_outdated(&mut choice, wants, observation));
    }
    Choice { configured: configured(basis), ..choice }
}

/// Drops what the hardware has outgrown: names of cards that are gone, and wants that a swapped card cannot meet.
/// Otherwise the host could never be `ready` again. Returns a warning for each.
fn drop_outdated(choice: &mut Choice, selected: &Wants, observation: &Observation) -> Vec<String> {
    let mut warnings = Vec::new();
    if observation.lost.is_empty() {
        let gone = choice.unreachable_names(observation);
        choice.remove(|device| gone.contains(device));
        if !gone.is_empty() {
            warnings.push(format!("the saved layout no longer names {}, which this host lacks", join(gone, ", ")));
        }
    }
    let cannot_follow = |gpu: &&Gpu| !selected.contains_key(&gpu.address) && choice.misfit(gpu).is_some();
    let misfits: Vec<&Gpu> = observation.gpus.iter().filter(cannot_follow).collect();
    for gpu in misfits {
        choice.release(&[GpuRef::Address(gpu.address)], observation);
        let place = label(observation, gpu.address);
        warnings.push(format!("{place} cannot hold its saved layout and this one leaves it out, so it is unmanaged"));
    }
    warnings
}

/// The `layout` setting as it stands.
pub fn configured(Basis { sources, settings, saved, .. }: Basis<'_>) -> Option<Configured> {
    let name = settings.layout.clone()?;
    let files = sources.layouts();
    let defined = files.layouts.iter().find(|known| known.layout.name == name);
    // A file that no longer parses is not a new definition.
    let last_known = || saved?.configured.clone().filter(|old| old.name == name)?.definition;
    Some(Configured { definition: defined.map(|known| digest(&known.layout.entries)).or_else(last_known), name })
}
