//! `selected.toml`: the layout that was verified last, which every boot brings back.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::model::{Gpu, PciAddress, PlacedInstance, Selector, Want};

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
    /// The instances of each managed GPU. A boot puts them back at the same places, and a missing card is noticed by
    /// its address here.
    #[serde(default)]
    pub placements: BTreeMap<PciAddress, Vec<PlacedInstance>>,
}

impl Choice {
    /// Version 2 added pools and profile ids.
    pub(super) const VERSION: u32 = 2;

    /// The layout's name, or all the names if the GPUs have different layouts.
    pub fn names(&self) -> String {
        let names: BTreeSet<&str> = self.entries.iter().map(|entry| entry.layout.as_str()).collect();
        if names.len() > 1 { Vec::from_iter(names).join("; ") } else { self.layout.clone() }
    }

    /// The name of the layout that manages this GPU, and what it asks of the GPU.
    pub fn decides(&self, gpu: &Gpu) -> Option<(&str, &Want)> {
        let entry = self.entries.iter().rfind(|entry| gpu.mig.is_some() && entry.selector.matches(gpu))?;
        Some((&entry.layout, entry.want.as_ref()?))
    }

    pub fn has_pool(&self, gpu: &Gpu) -> bool {
        self.decides(gpu).is_some_and(|(_, want)| want.is_pool())
    }

    /// Whether any entry has a pool, even an entry for a GPU that this host lacks.
    pub fn has_any_pool(&self) -> bool {
        self.entries.iter().any(|entry| entry.want.as_ref().is_some_and(Want::is_pool))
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
