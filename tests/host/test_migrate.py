"""Moving a host over from nvidia-mig-manager, and the drop-in against the running daemon."""

import json
import re

from testhost import eventually

OLD = "nvidia-mig-manager.service"
HOOKS = "/etc/nvidia-mig-manager/hooks.yaml"
HALVES = [["3g.40gb", "3g.40gb"]] * 2
WHOLE = [["7g.80gb"]] * 2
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
    (severity,) = [finding["severity"] for finding in findings if finding["check"] == "rival-managers"]
    return severity


def rivals(host):
    findings = host.migctl("doctor", code=None)["findings"]
    return [finding for finding in findings if finding["check"] == "rival-managers" and finding["severity"] != "ok"]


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

    host.migctl("migrate --undo")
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

    # DCGM is a client, but without the packaged hooks the drop-in stops none. Each next step that it prints works.
    host.stand_in("nvidia-dcgm.service", command="simctl run 0 at=0")
    for step, layout, instances in [(1, "whole", WHOLE), (0, "halves", HALVES)]:
        eventually(lambda: "nvidia-dcgm.service" in host.out("migctl --json status", check=False), "DCGM is on the GPU")
        refusal = host.run(f"{apply} {layout}", check=False).stderr
        advice = re.findall("`(.*?)`", refusal)
        assert len(advice) == 2 and "nvidia-dcgm.service" in refusal and "[clients]" not in refusal, refusal
        host.run([f"{apply} {layout} {advice[0]}", advice[1]][step])
        assert host.instances() == instances


def test_from_hopper_on_the_packaged_hooks_stop_no_unit_and_a_closed_terminal_skips_no_hook(hosts):
    host = hosts("2xH100-80GB")
    host.write("/srv/site.yaml", LAYOUTS)
    host.run("ln -s /usr/bin/migctl /usr/local/bin/nvidia-mig-parted; mkdir -p /etc/nvidia-mig-manager")
    host.stand_in("kubelet.service")

    def stock(*stages):
        calls = {stage: [{"command": "/bin/bash", "args": ["-c", f"source hooks.sh; {stage}"]}] for stage in stages}
        host.write(HOOKS, json.dumps({"version": "v1", "hooks": calls}))

    def stops_kubelet(hooks=HOOKS):
        layout = "whole" if host.instances() == HALVES else "halves"
        before = host.show("kubelet.service", "MainPID")
        host.run(f"nvidia-mig-parted apply -f /srv/site.yaml -c {layout} -k {hooks}")
        assert host.migctl("status")["layout"] == layout
        return host.show("kubelet.service", "MainPID") != before

    assert not stops_kubelet()
    assert not stops_kubelet("/etc/nvidia-mig-manager/hooks-minimal.yaml")
    assert stops_kubelet("/etc/nvidia-mig-manager/hooks-default.yaml")
    stock("apply-start")
    assert not stops_kubelet()
    stock("apply-start", "pre-apply-mode", "pre-apply-config", "apply-exit")
    assert stops_kubelet()

    host.write("/srv/hooks.yaml", "hooks: {apply-exit: [{command: touch, args: [/run/undrained]}]}")
    host.sim("busy 0 at=0 pid=4000123")
    host.run("systemd-run --unit=terminal migctl apply all-1g -k /srv/hooks.yaml --wait-idle 1h")
    eventually(lambda: (host.migctl("status", code=None)["job"] or {}).get("phase") == "wait-idle", "the job waits")
    host.run("systemctl kill --signal=HUP terminal; migctl cancel")
    eventually(lambda: host.exists("/run/undrained"), "apply-exit has run")


def test_doctor_finds_what_else_sets_the_layout_at_boot(hosts):
    host = hosts("H100-80GB")
    host.write("/usr/local/bin/carve", "#!/bin/sh\nexit 0\n/usr/bin/nvidia-smi mig \\\n -cgi 9,9 -C\n", mode=0o755)
    host.write("/usr/local/bin/look", "#!/bin/sh\nexit 0\n# nvidia-smi mig -cgi 9\nnvidia-smi mig -lgi\n", mode=0o755)
    commands = {"inline": "sh -c 'true || nvidia-smi mig -cgi 9'", "script": "/usr/local/bin/carve"}
    for name, command in (commands | {"reader": "/usr/local/bin/look"}).items():
        host.stand_in(f"{name}.service", command=command)
    host.stand_in("manual.service", command="/usr/local/bin/carve", service="RemainAfterExit=yes", start=False)
    host.run("systemctl start manual.service")
    assert sorted(finding["message"].split()[0] for finding in rivals(host)) == ["inline.service", "script.service"]
    host.run("systemctl disable inline.service script.service")
    assert rivals(host) == []

    host.write(
        f"/etc/systemd/system/{OLD}.d/override.conf", "[Service]\nEnvironment=MIG_PARTED_SELECTED_CONFIG=all-7g\n"
    )
    (finding,) = rivals(host)
    assert finding["remedy"] == "migctl migrate" and "all-7g" in finding["message"]
    host.run(finding["remedy"])
    assert rivals(host) == []
