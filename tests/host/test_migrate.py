"""Moving a host over from nvidia-mig-manager, and the drop-in against the running daemon."""

OLD = "nvidia-mig-manager.service"
HOOKS = "/etc/nvidia-mig-manager/hooks.yaml"
HALVES = [["3g.40gb", "3g.40gb"]] * 2
LAYOUTS = """version: v1
mig-configs:
  halves: [{devices: all, mig-enabled: true, mig-devices: {3g.40gb: 2}}]
  whole: [{devices: all, mig-enabled: true, mig-devices: {7g.80gb: 1}}]
"""
OLD_UNIT = """[Unit]
DefaultDependencies=no
[Service]
Type=oneshot
ExecStart=/bin/sh /etc/nvidia-mig-manager/service.sh
[Install]
WantedBy=multi-user.target
"""


def add_old_service(host):
    """A stand-in for the old package, which only notes that it ran."""
    host.write(f"/usr/lib/systemd/system/{OLD}", OLD_UNIT)
    host.write("/etc/nvidia-mig-manager/service.sh", f"note-event {OLD} ran\n")
    host.write("/etc/nvidia-mig-manager/hooks.sh", "k8s_services=(\n\tkubelet.service\n\ttrainer.service\n)\n")
    host.write("/srv/site.yaml", LAYOUTS)
    host.write(
        f"/etc/systemd/system/{OLD}.d/override.conf",
        '[Service]\nEnvironment="MIG_PARTED_CONFIG_FILE=/srv/site.yaml"\n'
        'Environment="MIG_PARTED_SELECTED_CONFIG=halves"\n',
    )
    host.run(["systemctl", "enable", OLD])


def rival_severity(host):
    findings = host.migctl("doctor", code=None)["findings"]
    severities = {finding["check"]: finding["severity"] for finding in findings}
    assert "rival-managers" in severities, findings
    return severities["rival-managers"]


def test_migrate_moves_the_boot_over_and_undo_moves_it_back(hosts):
    host = hosts("2xH100-80GB")
    add_old_service(host)
    host.sim("create all 3g.40gb,3g.40gb")
    host.stand_in("trainer.service", unit=f"Wants={OLD}\nAfter={OLD}")
    pid, old_runs = host.show("trainer.service", "MainPID"), host.events(OLD)
    assert old_runs and rival_severity(host) != "ok"

    assert host.migctl("migrate --dry-run", user="tester")["changed"] is False
    assert "run this as root" in host.migctl("migrate", user="tester", code=7)["error"]["message"]
    migrated = host.migctl("migrate")
    assert (migrated["changed"], migrated["layout"]) == (True, "halves")
    assert not [warning for warning in migrated["warnings"] if "hooks.sh" not in warning]
    assert (host.show(OLD, "UnitFileState"), rival_severity(host)) == ("disabled", "ok")
    assert (host.changes(), host.show("trainer.service", "MainPID")) == ([], pid)
    assert "trainer.service" in host.migctl("plan whole")["units"]["stop"]

    # An H100 forgets its mode, and the trainer still pulls the old unit in.
    host.reboot()
    assert (host.instances(), host.migctl("status")["state"], host.events(OLD)) == (HALVES, "ready", old_runs)
    assert host.events("trainer.service")[-1].time > host.changes()[-1]["ended"]

    assert any("migctl forget" in warning for warning in host.migctl("migrate --undo")["warnings"])
    host.migctl("forget")
    assert (host.show(OLD, "UnitFileState"), host.instances()) == ("enabled", HALVES)
    host.reboot()
    assert len(host.events(OLD)) > len(old_runs)
    assert (host.instances(), host.migctl("status")["state"]) == ([[], []], "unmanaged")


def test_the_drop_in_uses_the_daemon_and_manages_clients_only_with_the_packaged_hooks(hosts):
    host = hosts("2xA100-80GB")
    host.write("/srv/site.yaml", LAYOUTS)
    host.run("ln -s /usr/bin/migctl /usr/local/bin/nvidia-mig-parted")
    host.stand_in("kubelet.service")
    apply = "nvidia-mig-parted apply -f /srv/site.yaml -c"

    assert host.out(f"{apply} whole") == "MIG configuration applied successfully"
    assert [event.what for event in host.events("kubelet.service")] == ["start"]
    assert host.migctl("status")["state"] == "unmanaged"

    host.run(f"{apply} halves -k {HOOKS}")
    assert [event.what for event in host.events("kubelet.service")] == ["start", "stop", "start"]
    assert (host.instances(), host.migctl("status")["layout"]) == (HALVES, "halves")

    # Only the daemon lets an ordinary user read, and only the daemon refuses that user a change.
    host.sim("set permission=root")
    host.run("nvidia-mig-parted assert -f /srv/site.yaml -c halves", user="tester")
    assert host.run(f"{apply} whole", user="tester", check=False).returncode == 1
    assert host.instances() == HALVES
