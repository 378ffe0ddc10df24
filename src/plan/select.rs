//! Which GPUs a layout is for, and what each of them should hold.

use std::collections::{BTreeMap, BTreeSet};

use super::matches::{Directory, Match};
use super::names::describe;
use crate::model::{Fault, FaultKind, Gpu, GpuRef, Layout, LostGpu, Observation, PciAddress, Want, join};

/// The want of each GPU that a layout selects.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Selection {
    /// A GPU without MIG is here only if it gets a pool, or loses one.
    pub wants: BTreeMap<PciAddress, Want>,
    pub warnings: Vec<String>,
}

/// Matches a layout's entries to the host. If `only` names any GPUs, the others are left out.
pub fn select(layout: &Layout, only: &[GpuRef], host: &Observation) -> Result<Selection, Fault> {
    select_beside_pools(layout, only, host, &|_| false)
}

/// The same on a host that has pools. A GPU without MIG that `has_pool` is selected by an entry that takes the pool away.
pub fn select_beside_pools(
    layout: &Layout,
    only: &[GpuRef],
    host: &Observation,
    has_pool: &dyn Fn(&Gpu) -> bool,
) -> Result<Selection, Fault> {
    let refuse = |message: String| Fault::new(FaultKind::InvalidLayout, format!("layout {:?} {message}", layout.name));
    let directory = Directory::new(&host.gpus);
    let host = &Matched { observation: host, matches: directory.matches(layout), directory, has_pool };
    let mut chosen = BTreeSet::new();
    for device in only {
        chosen.insert(check_only(layout, device, host).map_err(|message| Fault::new(FaultKind::InvalidArgs, message))?);
    }
    if only.is_empty()
        && let Some(lost) = host.observation.lost.iter().find(|lost| could_cover(layout, lost, host))
    {
        return Err(refuse(format!("may cover {}", lost_advice(lost, host))));
    }

    let mut beyond = BTreeSet::new();
    for device in layout.entries.iter().flat_map(|entry| entry.selector.devices.iter().flatten()) {
        match device {
            _ if host.directory.position(device).is_some() || host.lost(device).is_some() => {}
            GpuRef::Index(index) => drop(beyond.insert(*index)),
            _ => return Err(refuse(format!("names {device}, which is not on this host. {}", inventory(host)))),
        }
    }

    let mut selection = Selection::default();
    let (mut overlapping, mut whole_names) = (Vec::new(), BTreeMap::new());
    for (gpu, matched) in host.gpus().filter(|(gpu, _)| only.is_empty() || chosen.contains(&gpu.address)) {
        let Some(last) = matched.last else { continue };
        if host.can_manage(gpu, matched) {
            selection.wants.insert(gpu.address, last.want.for_gpu(gpu.index));
            if let Want::Whole(binding) = last.want.for_gpu(gpu.index)
                && whole_names.insert(binding.name.clone(), last).is_some_and(|other| !std::ptr::eq(other, last))
            {
                let name = binding.name;
                return Err(refuse(format!(
                    "has the name {name} twice; list all its GPUs in one entry, or change one"
                )));
            }
            overlapping.extend(matched.overlaps.then_some(gpu.index));
        } else if last.want.has_names() && !last.want.enabled() {
            let advice = "only a GPU with MIG can have one, so take it out of `devices`";
            return Err(refuse(format!("gives a name to {}, which does not support MIG; {advice}", describe(gpu))));
        } else if last.want.enabled() {
            let (gpu, advice) = (describe(gpu), gpu.mig_prerequisite().unwrap_or("take it out of `devices`"));
            return Err(refuse(format!("turns MIG on for {gpu}, which does not support it; {advice}")));
        }
    }
    if selection.wants.is_empty() {
        let prerequisite = host.observation.gpus.iter().find_map(Gpu::mig_prerequisite);
        let advice = prerequisite.unwrap_or("check its `devices` and `device-filter`");
        return Err(refuse(format!("selects no GPU that supports MIG; {advice}. {}", inventory(host))));
    }
    if !beyond.is_empty() {
        selection.warnings.push(format!("the layout names {}, which this host does not have", numbered(beyond)));
    }
    if !overlapping.is_empty() {
        selection.warnings.push(format!("more than one entry selects {}; the last one wins", numbered(overlapping)));
    }
    Ok(selection)
}

