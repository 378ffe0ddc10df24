//! `selected.toml`: the layout that was verified last, which every boot brings back.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::model::{Binding, Bindings, Gpu, GpuRef, PciAddress, PlacedInstance, Selector, Want};

/// What each of some GPUs should hold.
pub type Wants = BTreeMap<PciAddress, Want>;

/// The saved choice.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    /// The name last applied.
    pub layout: String,
    /// The `layout` setting at the time, to notice when it changes.
    pub configured: Option<Configured>,
    /// The last entry that selects a GPU decides for it.
    pub entries: Vec<SavedEntry>,
    /// The instances of each managed GPU. A boot puts them and their names back at the same places, and a missing card
    /// is noticed by its address here.
    #[serde(default)]
    pub placements: BTreeMap<PciAddress, Vec<PlacedInstance>>,
    /// The units that were bound, and that no entry names any more. They stay down, since they would otherwise start
    /// on another's instance.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub retired: BTreeSet<String>,
}

impl Choice {
    /// Version 2 added pools and profile ids, version 3 names and their units, and version 4 pools of whole GPUs and
    /// Slurm's pools.
    pub(super) const VERSION: u32 = 4;

    /// The layout's name, or all the names if the GPUs have different layouts.
    pub fn names(&self) -> String {
        let names: BTreeSet<&str> = self.entries.iter().map(|entry| entry.layout.as_str()).collect();
        if names.len() > 1 { Vec::from_iter(names).join("; ") } else { self.layout.clone() }
    }

    /// The name of the layout that manages this GPU, and what it asks of the GPU. A GPU without MIG is managed only
    /// as a pool.
    pub fn decides(&self, gpu: &Gpu) -> Option<(&str, &Want)> {
        let entry = self.entries.iter().rfind(|entry| entry.selector.matches(gpu))?;
        Some((&entry.layout, entry.want.as_ref().filter(|want| gpu.mig.is_some() || want.is_whole_pool())?))
    }

    pub fn has_pool(&self, gpu: &Gpu) -> bool {
        self.decides(gpu).is_some_and(|(_, want)| want.is_pool())
    }

    /// Whether this GPU's pool serves Slurm's jobs, and nobody else.
    pub fn serves_slurm(&self, gpu: &Gpu) -> bool {
        self.decides(gpu).is_some_and(|(_, want)| want.slurm_shard().is_some())
    }

    /// Whether any entry has a pool, even an entry for a GPU that this host lacks.
    pub fn has_any_pool(&self) -> bool {
        self.entries.iter().any(|entry| entry.want.as_ref().is_some_and(Want::is_pool))
    }

    /// Every name with its units. An entry with names is saved for one GPU, so a name that covers several whole GPUs
    /// comes once for each of them.
    pub fn instance_names(&self) -> impl Iterator<Item = &Binding> {
        self.entries.iter().flat_map(|entry| &entry.want).flat_map(Want::bindings)
    }

    /// The GPUs that have this name, present or not.
    pub fn gpus_named<'c>(&'c self, name: &str) -> impl Iterator<Item = &'c GpuRef> {
        let entries = self.entries.iter().filter(move |entry| entry.want.as_ref().is_some_and(|it| it.has_name(name)));
        entries.flat_map(|entry| entry.selector.devices.iter().flatten())
    }

    /// The name that each unit is bound to.
    pub fn bindings(&self) -> Bindings {
        let bound =
            self.instance_names().flat_map(|it| it.units.iter().map(|unit| (unit.clone(), Some(it.name.clone()))));
        self.retired.iter().map(|unit| (unit.clone(), None)).chain(bound).collect()
    }

    /// Notes which of the units that `earlier` binds or keeps down have no name in this choice.
    pub fn retire_units_of(&mut self, earlier: &Self) {
        self.retired.clear();
        let bound = self.bindings();
        self.retired = earlier.bindings().into_keys().filter(|unit| !bound.contains_key(unit)).collect();
    }

    /// Whether both choices ask for the same layout. Placements are not compared, because they are known only after a
    /// job.
    pub fn is_same(&self, other: &Self) -> bool {
        self.layout == other.layout && self.entries == other.entries
    }
}

/// A value of the `layout` setting.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Configured {
    pub name: String,
    /// A digest of its entries, if `layouts.d` defines it.
    pub definition: Option<String>,
}

/// What one layout asked of some GPUs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedEntry {
    pub layout: String,
    #[serde(flatten)]
    pub selector: Selector,
    /// What the GPUs should hold. `None` excludes them from an earlier entry for `all`.
    pub want: Option<Want>,
}
