//! The units that migd knows by name, and the patterns with which settings name units.

pub const DAEMON_UNIT: &str = "migd.service";
/// The boot gate.
pub const GATE_UNIT: &str = "mig-ready.service";

/// The units that migd needs in order to work. A job that stopped or waited for one could never finish.
pub const OWN_UNITS: [&str; 5] = [DAEMON_UNIT, GATE_UNIT, "dbus.service", "dbus.socket", "dbus-broker.service"];

/// The unit of Slurm's node daemon.
pub const SLURMD_UNIT: &str = "slurmd.service";
/// The unit that goes on until the node is true to its GPUs, whatever becomes of the job that drained it.
pub const SLURM_FOLLOWER_UNIT: &str = "migd-slurm.service";

/// The units that run a kubelet, in each distribution of Kubernetes.
pub const KUBELET_UNITS: [&str; 9] = [
    "kubelet.service",
    "k3s.service",
    "k3s-agent.service",
    "rke2-server.service",
    "rke2-agent.service",
    "k0sworker.service",
    "k0scontroller.service",
    "snap.microk8s.daemon-kubelite.service",
    "snap.k8s.kubelet.service",
];

/// The units of DCGM and its exporter, as NVIDIA's packages and the snap name them.
pub const MONITOR_UNITS: [&str; 6] = [
    "nvidia-dcgm.service",
    "dcgm.service",
    "dcgm-exporter.service",
    "nvidia-dcgm-exporter.service",
    "snap.dcgm.nv-hostengine.service",
    "snap.dcgm.dcgm-exporter.service",
];

/// Whether a name in the settings is a pattern.
pub fn is_glob(pattern: &str) -> bool {
    pattern.contains(['*', '?', '['])
}

/// Whether a name or a pattern in the settings covers this unit.
pub fn matches_unit(pattern: &str, unit: &str) -> bool {
    pattern == unit || glob::Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(unit))
}
