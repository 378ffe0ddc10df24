//! The error that crosses module and process boundaries.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use super::{PciAddress, ProfileName, Remedy};

/// Why something failed. The word is also the last part of the D-Bus error name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, EnumString)]
pub enum FaultKind {
    InvalidArgs,
    InvalidSettings,
    InvalidLayout,
    UnknownLayout,
    DoesNotFit,
    PlanChanged,
    Storage,
    NoJob,
    InUse,
    Busy,
    Vetoed,
    Driver,
    /// The driver reported success, and a fresh read disagrees.
    Mismatch,
    /// A unit, or the service manager itself, did not do as asked.
    Unit,
    Cancelled,
    TimedOut,
    RebootRequired,
    Degraded,
    NoDriver,
    NoDaemon,
    /// The driver refuses this process.
    NoPermission,
    /// The daemon refuses the caller.
    AccessDenied,
    NoPool,
    NoLease,
    NoRoom,
    OverQuota,
    /// A word that a later release added.
    #[serde(other, rename = "unknown")]
    #[strum(serialize = "unknown")]
    Unknown,
}

impl FaultKind {
    /// The exit code of a request that this fault stopped before anything changed.
    pub fn exit_code(self) -> u8 {
        use FaultKind::*;
        match self {
            InvalidArgs | InvalidSettings | InvalidLayout | UnknownLayout | DoesNotFit | PlanChanged | Storage
            | NoJob | Unit | NoPool | NoLease | Unknown => 2,
            InUse | Busy | Vetoed | NoRoom | OverQuota => 3,
            Mismatch | Cancelled | TimedOut => 4,
            RebootRequired => 5,
            Degraded => 6,
            Driver | NoDriver | NoDaemon | NoPermission | AccessDenied => 7,
        }
    }
}

/// A failure. Its message names the cause and the next step for people; code goes by the kind and the details.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
    #[serde(flatten)]
    pub details: Box<FaultDetails>,
}

/// What a fault is about, as far as that is known.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct FaultDetails {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<PciAddress>,
    /// The profile that a GPU does not offer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<ProfileName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<Remedy>,
}

impl Fault {
    pub fn new(kind: FaultKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), details: Box::default() }
    }

    /// Says where it happened.
    pub fn within(self, place: impl std::fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Adds a line to the message.
    pub fn and(self, line: impl std::fmt::Display) -> Self {
        Self { message: format!("{}\n{line}", self.message), ..self }
    }

    /// Names the next step, in the message and as a field.
    pub fn advise(self, remedy: Remedy) -> Self {
        Self { message: format!("{}; {remedy}", self.message), ..self }.with_remedy(remedy)
    }

    /// The message without the next step that `advise` added.
    pub fn cause(&self) -> String {
        let advice = self.details.remedy.as_ref().map(|remedy| format!("; {remedy}")).unwrap_or_default();
        self.message.strip_suffix(&advice).unwrap_or(&self.message).to_owned()
    }

    /// Sets the field alone, for a message that already names the next step.
    pub fn with_remedy(mut self, remedy: Remedy) -> Self {
        self.details.remedy = Some(remedy);
        self
    }

    pub fn on_gpu(mut self, address: PciAddress) -> Self {
        if !self.details.gpus.contains(&address) {
            self.details.gpus.push(address);
        }
        self
    }

    pub fn for_profile(mut self, profile: &ProfileName) -> Self {
        self.details.profile = Some(profile.clone());
        self
    }

    /// Several faults as one, of the first one's kind. A message that several share is given once.
    pub fn combine<'a>(faults: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        let mut faults = faults.into_iter();
        let first = faults.next()?;
        let (mut all, mut told) = (first.clone(), vec![&first.message]);
        for fault in faults {
            all = fault.details.gpus.iter().fold(all, |all, address| all.on_gpu(*address));
            if !told.contains(&&fault.message) {
                told.push(&fault.message);
                all = all.and(fault);
            }
        }
        Some(all)
    }
}

/// The innermost cause of an error. The outer ones of a network library say only that a call failed.
pub fn root_cause<'e>(error: &'e (dyn std::error::Error + 'static)) -> &'e (dyn std::error::Error + 'static) {
    error.source().map_or(error, root_cause)
}
