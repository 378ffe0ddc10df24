"""Kills, power cuts and driver troubles in the middle of a lease's life. tests/engine tries every step."""

import time

import pytest

from pool_host import USERS, PoolHost
from testhost import DEADLINE, eventually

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


SLOW_MISHAPS = [
    pytest.param(mishap, marks=pytest.mark.slow) for mishap in (kill_holder, PoolHost.reload_driver, PoolHost.cut_power)
]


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


@pytest.mark.slow
@pytest.mark.parametrize("mishap", [kill_daemon, PoolHost.cut_power])
def test_a_change_of_mode_that_is_cut_short_leaks_nothing(pool, mishap):
    site = pool("H100-80GB")
    host = site.host
    for after in "false", "true":
        for before, wanted in ("1g", "gpu"), ("gpu", "1g"):
            host.run(f"migctl run {before} --wait 1m -- true", user=USERS[0])
            host.sim(f"fault set-mode pause after={after}")
            acquire = host.spawn(f"exec migctl acquire {wanted} --name nb", user=USERS[1])
            host.sim(f"wait-paused {DEADLINE}")
            mishap(site)
            assert acquire.wait(DEADLINE) != 0
            host.migctl("wait")
            site.assert_empty()
            (gpu,) = host.machine()["gpus"]
            assert gpu["enabled"] == gpu["pending"]


@pytest.mark.slow
def test_usage_adds_up_across_a_restart_a_reboot_and_a_power_cut(pool):
    site = pool()
    host, (keeper, runner) = site.host, USERS[:2]

    def used(user):
        """The user's leases, and GPU-seconds."""
        (row,) = [row for row in host.migctl("usage", user="tester")["users"] if row["user"] == user]
        return row["leases"], row["gpu_hours"] * 3600

    began = time.monotonic()
    host.migctl("acquire 3g --name infer", user=keeper)
    host.run("migctl run gpu -- sleep 2", user=runner)
    eventually(lambda: len(site.leases()) == 1, "the run has ended")
    ended = used(runner)
    assert ended[0] == 1 and 2 <= ended[1] <= time.monotonic() - began

    for outage in lambda: host.run("systemctl restart migd"), site.reboot:
        before = used(keeper)[1]
        outage()
        assert used(keeper)[1] > before >= 1 and used(runner) == pytest.approx(ended)
    site.cut_power()
    leases, seconds = used(keeper)
    # A 3g has half of the memory.
    assert leases == 1 and before < seconds <= (time.monotonic() - began) / 2
    assert used(runner) == pytest.approx(ended)


def test_an_instance_that_dcgm_keeps_serves_the_next_request_or_goes_with_its_restart(pool):
    site = pool("H100-80GB")
    host = site.host
    host.stand_in("nvidia-dcgm.service", command=f"{host.simctl} run all kind=subscriber")
    eventually(lambda: host.machine()["users"], "DCGM has subscribed")
    began = time.monotonic()

    for _ in range(9):
        host.run("migctl run 1g -- true", user=USERS[0])
    assert host.events(since=began) == [] and host.migctl("status")["state"] == "ready"

    whole = site.start("7g --wait 1m", USERS[1])
    site.granted(whole)
    eventually(lambda: [event.what for event in host.events(since=began)] == ["stop", "start"], "DCGM is back")
    assert site.end(whole) == 0
    eventually(lambda: site.states() == ["releasing"] and site.leases()[0]["problem"], "DCGM keeps the instance")
    # Nothing announces that a holder which migd cannot see has gone, so a release has it try again.
    host.run(f"systemctl stop nvidia-dcgm && migctl release {site.leases()[0]['id']}")
    site.assert_empty()


@pytest.mark.slow
def test_a_request_under_a_driver_mismatch_is_told_so_or_waits_for_the_reload(pool):
    site = pool("H100-80GB")
    host = site.host
    host.sim("set driver=mismatch")
    for _ in range(2):
        refused = host.run("migctl run 1g -- true", user=USERS[0], check=False)
        assert refused.returncode == 125 and "mismatch" in refused.stderr and "no room" not in refused.stderr
        host.run("systemctl restart migd")

    run = site.start("1g --wait 10m", USERS[0])
    site.await_waiting(1)
    host.sim("set driver=loaded")
    site.reload_driver()
    site.granted(run)


@pytest.mark.slow
def test_a_lease_on_one_gpu_and_a_self_test_of_another_both_succeed(pool):
    site = pool()
    host = site.host
    leaving = site.start("1g --gpu 1", USERS[0])
    site.granted(leaving)
    host.sim("fault create-gi pause nth=5 gpu=0")
    selftest = host.spawn("exec migctl selftest --gpu 0 --yes")
    host.sim(f"wait-paused {DEADLINE}")
    assert host.migctl("acquire 3g --name nb", user=USERS[1])["gpu"] == 1 and site.end(leaving) == 0
    host.sim("release")

    output = selftest.communicate(timeout=DEADLINE)
    assert selftest.returncode == 0, output
    assert host.instances() == [[], ["3g.40gb"]] and host.migctl("status")["state"] == "ready"


@pytest.mark.slow
def test_no_id_repeats_after_a_reboot_and_a_new_account_inherits_no_lease(pool):
    site = pool("H100-80GB")
    host = site.host
    ids = []
    for outage in site.reboot, site.cut_power, lambda: None:
        ids.append(int(host.out("migctl run 1g -- printenv MIGD_LEASE", user=USERS[0])))
        outage()
    assert ids == sorted(set(ids))

    lease = host.migctl("acquire 3g --name theirs", user=USERS[7])
    host.run(f"userdel {USERS[7]} && useradd -u {lease['uid']} heir")
    host.run("migctl run 1g -- true", user="heir")
    site.assert_empty()
    assert site.openable("heir") == set()
