//! What the saved choice says of each GPU, and how it grows and shrinks one GPU at a time.

use std::collections::BTreeSet;

use super::target::{ProfileNames, Target, Targets};
use crate::model::{
    Fault, FaultKind, Gpu, GpuRef, Layout, LostGpu, Mig, Observation, PciAddress, PlacedInstance, Remedy, Selector,
    Want,
};
use crate::store::{Choice, SavedEntry, Wants};

/// A managed GPU that cannot be seen.
pub struct Unreachable {
    /// The name by which it can be released. `None` for a lost GPU whose address nothing tells.
    pub device: Option<GpuRef>,
    pub fault: Fault,
}

impl Choice {
    /// What is saved for a GPU. `None` if it is unmanaged.
    pub(crate) fn want(&self, gpu: &Gpu) -> Option<&Want> {
        self.decides(gpu).map(|(_, want)| want)
    }

    /// The same as a target, which follows the profiles that the driver has renamed.
    pub(crate) fn target(&self, gpu: &Gpu) -> Option<Target> {
        self.want(gpu).cloned().map(Target::stored)
    }

    /// How a GPU differs from what is saved for it, apart from its names.
    pub(crate) fn differences(&self, gpu: &Gpu) -> Vec<String> {
        self.target(gpu).map(|target| target.differences(gpu)).unwrap_or_default()
    }

    /// Why a GPU cannot hold what is saved for it, if it cannot.
    pub(crate) fn misfit(&self, gpu: &Gpu) -> Option<Fault> {
        self.target(gpu)?.plan(gpu).err()
    }

    pub(crate) fn wants(&self, observation: &Observation) -> Wants {
        observation.gpus.iter().filter_map(|gpu| Some((gpu.address, self.want(gpu)?.clone()))).collect()
    }

    /// Targets for `wants`. A saved placement is offered only for the want or the name that it was saved with.
    pub(crate) fn targets(&self, wants: &Wants, profile_names: ProfileNames, observation: &Observation) -> Targets {
        let target = |(address, want): (&PciAddress, &Want)| {
            let saved = observation.gpu(*address).and_then(|gpu| self.want(gpu));
            let mut hints = self.placements.get(address).cloned().unwrap_or_default();
            hints.retain(|hint| saved == Some(want) || hint.name.as_ref().is_some_and(|name| want.has_name(name)));
            (*address, Target { want: want.clone(), hints, profile_names })
        };
        wants.iter().map(target).collect()
    }

    /// Whether every managed GPU is there and holds what is saved for it.
    pub(crate) fn holds(&self, observation: &Observation) -> bool {
        observation.gpus.iter().all(|gpu| self.differences(gpu).is_empty()) && self.unreachable(observation).is_empty()
    }

    /// The managed GPUs that are lost, and those that an entry names and the host lacks or has without MIG.
    pub(crate) fn unreachable(&self, observation: &Observation) -> Vec<Unreachable> {
        let managing = || self.entries.iter().filter(|entry| entry.want.is_some());
        let covers_all = managing().any(|entry| entry.selector.devices.is_none());
        let is_managed = |lost: &&LostGpu| {
            let own = lost.address.map(GpuRef::Address);
            let names =
                |entry: &&SavedEntry| entry.selector.devices.iter().flatten().any(|it| Some(it) == own.as_ref());
            self.entries.iter().rfind(names).map_or(covers_all, |entry| entry.want.is_some())
        };
        let mut found: Vec<Unreachable> = (observation.lost.iter().filter(is_managed))
            .map(|lost| Unreachable { device: lost.address.map(GpuRef::Address), fault: lost.fault() })
            .collect();
        let named: BTreeSet<&GpuRef> = managing().flat_map(|entry| entry.selector.devices.iter().flatten()).collect();
        for device in named {
            let in_its_place = observation.gpus.iter().find(|gpu| device.matches(gpu));
            let needs_mig = |entry: &SavedEntry| {
                entry.want.as_ref().is_some_and(Want::enabled)
                    && entry.selector.devices.iter().flatten().any(|it| it == device)
            };
            let trouble = match in_its_place {
                None => "is missing; if it is gone for good",
                Some(gpu) if gpu.mig.is_none() && managing().any(needs_mig) => {
                    "no longer supports MIG; if you intend that"
                }
                Some(_) => continue,
            };
            if found.iter().all(|lost| lost.device.as_ref() != Some(device)) {
                let remedy = Remedy::Forget { gpus: vec![device.clone()] };
                let message = format!("GPU {device} {trouble}, {remedy}");
                let fault = address_of(device).into_iter().fold(Fault::new(FaultKind::Driver, message), Fault::on_gpu);
                found.push(Unreachable { device: Some(device.clone()), fault: fault.with_remedy(remedy) });
            }
        }
        found
    }

    /// The names by which those GPUs can be released.
    pub(crate) fn unreachable_names(&self, observation: &Observation) -> Vec<GpuRef> {
        self.unreachable(observation).into_iter().filter_map(|gpu| gpu.device).collect()
    }

