"""A lab's server: whole GPUs and instances from one pool, fair shares, and overdue work."""

import time

import pytest

from pool_host import USERS
from testhost import DEADLINE, eventually

# Fails if another job has one of its devices, or if `status` lacks its lease or a device. Prints how many it has.
JOB = """set -e
devices=$(echo $CUDA_VISIBLE_DEVICES | tr , ' ')
cd /tmp && mkdir $devices
migctl status --json | python3 -IS /opt/shown $MIGD_LEASE $devices
rmdir $devices
echo $devices | wc -w
"""
SHOWN = """import json, sys
status, (lease, *uuids) = json.load(sys.stdin), sys.argv[1:]
owners = {}
for gpu in status["gpus"]:
    owners[gpu["uuid"]] = not gpu["mig"]["enabled"] and gpu.get("lease")
    owners.update((ci["uuid"], gi.get("lease")) for gi in gpu["mig"]["instances"] for ci in gi["compute"])
assert all(owners[uuid]["id"] == int(lease) for uuid in uuids)
assert [it["state"] for it in status["leases"] if it["id"] == int(lease)] == ["active"], status["leases"]
assert status["state"] == "ready", status
"""
IGNORES_SIGTERM = "sh -c 'trap \"echo TERM\" TERM; echo $MIGD_LEASE; while :; do sleep 0.1; done'"


def test_eight_users_share_four_gpus_as_instances_and_whole(pool):
    site = pool("4xH100-80GB")
    host = site.host
    host.stand_in("nvidia-dcgm.service", command=f"{host.simctl} run all kind=monitor")
    host.write("/opt/job", JOB)
    host.write("/opt/shown", SHOWN)
    began, requests = time.monotonic(), [("1g", 1), ("3g,1g", 2), ("gpu:2", 2)]

    turns = [requests[number % 3 :] + requests[: number % 3] for number in range(len(USERS))]
    scripts = [" && ".join(f"migctl --json run {it} --wait 10m -- sh /opt/job" for it, _ in turn) for turn in turns]
    users = [host.spawn(script, user) for script, user in zip(scripts, USERS, strict=True)]

    for process, turn in zip(users, turns, strict=True):
        assert process.communicate(timeout=DEADLINE) == ("".join(f"{count}\n" for _, count in turn), "")
    site.assert_empty()
    assert host.events(since=began) == [] and len(host.migctl("history")["jobs"]) == 1
    assert {row["user"]: row["leases"] for row in host.migctl("usage")["users"]} == dict.fromkeys(USERS, 3)


@pytest.mark.slow
def test_a_sweep_under_a_quota_runs_to_its_end_and_a_newcomer_gets_the_next_free_place(pool):
    site = pool(settings="[leases]\nmax-slices-per-user = 7")
    host, (sweeper, neighbour, newcomer) = site.host, USERS[:3]
    host.run("mkfifo -m 666 /tmp/gate")
    sweep = site.crowd(40, "20gb --wait forever -- sh -c ': </tmp/gate'", sweeper)
    site.await_waiting(36)
    eventually(lambda: site.states() == ["active"] * 4, "a GPU's worth of the sweep runs")
    first = site.leases()[0]["pid"]
    site.granted(site.start("7g", neighbour))

    late = site.start("20gb --wait 10m", newcomer)
    assert "number 1 in the queue" in late.stderr.readline()
    host.run(f"kill -KILL {first}")
    site.granted(late)
    assert len(site.waiting()) == 36

    host.spawn("exec sleep infinity >/tmp/gate")
    assert sorted(sweep.communicate(timeout=DEADLINE)[0].split()) == ["0"] * 39 + ["137"]


def test_overdue_work_is_stopped_only_for_a_waiter_and_only_where_that_is_set(pool):
    stopped, kept, waiter = USERS[:3]
    site = pool(settings=f'[leases]\nmax-time = "1s"\ngrace = "1s"\n[leases.users.{stopped}]\non-overdue = "stop"')
    host = site.host
    job, other = (host.spawn(f"exec migctl run 7g -- {IGNORES_SIGTERM}", user) for user in (stopped, kept))
    lease, _ = job.stdout.readline().strip(), other.stdout.readline()
    eventually(lambda: site.states() == ["overdue"] * 2, "both are overdue")
    (uuid,) = [it["uuid"] for it in site.leases() if it["user"] == stopped]
    # Like a tmux server, it has the variables and is no descendant of the job.
    variables = f"MIGD_LEASE={lease} CUDA_VISIBLE_DEVICES={uuid}"
    bystander = host.spawn(f"exec env {variables} sh -c 'echo $$; exec sleep infinity'", stopped)
    pid = bystander.stdout.readline().strip()

    assert host.run("migctl run 7g -- true", user=waiter, check=False).returncode == 125
    time.sleep(2)  # Longer than the grace.
    assert job.poll() is None

    run = site.start("7g --wait 10m", waiter)
    assert job.communicate(timeout=DEADLINE)[0] == "TERM\n" and job.returncode == 137
    eventually(lambda: any(f"PID {pid} " in it["problem"] for it in site.leases()), "the bystander is named")
    host.run(f"kill {pid}")
    assert site.granted(run)[1] == uuid

    # The owner may end it without those conditions. This is the first signal that the other job gets.
    assert other.poll() is None
    host.migctl(f"release {site.leases()[0]['id']} --force", user=kept)
    assert other.communicate(timeout=DEADLINE)[0] == "TERM\n"


@pytest.mark.slow
def test_the_limits_hold_while_the_settings_have_a_mistake_even_after_a_reboot(pool):
    limits = '[leases]\nmax-slices-per-user = 2\nmax-time = "1h"\n'
    site = pool("H100-80GB", settings=limits)
    host = site.host
    host.configure(f'reboot = "never\n{limits}'.replace('"1h"', '"1h'))

    for outage in lambda: None, site.reboot:
        outage()
        assert "over the quota" in host.run("migctl run 3g -- true", user=USERS[0], check=False).stderr
        assert host.migctl("acquire 1g", user=USERS[0])["expires_usec"]
        assert "test.toml:1:" in host.run("migctl doctor", check=False).stdout
