"""What the tests of the daemon on a real host share."""

import json
import re
import time
import tomllib
from contextlib import contextmanager

from testhost import DEADLINE, eventually

KUBELET = "kubelet.service"
GATE = "mig-ready.service"
REFRESH = "nvidia-cdi-refresh.service"
SELECTED = "/etc/migd/selected.toml"
NAME = "org.nvidia.Mig1"
MANAGER = f"{NAME} /org/nvidia/Mig1 {NAME}"
HALVES = ["3g.40gb", "3g.40gb"]
SEVENTHS = ["1g.10gb"] * 7
ONESHOT = "Type=oneshot\nRemainAfterExit=yes"
HOLD_CLIENTS = '[boot]\non-failure = "hold-clients"'

# For a unit's commands: waits at a named point for as long as the test keeps /run/hold-POINT.
HOLD = """#!/bin/sh
while [ -e "/run/hold-$1" ]; do : >"/run/held-$1"; sleep 0.05; done
"""


def status(host):
    return host.migctl("status", code=None)


def state(host):
    return status(host)["state"]


def announced_state(host):
    """The State property, which unlike a status call never makes the daemon look at the GPUs."""
    return json.loads(host.out(f"busctl -j get-property {MANAGER} State"))["data"]


def history(host):
    return sorted(host.migctl("history")["jobs"], key=lambda job: job["id"])


def saved_layout(host):
    return tomllib.loads(host.out(f"test ! -e {SELECTED} || cat {SELECTED}")).get("layout")


def message(reply):
    return reply["error"]["message"]


def daemon_pid(host):
    return int(host.show("migd.service", "MainPID"))


def memory_kib(host, pid, field):
    return int(re.search(rf"{field}:\s+(\d+) kB", host.read(f"/proc/{pid}/status"))[1])


def steps(host, since, unit=None):
    return [(event.unit, event.what) for event in host.events(unit, since)]


def changes_since(host, since):
    return [change for change in host.changes() if change["started"] >= since]


def failed_units(host):
    return [line.split()[0] for line in host.out("systemctl list-units --failed --plain --no-legend").splitlines()]


def outcome(process):
    """The exit code and the reply of a spawned `migctl --json`."""
    output, errors = process.communicate(timeout=DEADLINE)
    assert output, errors
    return process.returncode, json.loads(output)


def paused_apply(host, arguments, fault="create-gi pause"):
    """Returns the running migctl, once the driver is in the middle of its job. Its PID is in /run/migctl.pid."""
    host.sim(f"fault {fault}")
    process = host.spawn(f"echo $$ >/run/migctl.pid; exec migctl --json apply {arguments}")
    host.sim(f"wait-paused {DEADLINE}")
    return process


def apply_with_reboot(host, arguments, user=None):
    """The caller must learn the result before the host goes down."""
    old = host.boot_id()
    code, job = outcome(host.spawn(["migctl", "--json", "apply", *arguments.split()], user))
    assert (code, job["result"]) == (5, "rebooting")
    host.wait_boot(old)


def at_rest(host):
    """Returns the status once the daemon answers and runs no job."""

    def resting():
        # A daemon that has just started answers a status call before it takes up an interrupted job.
        if host.migctl("wait --timeout 5s", code=None).get("state") in (None, "unknown", "applying"):
            return None
        now = status(host)
        return now.get("state") not in (None, "applying") and now["job"] is None and now

    return eventually(resting, "the daemon is at rest")


def restart_daemon(host):
    host.run("systemctl restart migd.service")
    return at_rest(host)


def kill_daemon(host):
    old = daemon_pid(host)
    assert old
    host.run(f"kill -KILL {old}")
    eventually(lambda: daemon_pid(host) != old, "systemd has seen the daemon die")


def show_kernel_files(host):
    """From the next boot on, /sys/module and /proc/driver show what the simulated driver's modules would."""
    script = """#!/bin/sh -e
mount -o remount,bind,rw /sys && mkdir -p /sys/module && mount -t tmpfs tmpfs /sys/module
simctl modules /sys/module
mount -t tmpfs tmpfs /proc/driver
! simctl show | grep -q '"nvswitch": *true' || mkdir -p /proc/driver/nvidia-nvswitch/devices/0000:c4:00.0
"""
    host.write("/usr/local/bin/show-kernel-files", script, mode=0o755)
    host.stand_in("modules.service", command="show-kernel-files", unit="Before=migd.service", service=ONESHOT)


def gpu_user(host, unit, where, /, **options):
    """Starts a service that is on a GPU for as long as it runs, and returns its PID."""
    host.stand_in(unit, command=f"{host.simctl} run {where}", **options)
    pid = int(host.show(unit, "MainPID"))
    eventually(lambda: host.read(f"/proc/{pid}/comm") == "sleep\n", f"{unit} is on the GPU")
    return pid


def allow(host, *actions):
    ids = json.dumps([f"org.nvidia.mig1.{action}" for action in actions])
    host.set_polkit_rule(f'if ({ids}.indexOf(action.id) >= 0 && subject.user == "tester") return polkit.Result.YES;')


@contextmanager
def untouched(host):
    """Checks that no GPU, unit or saved choice changes within."""
    selected = f"cat {SELECTED} 2>&1 || true"
    began, before = time.monotonic(), (host.placements(), host.out(selected))
    yield
    assert changes_since(host, began) == []
    assert host.events(since=began) == []
    assert (host.placements(), host.out(selected)) == before


def assert_clients_waited(host, since, unit=KUBELET):
    """The unit runs, and was down for every driver change since then."""
    changes, events = changes_since(host, since), host.events(unit)
    assert changes
    for change in changes:
        earlier = [event for event in events if event.time < change["ended"]]
        assert earlier[-1].what == "stop" and earlier[-1].time < change["started"], change
    assert host.active(unit)


def assert_no_reboot(host, reboots=0):
    """logind queues the shutdown before migd's call returns, so one that was asked for shows at once."""
    logind = "org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager"
    assert host.out(f"busctl get-property {logind} PreparingForShutdown") == "b false"
    assert host.out("systemctl is-system-running", check=False) in ("running", "degraded")
    assert host.reboots() == reboots
