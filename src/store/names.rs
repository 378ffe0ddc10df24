//! `names.json`, in the runtime folder: the devices that each name of the layout has in this boot.

use serde::{Deserialize, Serialize};

use super::error::StoreError;
use super::files::Store;
use super::format::Format;
use super::job_record::{JobRecord, JobState};
use super::record::Record;
use super::state::State;
use crate::model::{Bindings, Gpu, PciAddress, ProfileName};

/// A name with its devices. Those of its units that run were started on these devices, or found on them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NameRecord {
    pub name: String,
    pub units: Vec<String>,
    /// One GPU instance, or some whole GPUs.
    pub parts: Vec<NamePart>,
}

/// A GPU instance or a whole GPU, with all that its files need.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamePart {
    pub address: PciAddress,
    /// `None`, like the profile, for a whole GPU.
    pub start: Option<u32>,
    pub profile: Option<ProfileName>,
    pub uuids: Vec<String>,
    pub gpu_minor: Option<u32>,
    pub cap_minors: Vec<u32>,
}

impl NamePart {
    /// The instance that starts at a slice, or the whole GPU. `None` if no program could run there.
    pub fn of(gpu: &Gpu, start: Option<u32>) -> Option<Self> {
        let (address, gpu_minor) = (gpu.address, gpu.minor);
        let whole =
            Self { address, start, profile: None, uuids: vec![gpu.uuid.clone()], gpu_minor, cap_minors: Vec::new() };
        let Some(start) = start else { return gpu.mig.as_ref().is_some_and(|mig| !mig.enabled).then_some(whole) };
        let instance = gpu.instance_at(start).filter(|it| it.lease.is_none() && !it.compute.is_empty())?;
        let minors = instance.compute.iter().map(|compute| compute.cap_minor);
        Some(Self {
            profile: Some(instance.profile.clone()),
            uuids: instance.compute.iter().map(|compute| compute.uuid.clone()).collect::<Option<_>>()?,
            cap_minors: [instance.cap_minor].into_iter().chain(minors).flatten().collect(),
            ..whole
        })
    }

    /// Whether one of these GPUs still has it. A UUID alone does not tell, because the driver reuses them.
    pub fn is_on(&self, gpus: &[Gpu]) -> bool {
        let now = gpus.iter().find(|gpu| gpu.address == self.address).and_then(|gpu| Self::of(gpu, self.start));
        now.is_some_and(|now| now.profile == self.profile && now.uuids == self.uuids)
    }
}

impl NameRecord {
    pub fn uuids(&self) -> Vec<String> {
        self.parts.iter().flat_map(|part| part.uuids.clone()).collect()
    }

    /// Whether all its devices still exist.
    pub fn is_intact(&self, gpus: &[Gpu]) -> bool {
        self.parts.iter().all(|part| part.is_on(gpus))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct NamesFile {
    names: Vec<NameRecord>,
}

impl Format for NamesFile {
    const FILE: &str = "names.json";
    const VERSION: u32 = 1;
}

impl Record for NamesFile {}

impl Store {
    /// The names of this boot. A file that cannot be read counts as none, which shows as drift that a job mends.
    pub fn names(&self) -> Vec<NameRecord> {
        self.record::<NamesFile>().ok().flatten().unwrap_or_default().names
    }

    /// Whether a layout has this name now, or is saved with it, or is being applied with it.
    pub fn is_layout_name(&self, name: &str) -> bool {
        let State { running, parked, .. } = self.load::<State>().value;
        running.iter().chain(&parked).flat_map(|job| job.target.values()).any(|want| want.has_name(name))
            || self.names().iter().any(|record| record.name == name)
            || self.choice().ok().flatten().is_some_and(|choice| choice.gpus_named(name).next().is_some())
    }

    /// Replaces the names of this boot. Only the holder of the job lock may.
    pub fn set_names(&self, names: Vec<NameRecord>) -> Result<(), StoreError> {
        if names == self.names() { Ok(()) } else { self.save_record(&NamesFile { names }) }
    }

    /// The bindings that systemd is to have: those of a job that is under way or that this boot will finish, and
    /// otherwise those of the saved choice.
    pub fn bindings(&self, boot_id: &str) -> Bindings {
        use JobState::*;
        let State { running, parked, .. } = self.load::<State>().value;
        let is_in_force = |job: &JobRecord| match job.state {
            Changing | StartingServices | Verified => job.boot_id == boot_id,
            Rebooting => true,
            Parked => job.boot_id != boot_id,
            Preparing | RollingBack => false,
        };
        let of_job = running.into_iter().chain(parked).filter(is_in_force).find_map(|job| job.choice);
        of_job.or_else(|| self.choice().ok()?).map(|choice| choice.bindings()).unwrap_or_default()
    }
}
