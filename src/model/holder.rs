//! Who holds a device. A holder needs no process on the device: a pod that is loading its data has none.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{PciAddress, Process};

/// Someone who loses work if a device is destroyed. Every kind but a process carries its name as people read it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "FlatHolder", into = "FlatHolder")]
pub enum Holder {
    Process(Process),
    /// `id` is `None` in the history of a version that did not store it.
    Lease {
        id: Option<u64>,
        name: String,
        /// Whether it ends with a Slurm job. Only the planning of a job knows that.
        is_for_job: bool,
    },
    /// A unit that the layout binds to the device. It is the one holder that a job may stop.
    Service(String),
    /// A pod that kubelet has given the device, as `pod default/train`.
    Pod(String),
    /// A job that Slurm has given the device, as `Slurm job 12`.
    SlurmJob(String),
    /// Whoever a request names in its `allocated` option.
    Named(String),
}

/// The kinds of holder, as JSON and the metrics name them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum HolderKind {
    Process,
    Lease,
    Service,
    Pod,
    SlurmJob,
    /// Also any kind that a later release adds.
    #[serde(other)]
    Named,
}

/// The holders that the driver does not know of, by the UUID of a MIG device or a GPU.
pub type Allocations = BTreeMap<String, Vec<Holder>>;

impl Holder {
    pub fn kind(&self) -> HolderKind {
        match self {
            Self::Process(_) => HolderKind::Process,
            Self::Lease { .. } => HolderKind::Lease,
            Self::Service(_) => HolderKind::Service,
            Self::Pod(_) => HolderKind::Pod,
            Self::SlurmJob(_) => HolderKind::SlurmJob,
            Self::Named(_) => HolderKind::Named,
        }
    }

    /// Whether a scheduler reported it. `force` overrides only these.
    pub fn is_scheduled(&self) -> bool {
        matches!(self, Self::Pod(_) | Self::SlurmJob(_))
    }

    /// Whether it is a Slurm job, or a lease of one.
    pub fn is_of_slurm_job(&self) -> bool {
        matches!(self, Self::SlurmJob(_) | Self::Lease { is_for_job: true, .. })
    }

    /// Its unit, if it is a service.
    pub fn service(&self) -> Option<&String> {
        if let Self::Service(unit) = self { Some(unit) } else { None }
    }

    pub fn process(&self) -> Option<&Process> {
        if let Self::Process(process) = self { Some(process) } else { None }
    }

    pub fn process_mut(&mut self) -> Option<&mut Process> {
        if let Self::Process(process) = self { Some(process) } else { None }
    }

    /// Its name, unless it is a process.
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Process(_) => None,
            Self::Lease { name, .. }
            | Self::Service(name)
            | Self::Pod(name)
            | Self::SlurmJob(name)
            | Self::Named(name) => Some(name),
        }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.process().iter().try_for_each(|process| process.fmt(f))?;
        self.name().iter().try_for_each(|name| name.escape_debug().fmt(f))
    }
}

/// A holder as JSON has it. Every kind has the keys of a process, with a `pid` of 0 if it is none.
#[derive(Serialize, Deserialize)]
pub struct FlatHolder {
    /// History entries from before there were kinds have none.
    pub kind: Option<HolderKind>,
    #[serde(flatten)]
    pub process: Process,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<u64>,
}

impl From<Holder> for FlatHolder {
    fn from(holder: Holder) -> Self {
        Self {
            kind: Some(holder.kind()),
            process: holder.process().cloned().unwrap_or_default(),
            holder: holder.name().map(str::to_owned),
            lease: if let Holder::Lease { id, .. } = holder { id } else { None },
        }
    }
}

impl From<FlatHolder> for Holder {
    fn from(FlatHolder { kind, process, holder, lease }: FlatHolder) -> Self {
        match (kind, holder) {
            (_, None) => Self::Process(process),
            (Some(HolderKind::Lease), Some(name)) => Self::Lease { id: lease, name, is_for_job: false },
            (Some(HolderKind::Service), Some(unit)) => Self::Service(unit),
            (Some(HolderKind::Pod), Some(name)) => Self::Pod(name),
            (Some(HolderKind::SlurmJob), Some(name)) => Self::SlurmJob(name),
            (_, Some(name)) => Self::Named(name),
        }
    }
}

/// A holder with the device that it holds. A plan's blockers are the holdings that are in its way.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    pub gpu: u32,
    pub address: PciAddress,
    /// The device, as `3g.40gb at 4`; `None` for the whole GPU.
    pub instance: Option<String>,
    #[serde(flatten)]
    pub holder: Holder,
    /// How a job would harm the holder although its device stays, as in `the job would restart kubelet.service`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl fmt::Display for Holding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on GPU {}", self.holder, self.gpu)?;
        self.instance.iter().try_for_each(|instance| write!(f, ", {instance}"))?;
        self.reason.iter().try_for_each(|reason| write!(f, ", because {reason}"))
    }
}
