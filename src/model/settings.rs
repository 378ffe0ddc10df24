//! The administrator's settings, and their defaults.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};
use strum::{Display, EnumString, IntoStaticStr, VariantNames};

use super::{KUBELET_UNITS, LeaseSettings, MONITOR_UNITS, ParseError, SLURMD_UNIT, SlurmSettings};

/// All settings. `etc/config.toml` describes each.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    pub layout: Option<String>,
    pub reboot: RebootPolicy,
    pub driver_root: PathBuf,
    pub clients: ClientSettings,
    pub boot: BootSettings,
    pub drift: DriftSettings,
    pub timeouts: Timeouts,
    pub publish: PublishSettings,
    pub leases: LeaseSettings,
    pub slurm: SlurmSettings,
}

/// When migd may reboot the host to finish a layout.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[derive(SerializeDisplay, DeserializeFromStr, Display, IntoStaticStr, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case", const_into_str)]
#[strum(parse_err_ty = ParseError, parse_err_fn = ParseError::not_one_of::<Self>)]
pub enum RebootPolicy {
    Never,
    IfIdle,
    Always,
}

/// The `[clients]` table.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct ClientSettings {
    pub stop: Vec<String>,
    pub stop_for_mode: Vec<String>,
    pub gate_only: Vec<String>,
    pub refresh: Vec<String>,
    pub before: Vec<String>,
    pub after: Vec<String>,
    pub serial: bool,
}

/// The units of the default `gate-only` that do more than GPU work: container engines and display managers.
const GENERAL_UNITS: [&str; 8] = [
    "docker.service",
    "containerd.service",
    "crio.service",
    "podman-restart.service",
    "gdm.service",
    "sddm.service",
    "lightdm.service",
    "display-manager.service",
];

impl ClientSettings {
    /// Every unit that some job may stop.
    pub fn stoppable(&self) -> Vec<String> {
        [&self.stop[..], &self.stop_for_mode].concat()
    }

    /// Every unit that starts after the boot gate, less the engines and display managers that only the default list
    /// names. `hold-clients` holds these. An engine may bring the driver, and a display manager lets people log in.
    pub fn holdable(&self) -> Vec<String> {
        let mut defaults = Self::default().gate_only;
        let Some(added) = self.gate_only.strip_prefix(&defaults[..]) else {
            return [self.stoppable(), self.gate_only.clone()].concat();
        };
        defaults.retain(|unit| !GENERAL_UNITS.contains(&unit.as_str()));
        [self.stoppable(), defaults, added.to_vec()].concat()
    }

