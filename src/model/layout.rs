//! What an operator asks for.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Binding, Counts, Fault, Filter, Gpu, GpuRef, Lease, ListedInstance, PlacedInstance, ProfileName, known_items,
};

/// A name, with what GPUs should hold.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub name: String,
    /// Where entries overlap, the last one wins.
    pub entries: Vec<Entry>,
}

impl Layout {
    /// Whether every entry turns MIG off, and none makes a pool.
    pub fn only_disables(&self) -> bool {
        self.entries.iter().all(|entry| !entry.want.enabled() && !entry.want.is_pool())
    }
}

/// Some GPUs, and what each of them should hold.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "WireEntry", into = "WireEntry")]
pub struct Entry {
    pub selector: Selector,
    pub want: Want,
}

impl Entry {
    /// Whether it is for this GPU. With a want that suits any GPU, `all` includes those without MIG.
    pub fn selects(&self, gpu: &Gpu) -> bool {
        let is_for_any = self.selector.devices.is_none() && self.want.suits_any_gpu();
        self.selector.matches(gpu) || (is_for_any && self.selector.passes_filters(gpu))
    }
}

/// An entry in JSON. A pool is a key of its own, so that `want` keeps the values that the manual documents.
#[derive(Serialize, Deserialize)]
struct WireEntry {
    #[serde(flatten)]
    selector: Selector,
    want: Want,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    on_demand: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    slurm_shard: Option<ProfileName>,
}

impl From<Entry> for WireEntry {
    fn from(Entry { selector, want }: Entry) -> Self {
        Self {
            selector,
            want: want.fixed().clone(),
            on_demand: want.is_pool(),
            slurm_shard: want.slurm_shard().cloned(),
        }
    }
}

impl From<WireEntry> for Entry {
    fn from(WireEntry { selector, want, on_demand, slurm_shard }: WireEntry) -> Self {
        Self { selector, want: slurm_shard.map_or(if on_demand { want.pooled() } else { want }, Want::SlurmShards) }
    }
}

/// Which GPUs an entry is for.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selector {
    /// `None` is `all`: every GPU that supports MIG. [`Entry::selects`] adds the others for a want that suits them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub devices: Option<Vec<GpuRef>>,
    /// A GPU must match one of these, if there are any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub filters: Vec<Filter>,
}

impl Selector {
    pub fn of(devices: Vec<GpuRef>) -> Self {
        Self { devices: Some(devices), filters: Vec::new() }
    }

    pub fn matches(&self, gpu: &Gpu) -> bool {
        let named = match &self.devices {
            None => gpu.mig.is_some(),
            Some(devices) => devices.iter().any(|device| device.matches(gpu)),
        };
        named && self.passes_filters(gpu)
    }

    pub fn passes_filters(&self, gpu: &Gpu) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| filter.matches(gpu))
    }
}

/// What one GPU should hold. MIG is off with `Disabled`, `Whole` and a pool of `Disabled`, and otherwise on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Want {
    Disabled,
    /// MIG off, under a name. The GPUs that have the same name are one set of devices.
    Whole(Box<Binding>),
    /// The instances belong to another tool.
    Keep,
    Devices(Counts),
    /// As many of one profile as fit. Counted late, because old drivers list no profiles while MIG is off.
    Fill(ProfileName),
    /// 2 x 1g + 2g, and a 3g where the board has seven slices.
    Balanced,
    /// These instances at these places, as in a checkpoint or a rollback.
    Placed(Vec<PlacedInstance>),
    /// These instances, of which some have a name or no place. Build it with [`Want::listed`].
    Listed(Vec<ListedInstance>),
    /// These fixed instances, and the room beside them as a pool for leases. With `Disabled`, a pool of whole GPUs.
    Pool(Box<Want>),
    /// A pool of the whole GPU that serves only Slurm's jobs, each of whose shards is an instance of this profile.
    SlurmShards(ProfileName),
}

impl Want {
    /// The want for a list of instances. One with names is sorted, so that the order in a file makes no difference.
    pub fn listed(instances: impl IntoIterator<Item = impl Into<ListedInstance>>) -> Self {
        let mut instances: Vec<ListedInstance> = instances.into_iter().map(Into::into).collect();
        let placed = instances.iter().map(|it| it.start.filter(|_| it.binding.is_none()).map(|start| it.at(start)));
        placed.collect::<Option<_>>().map_or_else(
            || {
                instances.sort();
                Self::Listed(instances)
            },
            Self::Placed,
        )
    }

    /// Whether it asks for MIG to be on.
    pub fn enabled(&self) -> bool {
        !matches!(self.fixed(), Self::Disabled | Self::Whole(_))
    }

    /// The MIG mode that it asks of this GPU now.
    pub fn enabled_on(&self, gpu: &Gpu) -> bool {
        self.enabled() && !self.may_stay_off(gpu)
    }

