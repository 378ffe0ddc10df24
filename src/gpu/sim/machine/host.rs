//! How the simulated driver behaves, and who uses its GPUs.

use serde::{Deserialize, Serialize};

use super::load::Load;

/// The behaviour that all GPUs of the machine share.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Host {
    pub driver: DriverState,
    /// Seconds after a boot or a reload until the driver answers.
    pub driver_late: f64,
    /// Before 550, profiles are listed only while MIG is on.
    pub version: String,
    pub permission: Permission,
    /// The module is loaded. With `modeset` it holds every GPU.
    pub nvidia_drm: bool,
    #[serde(default = "modeset_default")]
    pub modeset: bool,
    /// NVSwitch links the GPUs. Without Fabric Manager, Ampere then resets all of them or none.
    #[serde(default)]
    pub nvswitch: bool,
    /// The list of MIG devices has empty slots between them.
    #[serde(default)]
    pub slot_gaps: bool,
    pub profile_names: ProfileNames,
    /// The library prints on standard output.
    pub chatter: bool,
    pub delays: Delays,
}

/// As from R595.
fn modeset_default() -> bool {
    true
}

impl Default for Host {
    fn default() -> Self {
        Self {
            driver: DriverState::Loaded,
            driver_late: 0.0,
            version: "580.105.08".to_owned(),
            permission: Permission::All,
            nvidia_drm: false,
            modeset: modeset_default(),
            nvswitch: false,
            slot_gaps: false,
            profile_names: ProfileNames::Always,
            chatter: false,
            delays: Delays::default(),
        }
    }
}

impl Host {
    pub const R535: &str = "535.183.01";

    /// The first number of the version. One that has none counts as the newest.
    pub fn branch(&self) -> u32 {
        self.version.split('.').next().and_then(|branch| branch.parse().ok()).unwrap_or(u32::MAX)
    }

    pub fn lists_profiles_while_off(&self) -> bool {
        self.branch() >= 550
    }

    pub fn lists_compute_placements(&self) -> bool {
        self.branch() >= 525
    }

    pub fn may_list(&self, root: bool) -> bool {
        self.permission == Permission::ReadOnly || self.may_change(root)
    }

    pub fn may_change(&self, root: bool) -> bool {
        self.permission == Permission::All || (self.permission == Permission::Root && root)
    }
}

/// Whether the driver can be used.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DriverState {
    Loaded,
    Absent,
    /// The library and the kernel module differ in version.
    Mismatch,
}

/// Who may list and change instances.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Permission {
    All,
    Root,
    /// Anyone lists, and no one changes.
    ReadOnly,
    None,
}

/// When the profile call that gives names works.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ProfileNames {
    Always,
    WhileOn,
    Never,
}

/// Seconds for which a call holds the one lock that all GPUs share.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Delays {
    pub init: f64,
    /// Added to `init` for each GPU that nothing keeps initialised.
    #[serde(default)]
    pub cold_gpu: f64,
    /// On Ampere only.
    pub set_mode: f64,
    pub create_gi: f64,
    pub destroy_gi: f64,
    pub create_ci: f64,
    pub destroy_ci: f64,
    pub reset: f64,
}

impl Delays {
    /// Modelled on public logs of A30 and A100 hosts.
    pub const BASELINE: Self = Self {
        init: 0.010,
        cold_gpu: 0.0,
        set_mode: 2.75,
        create_gi: 0.100,
        destroy_gi: 0.070,
        create_ci: 0.045,
        destroy_ci: 0.035,
        reset: 2.5,
    };
}

/// A process on a GPU.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub pid: u32,
    pub kind: UserKind,
    pub slot: u32,
    /// The ids of its GPU instance and compute instance; `None` on the GPU itself.
    pub on: Option<(u32, u32)>,
    /// It leaves when this lease does. Without one it stays until it is removed.
    pub lease: Option<u64>,
    /// The PID namespace in which `pid` counts. Without one, every caller sees it.
    #[serde(default)]
    pub namespace: Option<u64>,
    #[serde(default)]
    pub load: Load,
}

/// How a process uses a GPU, which decides what it blocks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum UserKind {
    #[default]
    Compute,
    Graphics,
    Mps,
    /// In no process list. Blocks a reset and an Ampere mode change.
    Monitor,
    /// A monitor that also blocks destroys, as DCGM can.
    Subscriber,
    /// A monitor that lets go when asked through its socket.
    Persistenced,
    /// The same, and it lets Ampere GPUs on an NVSwitch be reset one by one.
    FabricManager,
}

impl UserKind {
    /// Where NVML and nvidia-smi look for it.
    pub fn socket(self) -> Option<&'static str> {
        match self {
            Self::Persistenced => Some("/var/run/nvidia-persistenced/socket"),
            Self::FabricManager => Some("/var/run/nvidia-fabricmanager/socket"),
            _ => None,
        }
    }

    pub fn is_listed(self) -> bool {
        matches!(self, Self::Compute | Self::Graphics | Self::Mps)
    }
}
