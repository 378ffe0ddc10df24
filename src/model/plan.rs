//! The steps from what is to what is wanted.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::Display;

use super::{Fault, Holding, NameFate, PciAddress, PlacedInstance, Placement, PlannedName, ProfileName, RebootPolicy};

/// One driver change. A GPU instance is named by its first slice, since a new one has no id yet.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "kebab-case")]
pub enum Step {
    DestroyCompute {
        profile: ProfileName,
        start: u32,
        id: u32,
    },
    DestroyInstance {
        profile: ProfileName,
        start: u32,
    },
    SetMode {
        enabled: bool,
    },
    CreateInstance {
        profile: ProfileName,
        profile_id: u32,
        placement: Placement,
    },
    /// `profile` names the MIG device, so its `width` is the compute instance's slices.
    CreateCompute {
        profile: ProfileName,
        start: u32,
        /// As in [`PlacedInstance`].
        #[serde(default, skip_serializing_if = "Option::is_none")]
        compute_profile: Option<u32>,
    },
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DestroyCompute { profile, start, .. } => write!(f, "destroy compute instance {profile} at {start}"),
            Self::DestroyInstance { profile, start } => write!(f, "destroy GPU instance {profile} at {start}"),
            Self::SetMode { enabled: true } => f.write_str("turn MIG on"),
            Self::SetMode { enabled: false } => f.write_str("turn MIG off"),
            Self::CreateInstance { profile, placement, .. } => {
                write!(f, "create GPU instance {profile} at {}", placement.start)
            }
            Self::CreateCompute { profile, start, compute_profile } => {
                write!(f, "create compute instance {profile} at {start}")?;
                compute_profile.map_or(Ok(()), |index| write!(f, " with compute profile {index}"))
            }
        }
    }
}

/// What a plan does to a GPU instance.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Fate {
    Kept,
    /// The GPU instance stays and its compute instances change.
    Resplit,
    New,
    Removed,
    /// A word that a later release added.
    #[serde(other)]
    Unknown,
}

/// A GPU instance in a plan.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlannedInstance {
    /// As it will be, or as it was if it is removed.
    #[serde(flatten)]
    pub instance: PlacedInstance,
    pub size: u32,
    pub fate: Fate,
    pub busy: bool,
    /// The lease that it belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<u64>,
}

/// What an apply would do to one GPU.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuPlan {
    pub index: u32,
    pub address: PciAddress,
    pub name: String,
    /// The length of the placement axis; 0 where the driver lists no profiles.
    pub memory_slices: u32,
    pub enabled_before: bool,
    pub enabled_after: bool,
    /// The driver lists no profiles while MIG is off, so the instances are planned after the mode change.
    pub provisional: bool,
    /// Whether the room that is left will be a pool.
    #[serde(default)]
    pub on_demand: bool,
    /// The name that the whole GPU will have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance_name: Option<String>,
    /// The lease that has the whole GPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<u64>,
    pub instances: Vec<PlannedInstance>,
    /// Destroys, then the mode, then creates.
    #[serde(deserialize_with = "super::known_items")]
    pub steps: Vec<Step>,
    /// The holders of the fewest busy instances that are in the way. The steps wait for these to end.
    pub blockers: Vec<Holding>,
}

impl GpuPlan {
    pub fn changes_mode(&self) -> bool {
        self.enabled_before != self.enabled_after
    }

    /// The instances that exist once the steps have run.
    pub fn outcome(&self) -> Vec<PlacedInstance> {
        let remaining = self.instances.iter().filter(|planned| planned.fate != Fate::Removed);
        remaining.map(|planned| planned.instance.clone()).collect()
    }

    /// The same without the leased ones.
    pub fn fixed_outcome(&self) -> Vec<PlacedInstance> {
        let remaining =
            self.instances.iter().filter(|planned| planned.fate != Fate::Removed && planned.lease.is_none());
        remaining.map(|planned| planned.instance.clone()).collect()
    }
}

/// What an apply would do to the host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    pub layout: String,
    /// Whether any GPU would change.
    pub changes: bool,
    /// Whether the saved choice would change.
    pub saves: bool,
    pub provisional: bool,
    /// Every selected GPU, changed or not.
    pub gpus: Vec<GpuPlan>,
    /// What becomes of each name on those GPUs.
    #[serde(default)]
    pub names: Vec<PlannedName>,
    pub units: PlannedUnits,
    pub blockers: Vec<Holding>,
    /// Why a scheduler would have an apply refused now, apart from the blockers.
    #[serde(default)]
    pub refusal: Option<Fault>,
    /// What `force` would override: each holder that would be harmed, and each refusal.
    #[serde(default)]
    pub forced: Vec<String>,
    /// GPUs whose mode change takes a reset.
    pub reset: Vec<PciAddress>,
    pub reboot_likely: bool,
    /// The policy that an apply would follow.
    pub reboot: RebootPolicy,
    /// For a request with `working-pods`, what would hold a reboot once the pods have gone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reboot_obstacle: Option<String>,
    pub warnings: Vec<String>,
    /// Pass it as `expect-plan` to apply these very changes or none.
    pub digest: String,
}

impl Plan {
    /// Whether a GPU or a name would change.
    pub fn differs(&self) -> bool {
        self.changes || self.names.iter().any(|name| name.fate != NameFate::Kept)
    }
}

/// A layout with its plan, or with the reason why it cannot be applied.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckedLayout {
    pub layout: String,
    pub plan: Option<Plan>,
    pub error: Option<Fault>,
}

impl CheckedLayout {
    /// The most layouts that one call may check.
    pub const MOST_PER_CALL: usize = 32;

    pub fn new(layout: &str, result: Result<Plan, Fault>) -> Self {
        let error = result.as_ref().err().cloned();
        Self { layout: layout.to_owned(), plan: result.ok(), error }
    }
}

/// The units that an apply would run or stop.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlannedUnits {
    pub before: Vec<String>,
    /// Running clients and services, with their dependents and triggers. They are started again afterwards, but for a
    /// service whose name goes.
    pub stop: Vec<String>,
    pub refresh: Vec<String>,
    /// The services that start on a new instance, whether or not they ran before.
    #[serde(default)]
    pub start: Vec<String>,
    pub after: Vec<String>,
}
