//! Leases, which are devices that users hold for a while, as clients see them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};
use strum::{Display, IntoStaticStr};

use super::{Holder, Holding, ParseError, PciAddress, ProfileName, join};

/// The word for a whole GPU, where a profile would stand.
pub const WHOLE_GPU: &str = "gpu";

/// What a leased device is.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub enum DeviceProfile {
    Instance(ProfileName),
    /// A whole GPU, with MIG off.
    #[default]
    Whole,
}

impl DeviceProfile {
    pub fn instance(&self) -> Option<&ProfileName> {
        if let Self::Instance(profile) = self { Some(profile) } else { None }
    }
}

impl fmt::Display for DeviceProfile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.instance().map_or(WHOLE_GPU.to_owned(), ToString::to_string).fmt(f)
    }
}

impl FromStr for DeviceProfile {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text == WHOLE_GPU { Ok(Self::Whole) } else { text.parse().map(Self::Instance) }
    }
}

/// Profiles as a request spells them, such as `3g,1g:2`.
pub fn with_counts<T: fmt::Display + PartialEq>(profiles: &[T]) -> String {
    let spell = |run: &[T]| match run {
        [first, _, ..] => format!("{first}:{}", run.len()),
        _ => join(run, ""),
    };
    join(profiles.chunk_by(T::eq).map(spell), ",")
}

/// Where a lease stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum LeaseState {
    /// Its devices are being made.
    Starting,
    Active,
    /// Its time is up or its process has exited, and it ends once nothing holds it.
    Overdue,
    /// It has ended, and the driver has yet to destroy its instance.
    Releasing,
    /// Its instance went with a reboot or a driver reload, and has not come back.
    Missing,
    /// A word that a later release added.
    #[serde(other)]
    Unknown,
}

/// One device of a lease.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseDevice {
    pub profile: DeviceProfile,
    pub gpu: u32,
    pub address: PciAddress,
    pub start: u32,
    pub uuid: Option<String>,
}

impl LeaseDevice {
    /// The instance and its place, such as `3g.40gb at 4`. `None` for a whole GPU.
    fn instance(&self) -> Option<String> {
        self.profile.instance().map(|profile| format!("{profile} at {}", self.start))
    }
}

impl fmt::Display for LeaseDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = self.instance().map_or("all of".to_owned(), |instance| format!("{instance} on"));
        write!(f, "{part} GPU {}", self.gpu)
    }
}

/// A lease, as clients see it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub id: u64,
    pub name: Option<String>,
    pub user: String,
    pub uid: u32,
    /// The process that it ends with, if there is one.
    pub pid: Option<u32>,
    /// The id of the Slurm job that it is for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<u32>,
    /// The command line of that process. Only the list of leases has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// The first of `devices`. In a read of the GPUs, it is the device that the lease is marked on.
    #[serde(flatten)]
    pub device: LeaseDevice,
    #[serde(default)]
    pub devices: Vec<LeaseDevice>,
    pub since_usec: u64,
    pub expires_usec: Option<u64>,
    pub state: LeaseState,
    /// Why it is not `active`.
    pub problem: Option<String>,
    pub warnings: Vec<String>,
}

impl Lease {
    /// Whether `word` is its id or its name.
    pub fn is_called(&self, word: &str) -> bool {
        word.parse() == Ok(self.id) || self.name.as_deref() == Some(word)
    }

    /// Whether its instance is only left over, so that a job may destroy it.
    pub fn has_ended(&self) -> bool {
        self.state == LeaseState::Releasing
    }

    /// The lease as the holder of its device.
    pub fn holding(&self) -> Holding {
        let device = &self.device;
        let holder = Holder::Lease { id: Some(self.id), name: self.to_string(), is_for_job: self.job.is_some() };
        Holding { gpu: device.gpu, address: device.address, instance: device.instance(), holder, reason: None }
    }

    /// The profiles of its devices, such as `3g.40gb,1g.10gb:2`.
    pub fn profiles(&self) -> String {
        with_counts(&Vec::from_iter(self.devices.iter().map(|device| &device.profile)))
    }

    /// Each device with its place.
    pub fn places(&self) -> String {
        join(&self.devices, ", ")
    }
}

impl fmt::Display for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "lease {}", self.id)?;
        self.name.iter().try_for_each(|name| write!(f, " ({name})"))?;
        write!(f, " of {}", self.user.escape_debug())?;
        self.job.iter().try_for_each(|job| write!(f, " (Slurm job {job})"))?;
        self.pid.iter().try_for_each(|pid| write!(f, " (PID {pid})"))
    }
}

/// A request in the queue.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitingRequest {
    /// The id that its lease will have.
    #[serde(default)]
    pub id: u64,
    /// From 1.
    pub position: u32,
    pub profile: String,
    pub name: Option<String>,
    pub user: String,
    pub uid: u32,
    pub pid: Option<u32>,
    pub since_usec: u64,
    /// When it gives up, if ever.
    pub until_usec: Option<u64>,
    /// Whether its user has to hold less first, however much is free.
    #[serde(default, rename = "over_quota")]
    pub is_over_quota: bool,
}

/// Who holds what, and who waits.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LeaseList {
    pub leases: Vec<Lease>,
    pub waiting: Vec<WaitingRequest>,
    /// What the pools have free. Only the list of leases has it, and only on a host with a pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free: Option<Vec<FreeDevices>>,
    /// The caller's share and limits. Only the list of leases has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quota: Option<Quota>,
}

/// How many more devices of one profile fit, if no other profile is taken.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FreeDevices {
    pub profile: DeviceProfile,
    pub count: u32,
}

/// One user's share, and the limits on it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    pub uid: u32,
    /// In sevenths of a GPU.
    pub slices: u32,
    pub max_slices: Option<u32>,
    pub max_time_usec: Option<u64>,
}