    /// Whether a GPU without MIG can have it too.
    pub fn suits_any_gpu(&self) -> bool {
        *self.fixed() == Self::Disabled
    }

    /// Its names, each with its units.
    pub fn bindings(&self) -> Vec<&Binding> {
        match self.fixed() {
            Self::Whole(binding) => vec![binding],
            Self::Listed(instances) => instances.iter().flat_map(|instance| &instance.binding).collect(),
            _ => Vec::new(),
        }
    }

    /// The instance of this name.
    pub fn listed_as(&self, name: &str) -> Option<&ListedInstance> {
        let Self::Listed(instances) = self.fixed() else { return None };
        instances.iter().find(|instance| instance.name() == Some(name))
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.bindings().iter().any(|binding| binding.name == name)
    }

    pub fn has_names(&self) -> bool {
        !self.bindings().is_empty()
    }

    pub fn has_units(&self) -> bool {
        self.bindings().iter().any(|binding| !binding.units.is_empty())
    }

    /// The same with a GPU's index in place of each `%g`.
    pub fn for_gpu(&self, index: u32) -> Self {
        let fill = |it: &ListedInstance| ListedInstance {
            binding: it.binding.as_ref().map(|binding| binding.for_gpu(index)),
            ..it.clone()
        };
        match self {
            Self::Whole(binding) => Self::Whole(binding.for_gpu(index).into()),
            Self::Listed(instances) => Self::listed(instances.iter().map(fill)),
            Self::Pool(fixed) => fixed.for_gpu(index).pooled(),
            other => other.clone(),
        }
    }

    /// These instances in place of its own. A name keeps the units that it has here, and a pool stays.
    pub fn with_instances(&self, instances: impl IntoIterator<Item = impl Into<ListedInstance>>) -> Self {
        let with_units = |mut instance: ListedInstance| {
            let own = self.bindings().into_iter().find(|binding| Some(&*binding.name) == instance.name());
            instance.binding = own.cloned().or(instance.binding);
            instance
        };
        let fixed = Self::listed(instances.into_iter().map(Into::into).map(with_units));
        if self.is_pool() { fixed.pooled() } else { fixed }
    }

    /// Whether it has a pool of any kind: of instances, of whole GPUs, or for Slurm's jobs.
    pub fn is_pool(&self) -> bool {
        matches!(self, Self::Pool(_) | Self::SlurmShards(_))
    }

    pub fn slurm_shard(&self) -> Option<&ProfileName> {
        if let Self::SlurmShards(profile) = self { Some(profile) } else { None }
    }

    /// Whether it is a pool that keeps MIG off, and so gives only whole GPUs.
    pub fn is_whole_pool(&self) -> bool {
        self.is_pool() && !self.enabled()
    }

    /// Whether it asks for any instance.
    pub fn has_instances(&self) -> bool {
        match self.fixed() {
            Self::Disabled | Self::Whole(_) | Self::Keep => false,
            Self::Devices(counts) => counts.values().any(|count| *count > 0),
            Self::Placed(instances) => !instances.is_empty(),
            _ => true,
        }
    }

    /// Whether it is met by a GPU whose MIG is off for leases. The next lease of an instance turns MIG on again.
    pub fn may_stay_off(&self, gpu: &Gpu) -> bool {
        gpu.is_off_for_leases && self.is_pool() && self.enabled() && !self.has_instances()
    }

    /// Whether its pool may have this lease. Slurm counts on all of a GPU that has shards.
    pub fn admits(&self, lease: &Lease) -> bool {
        self.slurm_shard().is_none() || lease.job.is_some() || lease.has_ended()
    }

    /// What it asks for apart from a pool.
    pub fn fixed(&self) -> &Self {
        static NO_INSTANCES: Want = Want::Devices(Counts::new());
        match self {
            Self::Pool(fixed) => fixed.fixed(),
            Self::SlurmShards(_) => &NO_INSTANCES,
            _ => self,
        }
    }

    /// The same with a pool beside it.
    pub fn pooled(self) -> Self {
        if self.is_pool() { self } else { Self::Pool(Box::new(self)) }
    }

    /// The want for its MIG mode alone.
    pub fn mode_only(&self) -> Self {
        if self.enabled() { Self::Keep } else { Self::Disabled }
    }
}

/// A layout that can be asked for by name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownLayout {
    #[serde(flatten)]
    pub layout: Layout,
    /// The file that defines it; `None` if it is generated from the hardware.
    pub file: Option<String>,
}

/// The layouts that have names, and those that could not be read.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayoutList {
    /// Shared, because each answer is a list of its own, and there may be thousands.
    #[serde(deserialize_with = "known_items")]
    pub layouts: Vec<Arc<KnownLayout>>,
    /// Files that could not be read, and why.
    pub warnings: Vec<String>,
    /// The layouts that have a mistake, by name, and the files that do not parse, by path.
    pub broken: BTreeMap<String, Fault>,
}
