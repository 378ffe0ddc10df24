//! Sets of instances, as both the hardware and a layout describe them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Binding, ProfileName};

/// MIG devices by profile. No count is zero.
pub type Counts = BTreeMap<ProfileName, u32>;

/// A GPU instance without the ids that the driver hands out.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PlacedInstance {
    pub profile: ProfileName,
    pub start: u32,
    /// The slices of each compute instance, widest first.
    pub compute: Vec<u32>,
    /// The `NVML_COMPUTE_INSTANCE_PROFILE_*` constant of its only compute instance, where that is not the usual one of
    /// its width. There are two of 7 slices, of which one is tuned for NVLink, and two of 1 slice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compute_profile: Option<u32>,
    /// The name that a layout gives it. Only plans and saved placements have one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

impl PlacedInstance {
    /// An instance whose compute instances have the usual profiles.
    pub fn new(profile: ProfileName, start: u32, compute: Vec<u32>) -> Self {
        Self { profile, start, compute, compute_profile: None, name: None }
    }

    /// The same as the hardware has it, which is with no name.
    pub fn unnamed(&self) -> Self {
        Self { name: None, ..self.clone() }
    }
}

/// An item of `mig-instances`: a GPU instance that may have a name, and may leave its place to the planner.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ListedInstance {
    #[serde(default, flatten, skip_serializing_if = "Option::is_none")]
    pub binding: Option<Binding>,
    pub profile: ProfileName,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<u32>,
    /// As in [`PlacedInstance`].
    pub compute: Vec<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compute_profile: Option<u32>,
}

impl ListedInstance {
    /// An instance with no place, and one compute instance of the width that `device` names.
    pub fn of_device(device: &ProfileName, binding: Option<Binding>) -> Self {
        Self {
            binding,
            profile: device.gpu_instance(),
            start: None,
            compute: vec![device.width()],
            compute_profile: None,
        }
    }

    pub fn name(&self) -> Option<&str> {
        self.binding.as_ref().map(|binding| binding.name.as_str())
    }

    /// The instance at a place.
    pub fn at(&self, start: u32) -> PlacedInstance {
        let (profile, compute, name) = (self.profile.clone(), self.compute.clone(), self.name().map(str::to_owned));
        PlacedInstance { profile, start, compute, compute_profile: self.compute_profile, name }
    }
}

impl From<PlacedInstance> for ListedInstance {
    fn from(PlacedInstance { profile, start, compute, compute_profile, name }: PlacedInstance) -> Self {
        Self { binding: name.map(Binding::new), profile, start: Some(start), compute, compute_profile }
    }
}