/// A host, with the layout's entries for each of its GPUs.
struct Matched<'a> {
    observation: &'a Observation,
    directory: Directory<'a>,
    matches: Vec<Match<'a>>,
    has_pool: &'a dyn Fn(&Gpu) -> bool,
}

impl Matched<'_> {
    fn gpus(&self) -> impl Iterator<Item = (&Gpu, &Match<'_>)> {
        self.observation.gpus.iter().zip(&self.matches)
    }

    fn can_manage(&self, gpu: &Gpu, matched: &Match) -> bool {
        let is_about_pool = |want: &Want| want.suits_any_gpu() && (want.is_pool() || (self.has_pool)(gpu));
        gpu.mig.is_some() || matched.last.is_some_and(|entry| is_about_pool(&entry.want))
    }

    /// The first lost GPU that `device` may name.
    fn lost(&self, device: &GpuRef) -> Option<&LostGpu> {
        self.observation.lost.iter().find(|lost| could_be(device, lost, self))
    }
}

fn check_only(layout: &Layout, device: &GpuRef, host: &Matched) -> Result<PciAddress, String> {
    let Some((gpu, matched)) = host.directory.position(device).and_then(|at| host.gpus().nth(at)) else {
        return Err(match host.lost(device) {
            Some(lost) if device.matches_lost(lost) => format!("it names {}", lost_advice(lost, host)),
            Some(lost) => format!("{device} may be {}", lost_advice(lost, host)),
            None => format!("there is no GPU {device}. {}", inventory(host)),
        });
    };
    if !host.can_manage(gpu, matched) {
        Err(format!(
            "{} does not support MIG; {}",
            describe(gpu),
            gpu.mig_prerequisite().unwrap_or("leave it out of --gpu")
        ))
    } else if matched.last.is_none() {
        Err(format!("layout {:?} has no entry for {}; leave it out of --gpu", layout.name, describe(gpu)))
    } else {
        Ok(gpu.address)
    }
}

/// Whether a layout may select a lost GPU. Its model is unknown, so no filter rules it out.
fn could_cover(layout: &Layout, lost: &LostGpu, host: &Matched) -> bool {
    let named = |devices: &Vec<GpuRef>| devices.iter().any(|device| could_be(device, lost, host));
    layout.entries.iter().any(|entry| entry.selector.devices.as_ref().is_none_or(named))
}

fn could_be(device: &GpuRef, lost: &LostGpu, host: &Matched) -> bool {
    match (device, lost.address) {
        (GpuRef::Index(index), _) => *index == lost.index,
        (GpuRef::Address(address), Some(known)) => *address == known,
        _ => host.directory.position(device).is_none(),
    }
}

fn lost_advice(lost: &LostGpu, host: &Matched) -> String {
    let address = lost.address.map(|address| format!(" ({address})")).unwrap_or_default();
    let others = host.gpus().filter(|(gpu, matched)| host.can_manage(gpu, matched) && matched.last.is_some());
    let others = join(others.map(|(gpu, _)| gpu.index), ",");
    let way_round = if others.is_empty() { others } else { format!(", or name the others with --gpu {others}") };
    format!("GPU {}{address}, which the driver cannot read: {}. Repair it{way_round}", lost.index, lost.error)
}

fn numbered(indexes: impl IntoIterator<Item = u32>) -> String {
    let indexes: Vec<u32> = indexes.into_iter().collect();
    format!("{} {}", if indexes.len() == 1 { "GPU" } else { "GPUs" }, join(indexes, ", "))
}

fn inventory(host: &Matched) -> String {
    let host = host.observation;
    if host.gpus.is_empty() {
        return "The driver finds no GPU on this host".to_owned();
    }
    let line = |gpu: &Gpu| {
        let Gpu { index, address, device_id, name, uuid, .. } = gpu;
        let note = if gpu.mig.is_some() { "" } else { " (no MIG)" };
        format!("\n  {index}  {address}  0x{device_id:08X}  {name}{note}  {uuid}")
    };
    format!("This host has:{}", join(host.gpus.iter().map(line), ""))
}
