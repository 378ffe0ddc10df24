//! What a user asks for in a lease.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::{GpuRef, MemorySize, ParseError, ProfileName, WHOLE_GPU, with_counts};

const LONGEST_NAME: usize = 63;
/// The most devices in one lease.
const MOST_DEVICES: usize = 64;

/// The kind of device that a request asks for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LeaseProfile {
    Named(ProfileName),
    Memory(MemorySize),
    /// A whole GPU, with MIG off.
    Whole,
}

impl fmt::Display for LeaseProfile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(profile) => profile.fmt(f),
            Self::Memory(size) => size.fmt(f),
            Self::Whole => f.write_str(WHOLE_GPU),
        }
    }
}

impl FromStr for LeaseProfile {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text.eq_ignore_ascii_case(WHOLE_GPU) {
            return Ok(Self::Whole);
        }
        if let Some(size) = MemorySize::parse(text) {
            return size.map(Self::Memory);
        }
        let expected = "a profile such as 1g.10gb or 3g, a size such as 20gb, or gpu for a whole GPU; \
                        `migctl profiles` lists the profiles";
        let profile: ProfileName = text.parse().map_err(|_| ParseError::new(text, expected))?;
        match profile.compute_slices {
            None => Ok(Self::Named(profile)),
            Some(_) => Err(ParseError::new(text, format!("a whole instance; ask for {}", profile.gpu_instance()))),
        }
    }
}

/// The devices that one request asks for, all or none: `20gb`, `1g:2`, `3g,1g` or `gpu:2`.
#[derive(Debug, Clone, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub struct Demand(Vec<LeaseProfile>);

impl Demand {
    /// One entry for each device, in the order of the request. There is at least one.
    pub fn devices(&self) -> &[LeaseProfile] {
        &self.0
    }
}

impl fmt::Display for Demand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&with_counts(&self.0))
    }
}

impl FromStr for Demand {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut devices = Vec::new();
        for item in text.split(',').map(str::trim) {
            let (profile, count) = item.split_once(':').unwrap_or((item, "1"));
            let profile: LeaseProfile = profile.parse()?;
            let count = count.parse().ok().filter(|count| (1..=MOST_DEVICES - devices.len()).contains(count));
            let expected = || format!("a request for 1 to {MOST_DEVICES} devices; write a count as in {profile}:2");
            let count = count.ok_or_else(|| ParseError::new(text, expected()))?;
            devices.extend(std::iter::repeat_n(profile, count));
        }
        if devices.contains(&LeaseProfile::Whole) && devices.iter().any(|it| *it != LeaseProfile::Whole) {
            let expected = "a request that CUDA can use; ask for whole GPUs or for instances, but not for both";
            return Err(ParseError::new(text, expected));
        }
        Ok(Self(devices))
    }
}

/// A lease's name. It is safe as a file name and as a CDI device name, and is never taken for an id.
#[derive(Debug, Clone, PartialEq, Eq, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct LeaseName(String);

impl LeaseName {
    pub fn is(&self, word: &str) -> bool {
        self.0 == word
    }
}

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
    pub demand: Demand,
    pub name: Option<LeaseName>,
    /// If not empty, only these GPUs will do.
    pub gpus: Vec<GpuRef>,
    /// How long the lease lasts. `None` follows `leases.max-time`.
    pub duration: Option<Duration>,
    /// How long to wait for room, up to [`FOREVER`](super::FOREVER).
    pub wait: Duration,
    /// The lease ends with the caller's process.
    pub bind: bool,
    /// The name or the uid of the owner, if that is not the caller.
    pub user: Option<String>,
    /// The Slurm job that it is for. It then comes from a pool with `slurm-shard`, and ends with the boot.
    pub job: Option<u32>,
}

impl LeaseRequest {
    pub fn new(demand: Demand) -> Self {
        Self {
            demand,
            name: None,
            gpus: Vec::new(),
            duration: None,
            wait: Duration::ZERO,
            bind: false,
            user: None,
            job: None,
        }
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