    /// Each list with its key.
    pub fn lists(&self) -> [(&'static str, &Vec<String>); 6] {
        let Self { stop, stop_for_mode, gate_only, refresh, before, after, serial: _ } = self;
        keyed([stop, stop_for_mode, gate_only, refresh, before, after])
    }

    pub fn lists_mut(&mut self) -> [(&'static str, &mut Vec<String>); 6] {
        let Self { stop, stop_for_mode, gate_only, refresh, before, after, serial: _ } = self;
        keyed([stop, stop_for_mode, gate_only, refresh, before, after])
    }
}

fn keyed<T>([stop, for_mode, gate_only, refresh, before, after]: [T; 6]) -> [(&'static str, T); 6] {
    [
        ("stop", stop),
        ("stop-for-mode", for_mode),
        ("gate-only", gate_only),
        ("refresh", refresh),
        ("before", before),
        ("after", after),
    ]
}

impl Settings {
    /// Every unit that starts after the boot gate. A driver whose root is under `/run` is not there until a container
    /// has brought it, so the engines do not wait for it unless the settings say so.
    pub fn gated_units(&self) -> Vec<String> {
        if ["/run", "/var/run"].iter().any(|folder| self.driver_root.starts_with(folder)) {
            self.clients.holdable()
        } else {
            [self.clients.stoppable(), self.clients.gate_only.clone()].concat()
        }
    }
}

/// The `[boot]` table.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct BootSettings {
    pub gate: bool,
    #[serde(with = "humantime_serde")]
    pub driver_timeout: Duration,
    pub on_failure: OnFailure,
}

/// What becomes of the clients when the boot job fails.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[derive(SerializeDisplay, DeserializeFromStr, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case", parse_err_ty = ParseError, parse_err_fn = ParseError::not_one_of::<Self>)]
pub enum OnFailure {
    Continue,
    HoldClients,
}

/// The `[drift]` table.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct DriftSettings {
    /// Zero turns the periodic check off.
    #[serde(with = "humantime_serde")]
    pub interval: Duration,
    pub action: DriftAction,
}

/// What to do when the GPUs differ from the saved choice.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[derive(SerializeDisplay, DeserializeFromStr, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case", parse_err_ty = ParseError, parse_err_fn = ParseError::not_one_of::<Self>)]
pub enum DriftAction {
    Report,
    Repair,
}

/// The `[timeouts]` table.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Timeouts {
    /// One driver call or reset.
    #[serde(with = "humantime_serde")]
    pub driver_call: Duration,
    /// One batch of unit stops or starts.
    #[serde(with = "humantime_serde")]
    pub unit: Duration,
    /// The `before` or `after` units, which may drain a node.
    #[serde(with = "humantime_serde")]
    pub hook: Duration,
    /// A job's changes. A rollback gets as long again.
    #[serde(with = "humantime_serde")]
    pub job: Duration,
}

/// Files that tell other programs the state. Each is written only if its path is set.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct PublishSettings {
    /// For node_exporter's textfile collector.
    pub metrics_file: Option<PathBuf>,
    /// For Node Feature Discovery.
    pub features_file: Option<PathBuf>,
    /// What `migctl status --json` prints.
    pub status_file: Option<PathBuf>,
}

const MINUTE: Duration = Duration::from_secs(60);

impl Default for Settings {
    fn default() -> Self {
        Self {
            layout: None,
            reboot: RebootPolicy::IfIdle,
            driver_root: PathBuf::from("/"),
            clients: ClientSettings::default(),
            boot: BootSettings::default(),
            drift: DriftSettings::default(),
            timeouts: Timeouts::default(),
            publish: PublishSettings::default(),
            leases: LeaseSettings::default(),
            slurm: SlurmSettings::default(),
        }
    }
}

impl Default for ClientSettings {
    fn default() -> Self {
        let services = |names: &[&str]| names.iter().map(|name| format!("{name}.service")).collect::<Vec<_>>();
        // kubelet and slurmd stand here too, so that they keep their gate when `stop` is emptied.
        let schedulers = [&KUBELET_UNITS[..1], &[SLURMD_UNIT], &KUBELET_UNITS[1..]].concat();
        let monitors = MONITOR_UNITS.map(String::from).to_vec();
        Self {
            stop: [services(&["kubelet", "slurmd"]), monitors, services(&["nvidia-device-plugin"])].concat(),
            stop_for_mode: services(&["nvsm*", "nv_peer_mem"]),
            gate_only: schedulers.into_iter().chain(GENERAL_UNITS).map(String::from).collect(),
            refresh: services(&["nvidia-cdi-refresh"]),
            before: Vec::new(),
            after: Vec::new(),
            serial: false,
        }
    }
}

impl Default for BootSettings {
    fn default() -> Self {
        Self { gate: true, driver_timeout: 2 * MINUTE, on_failure: OnFailure::Continue }
    }
}

impl Default for DriftSettings {
    fn default() -> Self {
        Self { interval: 5 * MINUTE, action: DriftAction::Report }
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        // NVML can take a minute to start without persistence, and systemd gives a unit 90 s to stop.
        Self { driver_call: 2 * MINUTE, unit: 4 * MINUTE, hook: 60 * MINUTE, job: 15 * MINUTE }
    }
}
