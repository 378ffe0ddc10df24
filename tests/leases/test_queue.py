"""Long queues on a real bus, which limits connections, pending replies and match rules."""

import time

import pytest

from pool_host import USERS, crowd_script
from testhost import DEADLINE, eventually

MOST_OF_ONE_USER, MOST = 200, 1024


def refusal(site, user):
    refused = site.host.run("migctl run 7g --wait 1h -- true", user=user, check=False)
    assert refused.returncode == 125
    return refused.stderr


@pytest.mark.slow
def test_one_users_200_requests_keep_their_order_through_a_restart_and_all_are_served(pool):
    site = pool("H100-80GB")
    host = site.host
    host.migctl("acquire 7g --name full")
    crowd = site.crowd(MOST_OF_ONE_USER, "7g --wait 1h -- true", USERS[0])
    order = [request["id"] for request in site.await_waiting(MOST_OF_ONE_USER)]
    assert "200 of this user's requests wait already" in refusal(site, USERS[0])

    host.run("systemctl restart migd && migctl release full")

    assert crowd.communicate(timeout=3 * DEADLINE) == ("0\n" * MOST_OF_ONE_USER, "")
    granted = host.journal("MESSAGE_ID=8f3c5a0e6d1b4f27a9c4e2b7d0a61c10", f"MIGD_USER={USERS[0]}")
    assert [int(entry["MIGD_LEASE"]) for entry in granted] == order
    site.assert_empty()


@pytest.mark.slow
def test_a_full_queue_outlasts_a_restart_and_loses_only_a_caller_that_is_killed(pool):
    site = pool("H100-80GB")
    host = site.host
    # dbus-daemon asks for 65,536 descriptors, and keeps its 1,024 where a container may not have that many.
    host.write("/etc/systemd/system/dbus.service.d/files.conf", "[Service]\nLimitNOFILE=4096\n")
    site.reboot()
    host.migctl("acquire 7g --name full")
    for user, count in zip(USERS, [MOST_OF_ONE_USER] * 5 + [23], strict=False):
        site.crowd(count, "7g --wait forever -- sleep infinity", user)
    ids = {request["id"] for request in site.await_waiting(MOST - 1)}
    host.spawn("exec migctl acquire 7g --wait 1h", USERS[6])
    (last,) = [request for request in site.await_waiting(MOST) if request["id"] not in ids]
    assert "1024 requests wait already" in refusal(site, USERS[7])

    host.run(f"kill -KILL {last['pid']}")
    order = [request["pid"] for request in site.await_waiting(MOST - 1)]

    host.run("systemctl restart migd && migctl release full")
    eventually(lambda: [(it["pid"], it["state"]) for it in site.leases()] == [(order[0], "active")], "the first runs")
    # The daemon keeps a place for a minute without being asked again.
    time.sleep(65)
    assert {request["pid"] for request in site.waiting()} == set(order[1:])


@pytest.mark.slow
def test_the_queues_of_four_dynamic_users_shut_nobody_out(pool):
    site = pool("H100-80GB")
    host = site.host
    host.migctl("acquire 4g --name half")
    host.write("/opt/crowd", crowd_script(64, "4g --wait 1h -- true"))
    dynamic = "systemd-run -qP -p DynamicUser=yes"
    crowds = [host.spawn(f"{dynamic} sh /opt/crowd") for _ in range(4)]
    assert len({request["uid"] for request in site.await_waiting(256)}) == 4

    host.run(f"{dynamic} migctl run 1g -- true")
    host.run("systemctl restart migd && migctl release half")
    assert [crowd.communicate(timeout=3 * DEADLINE) for crowd in crowds] == [("0\n" * 64, "")] * 4
    site.assert_empty()


def test_a_stopped_request_is_passed_over_and_is_served_first_once_it_runs_again(pool):
    site = pool("H100-80GB")
    host = site.host
    runs = []
    for count, user in enumerate(USERS[:4]):
        runs.append(site.start("7g --wait 1h", user))
        site.await_waiting(count) if count else site.granted(runs[0])
    holder, stopped, second, third = runs
    pid = site.waiting()[0]["pid"]

    host.run(f"kill -STOP {pid}")
    assert site.end(holder) == 0
    site.granted(second)
    host.run(f"kill -CONT {pid}")
    assert site.end(second) == 0
    assert site.granted(stopped)[0] == pid and site.end(stopped) == 0
    site.granted(third)
