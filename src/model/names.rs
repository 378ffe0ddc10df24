//! Names that a layout gives to instances, and the units that it binds to them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::Display;

use super::{LeaseName, MemorySize, ParseError, PciAddress, ProfileName};

/// In a name or a unit, this stands for the index of the GPU.
pub const GPU_PLACEHOLDER: &str = "%g";

/// A name, with the units that run on its devices.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Binding {
    pub name: String,
    /// Sorted, so that their order in a file makes no difference.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub units: Vec<String>,
}

/// The name that each unit is bound to. `None` is a unit whose name has gone, and which therefore stays down.
pub type Bindings = BTreeMap<String, Option<String>>;

impl Binding {
    /// A name with no units.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), units: Vec::new() }
    }

    /// The same with a GPU's index in place of each `%g`.
    pub fn for_gpu(&self, index: u32) -> Self {
        let fill = |text: &String| text.replace(GPU_PLACEHOLDER, &index.to_string());
        let mut units: Vec<String> = self.units.iter().map(fill).collect();
        units.sort();
        Self { name: fill(&self.name), units }
    }
}

/// Checks an instance's name. It follows the rules of a lease's, and commands must not mistake it for a device.
pub fn check_instance_name(text: &str) -> Result<(), ParseError> {
    let as_lease = text.parse::<LeaseName>();
    as_lease.map_err(|error| ParseError { expected: error.expected.replacen("a lease name", "a name", 1), ..error })?;
    let is_id = |id: &str| id.len() >= 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    let bare = text.get(..4).filter(|it| it.eq_ignore_ascii_case("MIG-") || it.eq_ignore_ascii_case("GPU-"));
    let reading = match text {
        _ if text.parse::<ProfileName>().is_ok() => "a profile",
        _ if MemorySize::parse(text).is_some() => "a size",
        _ if is_id(&text[bare.map_or(0, str::len)..]) => "a UUID",
        _ => return Ok(()),
    };
    Err(ParseError::new(text, format!("a name, since it reads as {reading}; choose a word such as chat")))
}

/// How a bound unit stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum ServiceState {
    Active,
    Starting,
    /// It has ended, and systemd is about to start it again.
    Restarting,
    Failed,
    Stopped,
    /// The host has no such unit, or it is masked.
    Absent,
    /// systemd could not be asked, or this is a word that a later release added.
    #[serde(other)]
    Unknown,
}

impl ServiceState {
    /// Whether it has a process, or is about to have one.
    pub fn runs(self) -> bool {
        matches!(self, Self::Active | Self::Starting | Self::Restarting)
    }

    /// Whether it should run and cannot.
    pub fn has_failed(self) -> bool {
        matches!(self, Self::Restarting | Self::Failed)
    }
}

/// A bound unit.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceStatus {
    pub unit: String,
    pub state: ServiceState,
    /// Whether a boot starts it.
    pub enabled: bool,
}

/// A GPU instance that has a name, or one GPU of a name for whole GPUs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedDevice {
    pub gpu: u32,
    pub address: PciAddress,
    /// `None`, like `start`, for a whole GPU.
    pub profile: Option<ProfileName>,
    pub start: Option<u32>,
    /// Those of its MIG devices, or the GPU's own.
    pub uuids: Vec<String>,
}

/// A name, with its devices and its units.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NameStatus {
    pub name: String,
    /// Empty while its instance does not exist.
    pub devices: Vec<NamedDevice>,
    pub units: Vec<ServiceStatus>,
    /// Why nothing can start on it now.
    pub problem: Option<String>,
}

impl NameStatus {
    /// A line for each enabled unit that is not active on its instance.
    pub fn outages(&self) -> impl Iterator<Item = String> {
        self.units.iter().filter(|service| service.enabled).filter_map(|ServiceStatus { unit, state, .. }| {
            match (&self.problem, state) {
                (Some(problem), _) => Some(format!("{unit} cannot run on {}: {problem}", self.name)),
                (None, ServiceState::Active) => None,
                (None, _) => Some(format!("{unit} on {} is {state}; see `journalctl -u {unit}`", self.name)),
            }
        })
    }
}

/// What a plan does to a name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum NameFate {
    Kept,
    New,
    /// It gets other devices, because the layout asks for that or its own are gone.
    Changed,
    /// It gets the same profile at another place, to make room.
    Moved,
    Gone,
    /// A word that a later release added.
    #[serde(other)]
    Unknown,
}

/// A name in a plan.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlannedName {
    pub name: String,
    pub fate: NameFate,
}

/// A time in which some GPUs' units stay down, as for a driver upgrade.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Maintenance {
    /// Empty if it is for the whole host.
    pub gpus: Vec<PciAddress>,
    pub reason: String,
    pub requested_by: String,
    pub since_usec: u64,
}

impl Maintenance {
    pub fn is_for_whole_host(&self) -> bool {
        self.gpus.is_empty()
    }

    pub fn covers(&self, address: PciAddress) -> bool {
        self.is_for_whole_host() || self.gpus.contains(&address)
    }

    /// The word, with the reason if there is one.
    pub fn describe(&self) -> String {
        if self.reason.is_empty() { "maintenance".to_owned() } else { format!("maintenance ({})", self.reason) }
    }
}
