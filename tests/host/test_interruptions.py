"""A job that is killed, loses power or is told to stop ends at the old layout or the new, with its clients back."""

import itertools
import time

import pytest

from host_checks import (
    HOLD,
    KUBELET,
    SELECTED,
    assert_clients_waited,
    at_rest,
    daemon_pid,
    history,
    kill_daemon,
    outcome,
    paused_apply,
    saved_layout,
)
from testhost import DEADLINE, eventually

LAYOUTS = """version: v1
mig-configs:
  old:
    - {devices: [0], mig-enabled: true, mig-devices: {2g.20gb: 1}}
    - {devices: [1], mig-enabled: false}
  new:
    - {devices: all, mig-enabled: true, mig-devices: {7g.80gb: 1}}
"""
PLACEMENTS = {"old": [[(2, "2g.20gb", [2])], None], "new": [[(0, "7g.80gb", [7])]] * 2}
# A mode change, two destroys and four creates. Failing the last leaves six changes to undo.
CHANGES = 7


@pytest.fixture
def host(hosts):
    host = hosts("2xA100-80GB", boot=False)
    host.write("/etc/migd/layouts.d/two.yaml", LAYOUTS)
    host.write("/usr/local/bin/hold", HOLD, mode=0o755)
    host.stand_in(KUBELET, service="ExecStop=hold stop\nExecStartPre=hold start")
    # Only to save time: the shipped delay is tested with the service.
    host.write("/etc/systemd/system/migd.service.d/quick.conf", "[Service]\nRestartSec=10ms\n")
    host.boot()
    return_to_old(host)
    return host


def return_to_old(host):
    host.sim("destroy all", "create 0 2g.20gb at=2", "mode 1 off")
    host.migctl("apply old")


def let_go(host):
    host.run(f"rm -f /run/hold-* /run/held-* && {host.simctl} clear-faults && {host.simctl} release")


def sigkill(host):
    kill_daemon(host)
    let_go(host)


def power_cut(host):
    host.power_cut()
    host.boot()
    let_go(host)


def interrupt_at(host, interrupt, *, faults=(), hold=None):
    """Returns the layout that the host ends at, or None if the job never came to that point."""
    began = time.monotonic()
    if hold:
        host.run(f"touch /run/hold-{hold}")
    host.sim("clear-faults", *(f"fault {fault}" for fault in faults))
    apply = host.spawn("migctl --json apply new")

    def reached():
        return host.exists(f"/run/held-{hold}") if hold else host.machine()["paused"]

    eventually(lambda: reached() or apply.poll() is not None, "the job has reached the point or its end")
    arrived = apply.poll() is None
    (interrupt if arrived else let_go)(host)
    apply.wait(DEADLINE)

    now, layout = at_rest(host), saved_layout(host)
    assert (now["state"], now["layout"], host.placements()) == ("ready", layout, PLACEMENTS[layout]), (faults, hold)
    assert all(gpu["pending"] == gpu["enabled"] for gpu in host.machine()["gpus"])
    eventually(lambda: host.active(KUBELET), "kubelet is back")
    # A power cut leaves no stop in the stand-in's log.
    if interrupt is sigkill and any(change["started"] > began for change in host.changes()):
        assert_clients_waited(host, began)
    if layout == "new":
        return_to_old(host)
    return layout if arrived else None


def at_every(host, interrupt, fault, first=1, also=()):
    endings = (interrupt_at(host, interrupt, faults=[*also, f"{fault} nth={nth}"]) for nth in itertools.count(first))
    return list(itertools.takewhile(bool, endings))


@pytest.mark.parametrize("interrupt", [sigkill, pytest.param(power_cut, marks=pytest.mark.slow)])
def test_at_every_change_of_a_job(host, interrupt):
    assert interrupt_at(host, interrupt, hold="stop") == "old"
    assert at_every(host, interrupt, "change pause after=true") == ["old"] * CHANGES
    assert interrupt_at(host, interrupt, hold="start") == "new"


