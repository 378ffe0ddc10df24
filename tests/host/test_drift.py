"""The status is the hardware's truth, and drift is mended only when asked for."""

import time

from host_checks import (
    HALVES,
    KUBELET,
    announced_state,
    assert_clients_waited,
    gpu_user,
    history,
    restart_daemon,
    status,
    untouched,
)
from testhost import eventually

OFTEN = '[drift]\ninterval = "1s"\n'


def await_checks(host, count):
    enough = host.machine()["counters"]["sessions"] + count
    eventually(lambda: host.machine()["counters"]["sessions"] >= enough, "the daemon has looked again")


def test_changes_by_hand_show_as_drift_with_the_difference_and_are_left_alone(gpu_host):
    host = gpu_host(settings=OFTEN, layout="all-3g.40gb")
    host.sim("destroy 0 at=4", "destroy 1")
    with untouched(host):
        eventually(lambda: announced_state(host) == "drifted", "the daemon notices unasked")
        await_checks(host, 2)
        now = host.migctl("status", code=1)
        assert restart_daemon(host)["state"] == "drifted"
    differences = [gpu["differences"] for gpu in now["gpus"]]
    assert differences == [["3g.40gb: found 1, wanted 2"], ["3g.40gb: found 0, wanted 2"]]
    assert [gpu["devices"] for gpu in now["gpus"]] == [{"3g.40gb": 1}, {}]


def test_repair_mends_around_a_busy_instance_and_waits_for_one_that_is_in_the_way(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    host.sim("destroy 0 at=4", "destroy 1", "create 1 7g.80gb")
    kept = gpu_user(host, "wanted.service", "0 at=0")
    gpu_user(host, "stray.service", "1 at=0")
    began = time.monotonic()

    host.configure(OFTEN + 'action = "repair"')
    host.run("systemctl reload migd.service")

    eventually(lambda: history(host)[-1]["kind"] == "repair", "a repair has run")
    assert host.instances() == [HALVES, ["7g.80gb"]]
    assert_clients_waited(host, began)
    with untouched(host):
        await_checks(host, 4)
    assert {status(host)["state"] for _ in range(10)} == {"drifted"}

    host.run("systemctl stop stray.service")
    eventually(lambda: announced_state(host) == "ready", "the rest is repaired")
    assert host.instances() == [HALVES, HALVES] and host.show("wanted.service", "MainPID") == str(kept)


def test_a_repair_that_fails_neither_reboots_nor_stops_the_clients_again(gpu_host):
    host = gpu_host(settings='reboot = "always"\n' + OFTEN + 'action = "repair"', layout="all-3g.40gb")
    host.sim("passthrough all", "mode 1 off")
    eventually(lambda: history(host)[-1]["kind"] == "repair", "a repair has run")
    with untouched(host):
        await_checks(host, 4)
    assert (status(host)["state"], host.reboots()) == ("degraded", 0)
    assert host.active(KUBELET)
