"""Kills, power cuts and driver troubles in the middle of a lease's life. tests/engine tries every step."""

import pytest

from pool_host import USERS
from testhost import ANNOUNCE_MODULE, DEADLINE, DRIVER_ROOT, eventually

STEPS = [f"{call} pause after={after}" for call in ("create-gi", "create-ci") for after in ("false", "true")]
STEPS += [step.replace("create", "destroy") for step in STEPS]


def kill_daemon(site):
    site.host.run("systemctl kill --signal=KILL migd.service")
    site.host.sim("release")


def kill_holder(site):
    for lease in site.leases():
        if lease["pid"]:
            site.host.run(f"kill -KILL {lease['pid']}", check=False)  # While an instance is destroyed, it has gone.
    site.host.sim("release")


def reload_driver(site):
    site.host.sim("reload", "release")
    site.host.run(["python3", "-c", ANNOUNCE_MODULE])


def cut_power(site):
    site.host.power_cut()
    for node in (site.host.disk / DRIVER_ROOT[1:]).glob("dev/nvidia-caps/*"):
        node.unlink()
    site.host.boot()


SLOW_MISHAPS = [pytest.param(mishap, marks=pytest.mark.slow) for mishap in (kill_holder, reload_driver, cut_power)]


@pytest.mark.parametrize("mishap", [kill_daemon, *SLOW_MISHAPS])
def test_at_every_driver_call_nothing_leaks_and_the_named_lease_stays(pool, mishap):
    site = pool("H100-80GB")
    host = site.host
    named = host.migctl("acquire 3g --name infer", user=USERS[0])

    def is_whole():
        held = [
            (lease["id"], lease["start"], lease["state"])
            for lease in host.migctl("leases", code=None).get("leases", [])
        ]
        return held == [(named["id"], named["start"], "active")] and host.instances() == [["3g.40gb"]]

    for step in STEPS:
        host.sim(f"fault {step}")
        run = host.spawn("exec migctl run 2g -- true", user=USERS[1])
        host.sim(f"wait-paused {DEADLINE}")
        mishap(site)
        run.communicate(timeout=DEADLINE)
        eventually(is_whole, f"only the named lease is left after {step}")
        eventually(lambda: host.migctl("status", code=None)["state"] == "ready", f"the host is ready after {step}")
        assert site.openable(USERS[0]) == site.nodes_of(site.leases()[0]["uuid"]), step
        assert site.openable(USERS[1]) == set()


def test_a_driver_error_is_told_and_a_held_instance_goes_when_its_holder_does(pool):
    site = pool("H100-80GB")
    host = site.host
    host.sim("fault create-ci fail")
    failed = host.run("migctl run 2g -- true", user=USERS[0], check=False)
    assert failed.returncode == 125 and "compute instance" in failed.stderr
    site.assert_empty()

    # A child that outlives the command keeps the instance, and a restart of the daemon forgets neither.
    run = site.start("7g", USERS[0])
    pid, _ = site.granted(run)
    host.stand_in("child.service", command=f"{host.simctl} run 0 at=0")
    eventually(lambda: host.machine()["users"], "the child is on the instance")
    host.run(f"systemctl restart migd.service && kill -KILL {pid}")
    eventually(lambda: [lease["state"] for lease in site.leases()] == ["overdue"], "the lease is overdue")
    assert "child.service" in site.leases()[0]["problem"] and host.active("child.service")
    host.run("systemctl stop child.service")
    site.assert_empty()
