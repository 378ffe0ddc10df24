//! Which entries of a layout match each GPU, in a time that does not grow with entries times GPUs times filters.

use std::collections::HashMap;

use crate::model::{Entry, Gpu, GpuRef, Layout};

/// The entries that select one GPU.
#[derive(Clone, Copy, Default)]
pub struct Match<'a> {
    pub last: Option<&'a Entry>,
    /// An earlier entry selects it too.
    pub overlaps: bool,
}

/// A host's GPUs under each of their names.
pub struct Directory<'a> {
    gpus: &'a [Gpu],
    positions: HashMap<GpuRef, usize>,
}

impl<'a> Directory<'a> {
    pub fn new(gpus: &'a [Gpu]) -> Self {
        let names = |(position, gpu): (usize, &Gpu)| {
            [GpuRef::Index(gpu.index), GpuRef::Address(gpu.address), GpuRef::Uuid(gpu.uuid.to_ascii_lowercase())]
                .map(|name| (name, position))
        };
        Self { gpus, positions: gpus.iter().enumerate().rev().flat_map(names).collect() }
    }

    pub fn position(&self, device: &GpuRef) -> Option<usize> {
        match device {
            GpuRef::Uuid(uuid) => self.positions.get(&GpuRef::Uuid(uuid.to_ascii_lowercase())).copied(),
            _ => self.positions.get(device).copied(),
        }
    }

    /// The match of each GPU, in their order. It gives what `Entry::selects` gives.
    pub fn matches<'l>(&self, layout: &'l Layout) -> Vec<Match<'l>> {
        // A filter looks only at the model, so each is tried once for all the GPUs of one.
        let model = |gpu: &'a Gpu| (gpu.device_id, gpu.subsystem_id, &gpu.name);
        let first_alike = |gpu: &'a Gpu| self.gpus.iter().take_while(|other| model(other) != model(gpu)).count();
        let models: Vec<usize> = self.gpus.iter().map(first_alike).collect();
        let every: Vec<usize> = (0..self.gpus.len()).collect();
        let with_mig: Vec<usize> = (0..self.gpus.len()).filter(|at| self.gpus[*at].mig.is_some()).collect();

        let mut matches = vec![Match::default(); self.gpus.len()];
        let mut passes = vec![None; self.gpus.len()];
        for entry in &layout.entries {
            let all = if entry.want.suits_any_gpu() { &every } else { &with_mig };
            let named = entry.selector.devices.as_ref().map(|devices| self.positions(devices));
            passes.fill(None);
            for &at in named.as_ref().unwrap_or(all) {
                let passes_filters = || entry.selector.passes_filters(&self.gpus[at]);
                if *passes[models[at]].get_or_insert_with(passes_filters) {
                    matches[at] = Match { last: Some(entry), overlaps: matches[at].last.is_some() };
                }
            }
        }
        matches
    }

    fn positions(&self, devices: &[GpuRef]) -> Vec<usize> {
        let mut positions: Vec<usize> = devices.iter().filter_map(|device| self.position(device)).collect();
        positions.sort_unstable();
        positions.dedup();
        positions
    }
}