    /// The cards that were managed and have gone with none in their place. `all` asks for no particular card, so
    /// only the saved placements show that there were more. A card that an entry names is `unreachable` instead.
    pub(crate) fn departed(&self, observation: &Observation) -> Vec<GpuRef> {
        let gone = self.absent_addresses(observation);
        let is_new = |gpu: &&Gpu| !self.placements.contains_key(&gpu.address) && self.decides(gpu).is_some();
        let newcomers = observation.gpus.iter().filter(is_new).count();
        let nameless = observation.lost.iter().filter(|lost| lost.address.is_none()).count();
        if gone.len() <= newcomers + nameless {
            return Vec::new();
        }
        let named = self.unreachable_names(observation);
        gone.into_iter().map(GpuRef::Address).filter(|gpu| !named.contains(gpu)).collect()
    }

    /// Whether the choice names this GPU, or has seen it.
    pub(crate) fn knows(&self, device: &GpuRef) -> bool {
        self.entries.iter().flat_map(|entry| entry.selector.devices.iter().flatten()).any(|named| named == device)
            || address_of(device).is_some_and(|address| self.placements.contains_key(&address))
    }

    /// The choice after `layout` is applied to the GPUs of `wants`. `pin_all` turns even an `all` into addresses.
    pub(crate) fn merged(&self, layout: &Layout, wants: &Wants, pin_all: bool, observation: &Observation) -> Self {
        let mut merged = Self { layout: layout.name.clone(), ..self.clone() };
        for entry in &layout.entries {
            // Names and units belong to particular GPUs, so such an entry is saved for each, with its `%g` filled in.
            if entry.want.has_names() {
                if !pin_all && entry.selector == Selector::default() {
                    merged.entries.clear();
                }
                for gpu in observation
                    .gpus
                    .iter()
                    .filter(|gpu| wants.contains_key(&gpu.address) && entry.selector.matches(gpu))
                {
                    merged.remove(|device| device.matches(gpu));
                    let selector =
                        Selector::of(vec![lasting_ref(gpu, entry.selector.devices.as_deref().unwrap_or_default())]);
                    let want = Some(entry.want.for_gpu(gpu.index));
                    merged.entries.push(SavedEntry { layout: layout.name.clone(), selector, want });
                }
                continue;
            }
            // A layout may have thousands of entries, and one that is saved as it is needs no matching.
            let is_pinned = pin_all || entry.selector.devices.is_some();
            let selected = |gpu: &&Gpu| is_pinned && wants.contains_key(&gpu.address) && entry.selector.matches(gpu);
            let gpus: Vec<&Gpu> = observation.gpus.iter().filter(selected).collect();
            let selector = match &entry.selector.devices {
                None if !pin_all => entry.selector.clone(),
                _ if gpus.is_empty() => continue,
                named => Selector::of(
                    gpus.iter().map(|gpu| lasting_ref(gpu, named.as_deref().unwrap_or_default())).collect(),
                ),
            };
            if selector == Selector::default() {
                merged.entries.clear();
            } else if selector.devices.is_some() {
                merged.remove(|device| gpus.iter().any(|gpu| device.matches(gpu)));
            }
            merged.entries.push(SavedEntry { layout: layout.name.clone(), selector, want: Some(entry.want.clone()) });
        }
        for gpu in observation.gpus.iter().filter(|gpu| gpu.mig.is_none()) {
            let asked = layout.entries.iter().rfind(|entry| wants.contains_key(&gpu.address) && entry.selects(gpu));
            match (asked, self.decides(gpu)) {
                (Some(entry), _) => {
                    let device = lasting_ref(gpu, entry.selector.devices.as_deref().unwrap_or_default());
                    merged.set_pool_without_mig(gpu, device, &layout.name, &entry.want);
                }
                (None, Some((name, want))) if !merged.has_pool(gpu) => {
                    merged.set_pool_without_mig(gpu, GpuRef::Address(gpu.address), name, want);
                }
                _ => {}
            }
        }
        merged.drop_overridden(wants, observation);
        merged
    }

    /// Saves the pool of a GPU without MIG, or drops it. Such a GPU has an entry of its own, because a saved `all` and a
    /// later layout for all GPUs with MIG both leave it out.
    fn set_pool_without_mig(&mut self, gpu: &Gpu, device: GpuRef, layout: &str, want: &Want) {
        self.remove(|device| device.matches(gpu));
        if want.is_pool() {
            let selector = Selector::of(vec![device]);
            self.entries.push(SavedEntry { layout: layout.to_owned(), selector, want: Some(want.clone()) });
        } else {
            self.placements.remove(&gpu.address);
        }
    }

