//! How the saved choice grows and shrinks, one GPU at a time.

use std::collections::BTreeSet;

use super::converge::{Target, Targets};
use crate::model::{Device, Gpu, Layout, Observation, PciAddress, Selector, Want};
use crate::store::{Choice, SavedEntry, Wants};

impl Choice {
    /// The layout name and the want that manage this GPU.
    pub(super) fn decides(&self, gpu: &Gpu) -> Option<(&str, &Want)> {
        let entry = self.entries.iter().rfind(|entry| gpu.mig.is_some() && entry.selector.matches(gpu))?;
        Some((&entry.layout, entry.want.as_ref()?))
    }

    /// Saved placements are offered only for the want that they were saved with.
    pub(super) fn target(&self, gpu: &Gpu, want: &Want) -> Target {
        let same = self.decides(gpu).is_some_and(|(_, saved)| saved == want);
        let hints = self.placements.get(&gpu.address).filter(|_| same).cloned().unwrap_or_default();
        Target { want: want.clone(), hints }
    }

    pub(super) fn targets_for(&self, wants: &Wants, observation: &Observation) -> Targets {
        let target = |(address, want): (&PciAddress, &Want)| match observation.gpu(*address) {
            Some(gpu) => (*address, self.target(gpu, want)),
            None => (*address, Target { want: want.clone(), hints: Vec::new() }),
        };
        wants.iter().map(target).collect()
    }

    pub(super) fn wants(&self, observation: &Observation) -> Wants {
        observation.gpus.iter().filter_map(|gpu| Some((gpu.address, self.decides(gpu)?.1.clone()))).collect()
    }

    /// The managed GPUs that cannot be seen.
    pub(super) fn missing(&self, observation: &Observation) -> Vec<String> {
        let managing = || self.entries.iter().filter(|entry| entry.want.is_some());
        let covers_all = managing().any(|entry| entry.selector.devices.is_none());
        let is_released = |address| {
            let names =
                |entry: &&SavedEntry| entry.selector.devices.iter().flatten().any(|d| *d == Device::Address(address));
            self.entries.iter().rfind(names).is_some_and(|entry| entry.want.is_none())
        };
        let lost = observation.lost.iter().filter(|lost| covers_all && !lost.address.is_some_and(is_released));
        let named: BTreeSet<&Device> = managing().flat_map(|entry| entry.selector.devices.iter().flatten()).collect();
        let absent = named.into_iter().filter(|device| !observation.gpus.iter().any(|gpu| device.matches(gpu)));
        lost.map(ToString::to_string)
            .chain(
                absent.map(|gpu| {
                    format!("GPU {gpu} is missing; if it is gone for good, run `migctl forget --gpu {gpu}`")
                }),
            )
            .collect()
    }

    /// `all` asks for no particular card, so only the saved placements show that there were more.
    pub(super) fn shortfall(&self, observation: &Observation) -> Option<String> {
        let gone = self.placements.keys().filter(|address| observation.gpu(**address).is_none());
        let advice = "if that is meant, release them with `migctl forget --gpu`";
        (observation.gpus.len() + observation.lost.len() < self.placements.len()
            && self.missing(observation).is_empty())
        .then(|| format!("these GPUs held instances and are gone: {}; {advice}", super::join(gone, ", ")))
    }

    /// The choice after `layout` is applied to the GPUs of `wants`. `narrowed` pins even an `all`.
    pub(super) fn merged(&self, layout: &Layout, wants: &Wants, narrowed: bool, observation: &Observation) -> Self {
        let mut merged = Self { layout: layout.name.clone(), ..self.clone() };
        for entry in &layout.entries {
            let selected = |gpu: &&Gpu| wants.contains_key(&gpu.address) && entry.selector.matches(gpu);
            let gpus: Vec<&Gpu> = observation.gpus.iter().filter(selected).collect();
            let selector = match &entry.selector.devices {
                None if !narrowed => entry.selector.clone(),
                _ if gpus.is_empty() => continue,
                named => {
                    Selector::of(gpus.iter().map(|gpu| pinned(gpu, named.as_deref().unwrap_or_default())).collect())
                }
            };
            merged.remove(|device| gpus.iter().any(|gpu| device.matches(gpu)));
            merged.entries.retain(|earlier| selector != Selector::default() && earlier.selector != selector);
            merged.entries.push(SavedEntry { layout: layout.name.clone(), selector, want: Some(entry.want.clone()) });
        }
        merged
    }

    /// Notes where the instances of the GPUs in `wants` lie.
    pub(super) fn pin_placements(&mut self, wants: &Wants, observation: &Observation) {
        for gpu in observation.gpus.iter().filter(|gpu| wants.contains_key(&gpu.address)) {
            let placed = gpu.mig.as_ref().map(|mig| mig.placed()).unwrap_or_default();
            match self.decides(gpu).map(|(_, want)| want) {
                Some(saved) if wants.get(&gpu.address) != Some(saved) => None,
                Some(Want::Keep) | None => self.placements.remove(&gpu.address),
                Some(_) if placed.is_empty() => self.placements.remove(&gpu.address),
                Some(_) => self.placements.insert(gpu.address, placed),
            };
        }
    }

    /// Releases GPUs, present or not. `None` is left when nothing is managed any more.
    pub(super) fn without(mut self, devices: &[Device], observation: &Observation) -> Option<Self> {
        let named = |gpu: &&Gpu| devices.iter().any(|device| device.matches(gpu));
        let gpus: Vec<&Gpu> = observation.gpus.iter().filter(named).collect();
        self.remove(|device| devices.contains(device) || gpus.iter().any(|gpu| device.matches(gpu)));
        let addresses: BTreeSet<PciAddress> = (gpus.iter().map(|gpu| gpu.address))
            .chain(devices.iter().filter_map(|device| match device {
                Device::Address(address) => Some(*address),
                _ => None,
            }))
            .collect();
        self.placements.retain(|address, _| !addresses.contains(address));
        if !addresses.is_empty() && self.entries.iter().any(|entry| entry.selector.devices.is_none()) {
            let selector = Selector::of(addresses.into_iter().map(Device::Address).collect());
            self.entries.push(SavedEntry { layout: String::new(), selector, want: None });
        }
        let manages = !self.wants(observation).is_empty() || !self.missing(observation).is_empty();
        manages.then_some(self)
    }

    /// Placements are known only after a job, so they do not tell one choice from another.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.layout == other.layout && self.entries == other.entries
    }

    fn remove(&mut self, is_gone: impl Fn(&Device) -> bool) {
        self.entries.retain_mut(|entry| {
            let Some(devices) = &mut entry.selector.devices else { return true };
            devices.retain(|device| !is_gone(device));
            !devices.is_empty()
        });
    }
}

/// An index shifts when a card goes missing, so it is saved as an address. A UUID means that very card.
fn pinned(gpu: &Gpu, named: &[Device]) -> Device {
    let by_uuid = named.iter().find(|device| matches!(device, Device::Uuid(_)) && device.matches(gpu));
    by_uuid.cloned().unwrap_or(Device::Address(gpu.address))
}