@pytest.mark.slow
@pytest.mark.parametrize("interrupt", [sigkill, power_cut])
def test_at_every_read_of_a_job_and_as_it_lets_go_of_the_driver(host, interrupt):
    # The plan, the check after the clients stop and the readback, at the least.
    assert len(at_every(host, interrupt, "get-mode pause gpu=1")) >= 3
    assert interrupt_at(host, interrupt, faults=["shutdown pause"]) == "new"


@pytest.mark.slow
@pytest.mark.parametrize("interrupt", [sigkill, power_cut])
def test_at_every_change_of_a_rollback(host, interrupt):
    failure = [f"change fail nth={CHANGES}"]
    assert at_every(host, interrupt, "change pause after=true", first=CHANGES + 1, also=failure) == ["old"] * 6
    assert interrupt_at(host, interrupt, faults=failure, hold="start") == "old"


def test_a_recovery_that_is_killed_in_its_turn_is_finished_too(host):
    paused_apply(host, "new", "change pause nth=5 after=true")
    host.sim("fault change pause nth=2 after=true")
    kill_daemon(host)
    eventually(lambda: host.machine()["faults"][1]["fired"], "the recovery is under way")
    sigkill(host)
    assert (at_rest(host)["state"], host.placements()) == ("ready", PLACEMENTS["old"])
    assert host.active(KUBELET) and history(host)[-1]["result"] == "rolled-back"


@pytest.mark.parametrize("how", ["cancel", "ctrl-c", "sigterm"])
def test_a_request_to_stop_rolls_back_at_the_next_safe_step(host, how):
    began, choice = time.monotonic(), host.read(SELECTED)
    apply = paused_apply(host, "new", "change pause nth=4")
    host.spawn("busctl monitor --match member=Cancel --match type=method_return >/run/calls 2>/run/monitoring")
    eventually(lambda: host.out("cat /run/monitoring", check=False), "the monitor listens")

    if how == "sigterm":
        host.run("systemctl stop --no-block migd.service")
        eventually(lambda: host.show("migd.service", "SubState").startswith("stop"), "migd is told to stop")
    else:
        host.spawn("migctl cancel" if how == "cancel" else "kill -INT $(cat /run/migctl.pid)")
        eventually(lambda: "Member=Cancel" in host.read("/run/calls"), "the cancel is sent")
    # The daemon answers in order, so after this it has heard.
    host.run("migctl status", check=False)
    host.sim("release")

    code, job = outcome(apply)
    assert (code, job["result"], job["error"]["kind"]) == (4, "rolled-back", "Cancelled")
    if how == "sigterm":
        eventually(lambda: daemon_pid(host) == 0, "the daemon has left")
        assert host.show("migd.service", "Result") == "success"
    assert (host.placements(), host.read(SELECTED)) == (PLACEMENTS["old"], choice)
    assert_clients_waited(host, began)


def test_a_reboot_in_the_middle_of_a_job_ends_at_the_saved_layout(host):
    host.sim("delays create-ci=1")
    paused_apply(host, "new", "change pause nth=2")
    old = host.boot_id()
    host.run(f"systemctl reboot && {host.simctl} release", check=False)
    host.wait_boot(old)
    assert (at_rest(host)["state"], host.placements()) == ("ready", PLACEMENTS[saved_layout(host)])
    assert host.active(KUBELET)


def test_direct_shares_the_daemons_lock_and_the_daemon_finishes_a_direct_job_that_was_killed(host):
    host.configure('[drift]\ninterval = "1s"')
    host.run("systemctl reload migd.service")
    began = time.monotonic()
    paused_apply(host, "new --direct", "change pause nth=5 after=true")
    assert not host.active(KUBELET)
    assert host.migctl("apply old", code=3)["error"]["kind"] == "Busy"

    host.run("kill -KILL $(cat /run/migctl.pid)")

    eventually(lambda: host.active(KUBELET), "the daemon has brought kubelet back at its next check")
    assert (at_rest(host)["state"], host.placements()) == ("ready", PLACEMENTS["old"])
    assert_clients_waited(host, began)