    /// The choice with `layout`'s want saved for just this GPU.
    pub(crate) fn with_gpu(mut self, gpu: &Gpu, layout: &str, want: &Want) -> Self {
        self.remove(|device| device.matches(gpu));
        let selector = Selector::of(vec![GpuRef::Address(gpu.address)]);
        self.entries.push(SavedEntry { layout: layout.to_owned(), selector, want: Some(want.clone()) });
        Self { layout: layout.to_owned(), ..self }
    }

    /// Notes where the instances of the GPUs in `wants` lie. A card at a new address takes the place of one that is gone.
    pub(crate) fn pin_placements(&mut self, wants: &Wants, observation: &Observation) {
        let mut gone = self.absent_addresses(observation);
        for gpu in observation.gpus.iter().filter(|gpu| wants.contains_key(&gpu.address)) {
            let placed = match self.want(gpu) {
                None => continue,
                Some(saved) if wants.get(&gpu.address) != Some(saved) => continue,
                Some(Want::Keep) => Vec::new(),
                Some(_) => gpu.mig.as_ref().map(Mig::named).unwrap_or_default(),
            };
            if self.placements.insert(gpu.address, placed).is_none()
                && let Some(replaced) = gone.pop()
            {
                self.placements.remove(&replaced);
            }
        }
    }

    /// Takes GPUs out of the entries, present or not.
    pub(crate) fn release(&mut self, devices: &[GpuRef], observation: &Observation) {
        let named = |gpu: &&Gpu| devices.iter().any(|device| device.matches(gpu));
        let gpus: Vec<&Gpu> = observation.gpus.iter().filter(named).collect();
        self.remove(|device| devices.contains(device) || gpus.iter().any(|gpu| device.matches(gpu)));
        let addresses: BTreeSet<PciAddress> =
            gpus.iter().map(|gpu| gpu.address).chain(devices.iter().filter_map(address_of)).collect();
        self.placements.retain(|address, _| !addresses.contains(address));
        if !addresses.is_empty() && self.entries.iter().any(|entry| entry.selector.devices.is_none()) {
            let selector = Selector::of(addresses.into_iter().map(GpuRef::Address).collect());
            self.entries.push(SavedEntry { layout: String::new(), selector, want: None });
        }
    }

    /// The addresses that `release` has taken out of an entry for all GPUs.
    pub(crate) fn released(&self) -> impl Iterator<Item = PciAddress> {
        let released = self.entries.iter().filter(|entry| entry.want.is_none());
        released.flat_map(|entry| entry.selector.devices.iter().flatten()).filter_map(address_of)
    }

    pub(crate) fn manages_any(&self, observation: &Observation) -> bool {
        !self.wants(observation).is_empty() || !self.unreachable(observation).is_empty()
    }

    /// Takes these names out of every entry, and drops the entries that are left with none.
    pub(crate) fn remove(&mut self, is_gone: impl Fn(&GpuRef) -> bool) {
        self.entries.retain_mut(|entry| {
            let Some(devices) = &mut entry.selector.devices else { return true };
            devices.retain(|device| !is_gone(device));
            !devices.is_empty()
        });
    }

    /// Drops what a later entry overrides, so that the file does not grow with each apply.
    fn drop_overridden(&mut self, wants: &Wants, observation: &Observation) {
        let mut open: Vec<&Gpu> = observation.gpus.iter().filter(|gpu| wants.contains_key(&gpu.address)).collect();
        let mut decided: Vec<&Gpu> = Vec::new();
        let mut filters = BTreeSet::new();
        self.entries.reverse();
        self.entries.retain_mut(|entry| {
            if let Some(devices) = &mut entry.selector.devices {
                devices.retain(|device| !decided.iter().any(|gpu| device.matches(gpu)));
            }
            decided.extend(open.extract_if(.., |gpu| entry.selector.matches(gpu)));
            match &entry.selector.devices {
                Some(devices) => !devices.is_empty(),
                None => filters.insert(entry.selector.filters.clone()),
            }
        });
        self.entries.reverse();
    }

    /// The addresses that had a managed card, and now have none, or one without MIG where there were instances.
    fn absent_addresses(&self, observation: &Observation) -> Vec<PciAddress> {
        let is_absent = |(address, placed): &(&PciAddress, &Vec<PlacedInstance>)| match observation.gpu(**address) {
            Some(gpu) => gpu.mig.is_none() && !placed.is_empty(),
            None => observation.lost.iter().all(|lost| lost.address != Some(**address)),
        };
        self.placements.iter().filter(is_absent).map(|(address, _)| *address).collect()
    }
}

/// The name to save for a GPU. An index shifts when a card goes missing, so it becomes an address. A UUID means that very card.
fn lasting_ref(gpu: &Gpu, named: &[GpuRef]) -> GpuRef {
    let by_uuid = named.iter().find(|device| matches!(device, GpuRef::Uuid(_)) && device.matches(gpu));
    by_uuid.cloned().unwrap_or(GpuRef::Address(gpu.address))
}

fn address_of(device: &GpuRef) -> Option<PciAddress> {
    if let GpuRef::Address(address) = device { Some(*address) } else { None }
}
