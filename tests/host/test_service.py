"""migd as a unit: its files, its sandbox and its journal."""

import re

from host_checks import (
    HOLD_CLIENTS,
    KUBELET,
    NAME,
    at_rest,
    daemon_pid,
    history,
    paused_apply,
    restart_daemon,
    untouched,
)
from testhost import DRIVER_ROOT, PROJECT, eventually

STARTED, SUCCEEDED, FAILED, GPU_CHANGED, STATE = (f"8f3c5a0e6d1b4f27a9c4e2b7d0a61c0{n}" for n in (1, 2, 3, 4, 6))
LOG_CONTROL = f"{NAME} /org/freedesktop/LogControl1 org.freedesktop.LogControl1"


def test_systemd_finds_nothing_wrong_with_the_units(gpu_host):
    host = gpu_host(settings=HOLD_CLIENTS)
    host.run("install /usr/share/doc/migd/examples/slurm-drain /usr/local/sbin")
    # It exits 0 on an ordering cycle, so its output is what counts.
    units = "migd.service mig-ready.service kubelet.service multi-user.target /usr/share/doc/migd/examples/*.service"
    units += " migd-slurm.service migd-slurm@read.service migd-slurm-sweep.service"
    verified = host.run(f"systemd-analyze verify --man=no --generators=yes {units}")
    assert verified.stdout + verified.stderr == ""


def test_the_sandbox_scores_what_the_manual_says(gpu_host):
    host = gpu_host()
    score = re.search(r"exposure level for migd.service: ([\d.]+)", host.out("systemd-analyze security migd.service"))[
        1
    ]
    assert f"exposure of {score} " in (PROJECT / "SECURITY.md").read_text()
    confinement = host.read(f"/proc/{daemon_pid(host)}/status")
    assert "NoNewPrivs:\t1" in confinement and "Seccomp:\t2" in confinement


def test_journal_entries_have_fields_and_stable_ids(gpu_host):
    host = gpu_host("A100-80GB", layout="7g.80gb")
    host.sim("fault change fail")
    host.migctl("apply all-disabled", code=4)

    first = [entry for entry in host.journal("MIGD_JOB=1") if "MESSAGE_ID" in entry]
    assert [entry["MESSAGE_ID"] for entry in first] == [STARTED, *[GPU_CHANGED] * 3, SUCCEEDED]
    assert {(entry["_SYSTEMD_UNIT"], entry["SYSLOG_IDENTIFIER"]) for entry in first} == {("migd.service", "migd")}
    assert first[1]["MIGD_GPU"] == "0000:07:00.0"
    assert [first[-1][key] for key in ("MIGD_LAYOUT", "MIGD_RESULT", "PRIORITY")] == ["7g.80gb", "applied", "6"]
    (failure,) = host.journal(f"MESSAGE_ID={FAILED}")
    assert [failure[key] for key in ("MIGD_JOB", "MIGD_RESULT", "PRIORITY")] == ["2", "rolled-back", "3"]
    assert [entry["MIGD_STATE"] for entry in host.journal(f"MESSAGE_ID={STATE}")][:2] == ["unmanaged", "ready"]

    host.run("journalctl --update-catalog")
    assert "MIG job 1 has succeeded" in host.out(f"journalctl -x MESSAGE_ID={SUCCEEDED}")
    eventually(lambda: host.show("migd.service", "StatusText") == 'ready: "7g.80gb"', "systemd shows the state")


def test_the_journal_has_every_accepted_change_of_a_job_that_fails_midway(gpu_host):
    host = gpu_host("H100-80GB", layout="all-enabled")
    host.sim("fault change fail nth=3")
    job = host.migctl("apply 3g.40gb:2", code=4)

    entries = host.journal(f"MIGD_JOB={job['id']}", f"MESSAGE_ID={GPU_CHANGED}")
    assert [entry["MESSAGE"] for entry in entries] == [
        f"GPU 0 (0000:07:00.0): {change} instance 3g.40gb at 0"
        for change in ("create GPU", "create compute", "destroy compute", "destroy GPU")
    ]
    assert job["driver_changes"] == 4


def test_logcontrol_sets_the_level_for_root_alone(gpu_host):
    host = gpu_host()
    assert host.out("systemctl service-log-level migd; systemctl service-log-target migd") == "info\njournal"
    assert host.run(f"busctl set-property {LOG_CONTROL} LogLevel s err", user="tester", check=False).returncode
    assert host.run(f"busctl set-property {LOG_CONTROL} LogLevel s loud", check=False).returncode
    assert host.out(f"busctl get-property {LOG_CONTROL} LogLevel", user="tester") == 's "info"'

    host.run("systemctl service-log-level migd warning")
    host.migctl("apply all-enabled")
    host.run("systemctl service-log-level migd info")
    host.migctl("apply all-disabled")
    assert [entry["MIGD_JOB"] for entry in host.journal(f"MESSAGE_ID={SUCCEEDED}")] == ["2"]


def test_restarting_the_daemon_or_the_gate_never_restarts_a_client(gpu_host):
    host = gpu_host(settings=HOLD_CLIENTS, layout="all-balanced")
    jobs = history(host)
    with untouched(host):
        restart_daemon(host)
        pid = daemon_pid(host)
        host.run("systemctl reload migd.service && systemctl restart mig-ready.service")
        assert daemon_pid(host) == pid
        host.run(f"kill -KILL {pid}")
        eventually(lambda: daemon_pid(host) not in (0, pid), "systemd has restarted the daemon")
        assert host.migctl("wait")["state"] == "ready"
        host.run("systemctl stop migd.service mig-ready.service")
    assert history(host) == jobs


def test_the_daemon_stops_cleanly_and_before_the_bus_at_a_shutdown(gpu_host):
    host = gpu_host(layout="all-enabled")
    host.reboot()
    said = [entry["MESSAGE"].split(" - ")[0] for entry in host.journal("--boot=-1", "_PID=1")]
    assert said.index("Stopped migd.service") < said.index("Stopping dbus.service")
    assert "migd.service: Deactivated successfully." in said


def test_the_sandbox_lets_the_daemon_make_device_nodes_before_the_refresh_units_run(gpu_host):
    host = gpu_host("H100-80GB", driver_root=True)
    host.sim("caps")
    count = f"sh -c 'find {DRIVER_ROOT}/dev/nvidia-caps -type c | wc -l >/run/nodes'"
    host.stand_in("nvidia-cdi-refresh.service", command=count, service="Type=oneshot", start=False)
    host.migctl("apply all-3g.40gb")
    # One for each GPU instance, and one for each compute instance.
    assert int(host.read("/run/nodes")) == 4


def test_the_watchdog_replaces_a_frozen_daemon_and_its_job_is_rolled_back(gpu_host):
    host = gpu_host(boot=False)
    host.write("/etc/systemd/system/migd.service.d/watchdog.conf", "[Service]\nWatchdogSec=6s\nTimeoutAbortSec=1s\n")
    host.boot()
    paused_apply(host, "all-balanced")
    pid = daemon_pid(host)
    host.run(f"kill -STOP {pid}")
    eventually(lambda: daemon_pid(host) not in (0, pid), "systemd has replaced the daemon")
    assert (at_rest(host)["last_job"]["result"], host.placements()) == ("rolled-back", [None, None])
    assert host.active(KUBELET)
