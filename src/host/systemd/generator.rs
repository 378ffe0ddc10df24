//! Orders the configured clients and the bound units after the boot gate.
//!
//! Only `After=` is written. `Wants=` deadlocks after a failed gate, `Requires=` restarts kubelet with
//! the gate, and ordering a socket makes a cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use super::bindings::write_drop_in;
use super::ordering::Ordering;
use crate::model::{Bindings, DAEMON_UNIT, GATE_UNIT, OnFailure, SLURMD_UNIT, Settings, is_glob, matches_unit};

/// The drop-in that keeps slurmd from starting with other devices than the controller has agreed to.
const SLURMD_CONDITION: &str = "# Generated from /etc/migd.\n[Service]\nExecCondition=/usr/bin/migd --slurm admit\n";
/// The drop-in that makes migd's CDI devices follow a refresh before the units that start after it.
const FOLLOW_CDI: &str = "# Generated from /etc/migd.\n[Service]\nExecStartPost=-+/usr/bin/migd --follow-cdi\n";

/// The condition that keeps a client down while the whole host is in maintenance.
const NO_MAINTENANCE: &str = "ConditionPathExists=!/run/migd/maintenance";

/// Writes drop-ins into `output`, for the units installed under `root`.
pub fn generate(settings: &Settings, bindings: &Bindings, root: &Path, output: &Path) -> io::Result<()> {
    super::bindings::generate(bindings, root, output)?;
    if settings.slurm.enabled {
        write_drop_in(output, SLURMD_UNIT, "50-migd-slurm.conf", SLURMD_CONDITION)?;
    }
    for unit in settings.clients.refresh.iter().filter(|unit| unit.ends_with(".service") && !is_glob(unit)) {
        write_drop_in(output, unit, "50-migd-cdi.conf", FOLLOW_CDI)?;
    }
    if !settings.boot.gate {
        // Or multi-user.target would wait for a driver that comes only after kubelet.
        return std::os::unix::fs::symlink("/dev/null", output.join(GATE_UNIT));
    }
    for (unit, lines) in drop_ins(settings, bindings, Ordering::under(root)) {
        write_drop_in(
            output,
            &unit,
            "50-migd.conf",
            &format!("# Generated from /etc/migd.\n[Unit]\n{}\n", lines.join("\n")),
        )?;
    }
    Ok(())
}

fn drop_ins(settings: &Settings, bindings: &Bindings, mut ordering: Ordering) -> BTreeMap<String, Vec<String>> {
    let bound: BTreeSet<String> = bindings.keys().cloned().collect();
    let clients = &services(&settings.gated_units(), &ordering) | &bound;
    // Only its own instance holds a bound unit back.
    let holdable = &services(&settings.clients.holdable(), &ordering) - &bound;
    let stoppable = &services(&settings.clients.stop, &ordering) - &bound;
    let refreshers = services(&settings.clients.refresh, &ordering);
    // What systemd adds to every ordinary service that is enabled.
    ordering.add(DAEMON_UNIT, "basic.target");
    ordering.add(GATE_UNIT, DAEMON_UNIT);
    ordering.add("multi-user.target", GATE_UNIT);
    clients.iter().for_each(|client| _ = ordering.try_add("multi-user.target", client));

    let mut drop_ins: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for unit in clients.union(&refreshers) {
        if ordering.try_add(unit, GATE_UNIT) {
            drop_ins.entry(unit.clone()).or_default().push(format!("After={GATE_UNIT}"));
        }
    }
    for client in &clients {
        let Some(lines) = drop_ins.get_mut(client) else { continue };
        let earlier = refreshers.iter().filter(|refresher| ordering.try_add(client, refresher));
        lines.extend(earlier.map(|refresher| format!("After={refresher}")));
        if settings.boot.on_failure == OnFailure::HoldClients && holdable.contains(client) {
            lines.push("AssertPathExists=/run/migd/released".to_owned());
        }
        lines.extend(stoppable.contains(client).then(|| NO_MAINTENANCE.to_owned()));
    }
    drop_ins
}

