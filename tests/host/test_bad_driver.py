"""A driver that hangs, crashes, loses a GPU or is reloaded."""

import time

from host_checks import (
    HALVES,
    KUBELET,
    SEVENTHS,
    announced_state,
    assert_clients_waited,
    at_rest,
    daemon_pid,
    history,
    message,
    outcome,
    paused_apply,
    restart_daemon,
    state,
    status,
    untouched,
)
from testhost import ANNOUNCE_MODULE, eventually


def test_a_call_that_never_returns_ends_the_job_and_not_the_daemon(gpu_host):
    host = gpu_host(settings='[timeouts]\ndriver-call = "10s"', boot=False)
    host.write("/etc/systemd/system/migd.service.d/watchdog.conf", "[Service]\nWatchdogSec=6s\n")
    host.boot()
    host.migctl("apply all-3g.40gb")
    pid, old = daemon_pid(host), host.placements()

    apply = paused_apply(host, "all-1g.10gb", "create-gi hang nth=2")
    assert (announced_state(host), state(host)) == ("applying", "applying")

    code, job = outcome(apply)
    assert (code, job["result"]) == (4, "rolled-back") and "10" in message(job)
    assert (host.placements(), daemon_pid(host), host.machine()["sessions"]) == (old, pid, [])
    assert host.active(KUBELET)


def test_a_crash_in_the_driver_is_rolled_back(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    pid, old, began = daemon_pid(host), host.placements(), time.monotonic()
    host.sim("fault create-ci crash nth=3 after=true")
    host.migctl("apply all-1g.10gb", code=4)
    assert (host.placements(), daemon_pid(host), state(host)) == (old, pid, "ready")
    assert_clients_waited(host, began)


def test_a_slow_job_ends_by_its_deadline(gpu_host):
    host = gpu_host(layout="all-enabled")
    host.configure('[timeouts]\njob = "5s"')
    host.sim("delays create-gi=3")
    job = host.migctl("apply all-1g.10gb", code=4)
    assert (job["error"]["kind"], host.placements()) == ("TimedOut", [[], []])
    assert len([change for change in host.changes() if change["call"] == "create-gi"]) <= 2
    assert host.active(KUBELET)


def test_a_gpu_lost_in_a_job_leaves_the_host_degraded_with_the_rest_restored(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    apply = paused_apply(host, "all-1g.10gb", "create-gi pause gpu=1 nth=2")
    host.sim("gpu 1 lost=true", "release")

    code, job = outcome(apply)
    assert (code, job["result"]) == (6, "degraded") and job["error"] and job["rollback_error"]
    assert host.instances()[0] == HALVES and host.active(KUBELET)
    now = restart_daemon(host)
    assert (now["state"], [gpu["index"] for gpu in now["lost_gpus"]]) == ("degraded", [1])

    host.sim("gpu 1 lost=false")
    host.migctl("apply all-3g.40gb")
    assert (host.instances(), state(host)) == ([HALVES, HALVES], "ready")


def test_a_destroy_that_fails_briefly_is_tried_again(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    host.sim("fault destroy-gi fail code=19 times=3")
    host.migctl("apply all-1g.10gb")
    assert (host.instances(), host.machine()["faults"][0]["fired"]) == ([SEVENTHS, SEVENTHS], 3)


def test_a_reload_that_the_kernel_announces_is_reapplied_unasked(gpu_host):
    host = gpu_host("A100-80GB,H100-80GB", layout="all-balanced")
    old, began = host.placements(), time.monotonic()
    host.sim("reload")
    assert host.placements() == [[], None]

    host.run(["python3", "-c", ANNOUNCE_MODULE])

    eventually(lambda: [job["kind"] for job in history(host)] == ["apply", "boot"], "a boot job has run")
    assert (host.placements(), state(host)) == (old, "ready")
    assert_clients_waited(host, began)


def test_a_module_that_the_boot_job_has_waited_for_brings_no_second_job(gpu_host):
    host = gpu_host("H100-80GB", layout="all-3g.40gb")
    host.sim("reload", "set driver=absent")
    host.run("rm /run/migd/booted && systemctl restart migd.service")
    eventually(lambda: (status(host)["job"] or {}).get("phase") == "wait-driver", "the boot job waits")
    host.sim("fault create-gi pause", "set driver=loaded")
    host.run(["python3", "-c", ANNOUNCE_MODULE])
    host.sim("wait-paused 120", "release")
    at_rest(host)

    # The supervisor takes a module's load before a reload, so the check that follows shows that it has done so.
    host.configure('[publish]\nmetrics-file = "/run/migd.prom"')
    host.run("systemctl reload migd.service")
    eventually(lambda: host.run("test -e /run/migd.prom", check=False).returncode == 0, "the daemon has checked")
    assert [job["kind"] for job in history(host)] == ["apply", "boot"]


def test_a_driver_that_goes_and_comes_back_is_reapplied_unasked(gpu_host):
    host = gpu_host("A100-80GB,H100-80GB", settings='[drift]\ninterval = "1s"', layout="all-balanced")
    old = host.placements()
    host.sim("set driver=mismatch")
    eventually(lambda: announced_state(host) == "no-driver", "the periodic check misses the driver")
    assert status(host)["problems"]
    with untouched(host):
        assert host.migctl("apply all-1g", code=7)["error"]["kind"] == "NoDriver"

    host.sim("reload", "set driver=loaded")

    eventually(lambda: announced_state(host) == "ready", "the layout is back")
    assert host.placements() == old and host.active(KUBELET)
