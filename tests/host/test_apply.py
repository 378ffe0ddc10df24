"""The main job, through the installed daemon."""

import time

import pytest

from host_checks import (
    HALVES,
    KUBELET,
    SELECTED,
    SEVENTHS,
    assert_clients_waited,
    changes_since,
    gpu_user,
    message,
    saved_layout,
    state,
    status,
    steps,
    untouched,
)
from testhost import PROJECT


@pytest.mark.parametrize("driver_root", [False, True], ids=["loader", "driver-root"])
def test_a_production_layout_is_applied_while_kubelet_is_down_and_undone(hosts, driver_root):
    host = hosts("8xA100-80GB", driver_root=driver_root)
    host.stand_in(KUBELET, service=f"ExecStartPre=-cp {SELECTED} /run/saved-at-start")
    host.copy_in(PROJECT / "tests/fixtures/dgx-configmap.yaml", "/root/site.yaml")
    assert host.placements() == [None] * 8
    began = time.monotonic()

    assert host.migctl("apply -f /root/site.yaml -c research")["result"] == "applied"

    mixed = [["2g.20gb", "2g.20gb", "3g.40gb"], ["1g.10gb", "1g.10gb", "2g.20gb", "3g.40gb"]]
    assert host.instances() == [["7g.80gb"]] * 4 + [HALVES, ["2g.20gb"] * 3] + mixed
    assert steps(host, began) == [(KUBELET, "stop"), (KUBELET, "start")]
    assert_clients_waited(host, began)
    # The choice is saved only after the readback.
    assert 'layout = "research"' in host.read("/run/saved-at-start")
    host.migctl("assert -f /root/site.yaml -c research")

    host.migctl("apply -f /root/site.yaml -c all-disabled")
    assert host.placements() == [None] * 8
    assert_clients_waited(host, began)


def test_applying_the_same_layout_again_touches_nothing(gpu_host):
    host = gpu_host(layout="all-balanced")
    with untouched(host):
        job = host.migctl("apply all-balanced")
    assert (job["result"], job["changed"], job["stopped"]) == ("unchanged", False, [])


def test_changing_one_gpu_leaves_the_other_its_job_and_its_saved_choice(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    pid = gpu_user(host, "training.service", "0 at=4")
    before, began = host.machine()["gpus"][0], time.monotonic()

    host.migctl("apply all-1g.10gb --gpu 1")

    assert {change["gpu"] for change in changes_since(host, began)} == {1}
    assert host.machine()["gpus"][0] == before
    assert host.show("training.service", "MainPID") == str(pid)
    host.run("systemctl disable training.service")
    host.reboot()
    assert host.instances() == [HALVES, SEVENTHS]
    assert [gpu["layout"] for gpu in status(host)["gpus"]] == ["all-3g.40gb", "all-1g.10gb"]


def test_whichever_change_fails_the_old_placements_choice_and_clients_come_back(gpu_host):
    host = gpu_host("A100-80GB,H100-80GB")
    # Not where the planner would put it, so only a true rollback finds this place again.
    host.sim("create 0 2g.20gb at=2")
    host.migctl("apply 2g.20gb --gpu 0")
    old, choice = host.placements(), host.read(SELECTED)

    for nth in range(1, 50):
        began = time.monotonic()
        host.sim("clear-faults", f"fault change fail nth={nth}")
        job = host.migctl("apply 3g.40gb:2", code=None)
        if not host.machine()["faults"][0]["fired"]:
            break
        assert (job["result"], job["error"]["kind"]) == ("rolled-back", "Driver"), nth
        assert (host.placements(), host.read(SELECTED), state(host)) == (old, choice, "ready"), nth
        assert_clients_waited(host, began)

    assert (job["result"], job["driver_changes"]) == ("applied", nth - 1)
    assert host.instances() == [HALVES, HALVES]


def test_a_bad_request_gets_a_clear_error_and_changes_nothing(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    entry = "{device-filter: H200, devices: all, mig-enabled: false}"
    host.write("/root/other.yaml", f"version: v1\nmig-configs:\n  other: [{entry}]\n")
    pid = gpu_user(host, "training.service", "1 at=4")
    with untouched(host):
        assert "2g.20gb" in message(host.migctl("apply 2g.10gb:3", code=2))
        assert host.migctl("apply 4g.40gb:2", code=2)["error"]["kind"] == "DoesNotFit"
        assert "no GPU" in message(host.migctl("apply -f /root/other.yaml -c other", code=2))
        busy = host.migctl("apply all-1g.10gb", code=3)
    assert busy["result"] == "refused"
    assert f"PID {pid} (sleep, unit training.service) on GPU 1, 3g.40gb at 4" in message(busy)


def test_a_mode_that_reads_back_wrong_is_never_a_success(gpu_host):
    host = gpu_host("H100-80GB", settings='reboot = "never"')
    host.sim("fault set-mode ignore times=forever")
    job = host.migctl("apply all-enabled", code=5)
    assert (job["result"], saved_layout(host), host.placements()) == ("reboot-required", None, [None])
    assert host.active(KUBELET)


def test_missing_driver_permission_is_reported_with_the_fix(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    for permission in ("none", "read-only"):
        host.sim(f"set permission={permission}")
        job = host.migctl("apply all-1g.10gb", code=None)
        assert job["error"]["kind"] == "NoPermission", permission
        assert "root" in message(job)
        assert job["result"] in ("refused", "rolled-back")
        assert host.instances() == [HALVES, HALVES] and host.active(KUBELET)


@pytest.mark.parametrize(
    "spoil, cause",
    [
        ("mount -t tmpfs -o size=16k full /var/lib/migd && ! cat /dev/zero >/var/lib/migd/filler", "No space left"),
        ("mount -t tmpfs -o size=16k full /etc/migd && ! cat /dev/zero >/etc/migd/filler", "No space left"),
        ("mount --rbind /etc /etc && mount -o remount,bind,ro /etc", "Read-only file system"),
    ],
    ids=["full-var", "full-etc", "read-only-etc"],
)
def test_a_disk_that_cannot_be_written_refuses_the_job_before_any_change(gpu_host, spoil, cause):
    host = gpu_host()
    host.run(f"{spoil} && systemctl restart migd.service")
    with untouched(host):
        job = host.migctl("apply all-balanced", code=2)
    assert job["error"]["kind"] == "Storage" and cause in message(job)