fn services(patterns: &[String], ordering: &Ordering) -> BTreeSet<String> {
    let expand = |pattern: &String| match is_glob(pattern) {
        true => ordering.unit_files().filter(|file| matches_unit(pattern, file)).cloned().collect(),
        false => vec![pattern.clone()],
    };
    patterns.iter().flat_map(expand).filter(|unit| unit.ends_with(".service")).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn generated(settings: &Settings, units: &[(&str, &str)]) -> BTreeMap<String, Vec<String>> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in units {
            fs::write(folder.path().join(name), text).unwrap();
        }
        drop_ins(settings, &Bindings::new(), Ordering::read(&[folder.path().to_owned()]))
    }

    #[test]
    fn refresh_units_stand_between_the_gate_and_the_clients() {
        let drop_ins = generated(&Settings::default(), &[("nvsm-core.service", "")]);
        let client = ["After=mig-ready.service", "After=nvidia-cdi-refresh.service", NO_MAINTENANCE];
        assert_eq!(drop_ins["kubelet.service"], client);
        assert_eq!(drop_ins["nvsm-core.service"][..2], client[..2]);
        assert_eq!(drop_ins["nvidia-cdi-refresh.service"], ["After=mig-ready.service"]);
    }

    #[test]
    fn a_container_engine_waits_but_is_held_only_where_the_settings_name_it() {
        let is_held = |lines: &Vec<String>| lines.iter().any(|line| line.starts_with("Assert"));
        let mut settings = Settings::default();
        settings.boot.on_failure = OnFailure::HoldClients;
        let drop_ins = generated(&settings, &[]);
        for engine in ["docker.service", "containerd.service", "crio.service", "podman-restart.service"] {
            assert!(drop_ins[engine][0] == "After=mig-ready.service" && !is_held(&drop_ins[engine]), "{engine}");
        }
        assert!(is_held(&drop_ins["k3s.service"]));

        settings.driver_root = "/run/nvidia/driver".into();
        assert!(!generated(&settings, &[]).contains_key("docker.service"));
        settings.clients.stop.push("crio.service".to_owned());
        assert!(is_held(&generated(&settings, &[])["crio.service"]));
        settings.clients.gate_only = vec!["docker.service".to_owned()];
        assert!(is_held(&generated(&settings, &[])["docker.service"]));
    }

    #[test]
    fn display_managers_and_other_kubelets_wait_and_no_display_manager_is_held() {
        let mut settings = Settings::default();
        settings.boot.on_failure = OnFailure::HoldClients;
        let drop_ins = generated(&settings, &[]);
        let displays = ["gdm", "sddm", "lightdm", "display-manager"];
        let stopped = ["nvidia-device-plugin", "snap.dcgm.nv-hostengine"];
        for name in [&displays[..], &stopped, &["k0sworker", "k0scontroller", "snap.k8s.kubelet"]].concat() {
            let unit = format!("{name}.service");
            assert_eq!(drop_ins[&unit][0], "After=mig-ready.service");
            assert_eq!(drop_ins[&unit].iter().any(|line| line.starts_with("Assert")), !displays.contains(&name));
            assert_eq!(settings.clients.stop.contains(&unit), stopped.contains(&name));
        }
    }

    #[test]
    fn a_pattern_finds_the_enabled_instances_of_a_template() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("multi-user.target.wants")).unwrap();
        fs::write(folder.path().join("multi-user.target.wants/trainer@0.service"), "").unwrap();
        let mut settings = Settings::default();
        settings.clients.stop = vec!["trainer@[01].service".to_owned()];
        let drop_ins = drop_ins(&settings, &Bindings::new(), Ordering::read(&[folder.path().to_owned()]));
        assert_eq!(drop_ins["trainer@0.service"][0], "After=mig-ready.service");
    }

    #[test]
    fn an_order_that_closes_a_cycle_is_left_out() {
        let mut settings = Settings::default();
        settings.clients.stop_for_mode.push("nvidia-persistenced.service".to_owned());
        settings.clients.stop.push("docker.socket".to_owned());
        let units = [
            ("nvidia-cdi-refresh.service", "After=a.service \\\n multi-user.target"),
            ("migd.service", "After=nvidia-persistenced.service"),
            ("nv_peer_mem.service", "Before=basic.target"),
        ];
        let drop_ins = generated(&settings, &units);
        assert_eq!(drop_ins["kubelet.service"], ["After=mig-ready.service", NO_MAINTENANCE]);
        for unit in ["nvidia-persistenced.service", "nv_peer_mem.service", "docker.socket"] {
            assert!(!drop_ins.contains_key(unit), "{unit}");
        }
    }
}
