//! Leases: instances that users hold for a while, and the requests for them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};
use strum::{Display, IntoStaticStr};

use super::{GpuRef, Holder, Holding, MemorySize, ParseError, PciAddress, ProfileName};

const LONGEST_NAME: usize = 63;

/// The kind of instance that a request asks for.
#[derive(Debug, Clone, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub enum LeaseProfile {
    Named(ProfileName),
    Memory(MemorySize),
}

impl fmt::Display for LeaseProfile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(profile) => profile.fmt(f),
            Self::Memory(size) => size.fmt(f),
        }
    }
}

impl FromStr for LeaseProfile {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if let Some(size) = MemorySize::parse(text) {
            return size.map(Self::Memory);
        }
        let expected = "a profile such as 1g.10gb or 3g, or a size such as 20gb; `migctl profiles` lists the profiles";
        let profile: ProfileName = text.parse().map_err(|_| ParseError::new(text, expected))?;
        match profile.compute_slices {
            None => Ok(Self::Named(profile)),
            Some(_) => Err(ParseError::new(text, format!("a whole instance; ask for {}", profile.gpu_instance()))),
        }
    }
}

/// A lease's name. It is safe as a file name and as a CDI device name, and is never taken for an id.
#[derive(Debug, Clone, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub struct LeaseName(String);

impl fmt::Display for LeaseName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for LeaseName {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let is_plain = |c: char| c.is_ascii_alphanumeric();
        let is_valid = text.len() <= LONGEST_NAME
            && text.chars().all(|c| is_plain(c) || "._-".contains(c))
            && text.starts_with(is_plain)
            && text.ends_with(is_plain);
        if !is_valid {
            let shown: String = text.chars().take(LONGEST_NAME + 1).collect();
            let rule = "letters, digits, `.`, `_` and `-`, with a letter or a digit at each end";
            return Err(ParseError::new(&shown, format!("a lease name: at most {LONGEST_NAME} {rule}")));
        }
        if text.chars().all(|c| c.is_ascii_digit()) {
            return Err(ParseError::new(text, format!("a lease name, since a number is an id; try job-{text}")));
        }
        Ok(Self(text.to_owned()))
    }
}

/// A request for a lease.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LeaseRequest {
    pub profile: LeaseProfile,
    pub name: Option<LeaseName>,
    /// If not empty, only these GPUs will do.
    pub gpus: Vec<GpuRef>,
    /// How long the lease lasts. `None` follows `leases.max-time`.
    pub duration: Option<Duration>,
    /// How long to wait for room.
    pub wait: Duration,
    /// The lease ends with the caller's process.
    pub bind: bool,
}

impl LeaseRequest {
    pub fn new(profile: LeaseProfile) -> Self {
        Self { profile, name: None, gpus: Vec::new(), duration: None, wait: Duration::ZERO, bind: false }
    }
}

/// The user behind a request about leases, as the kernel reports it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Account {
    pub uid: u32,
    /// The user's name, or the uid where there is none.
    pub user: String,
    pub pid: Option<u32>,
}

/// Where a lease stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum LeaseState {
    /// Its instance is being made.
    Starting,
    Active,
    /// Its time is up or its process has exited, and it ends once its instance is idle.
    Overdue,
    /// It has ended, and the driver has yet to destroy its instance.
    Releasing,
    /// Its instance went with a reboot or a driver reload, and has not come back.
    Missing,
    /// A word that a later release added.
    #[serde(other)]
    Unknown,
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
    pub profile: ProfileName,
    pub gpu: u32,
    pub address: PciAddress,
    pub start: u32,
    pub uuid: Option<String>,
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

    /// The lease as the holder of its instance.
    pub fn holding(&self) -> Holding {
        let holder = match (self.state, &self.problem) {
            (LeaseState::Releasing, Some(problem)) => {
                Holder::Lease { id: None, name: format!("the released {self} ({problem})") }
            }
            _ => Holder::Lease { id: Some(self.id), name: self.to_string() },
        };
        let instance = Some(format!("{} at {}", self.profile, self.start));
        Holding { gpu: self.gpu, address: self.address, instance, holder, reason: None }
    }
}

impl fmt::Display for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "lease {}", self.id)?;
        self.name.iter().try_for_each(|name| write!(f, " ({name})"))?;
        write!(f, " of {}", self.user.escape_debug())?;
        self.pid.iter().try_for_each(|pid| write!(f, " (PID {pid})"))
    }
}

/// A request in the queue.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitingRequest {
    /// From 1.
    pub position: u32,
    pub profile: String,
    pub name: Option<String>,
    pub user: String,
    pub uid: u32,
    pub pid: Option<u32>,
    pub since_usec: u64,
    /// When it gives up.
    pub until_usec: u64,
}

/// Who holds what, and who waits.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LeaseList {
    pub leases: Vec<Lease>,
    pub waiting: Vec<WaitingRequest>,
}
