"""A full disk, a damaged file or a driver that goes leaves a quiet host that names the cause and has a way out."""

import time

from host_checks import (
    HALVES,
    KUBELET,
    REFRESH,
    SEVENTHS,
    announced_state,
    at_rest,
    daemon_pid,
    history,
    kill_daemon,
    message,
    outcome,
    paused_apply,
    saved_layout,
    state,
    status,
    steps,
)
from testhost import eventually

STATE = "/var/lib/migd"
MID_JOB = "change pause nth=5 after=true"


def sessions(host):
    return host.machine()["counters"]["sessions"]


def test_a_disk_that_fills_in_mid_job_leaves_a_quiet_host_until_there_is_room(gpu_host):
    host = gpu_host()
    host.stand_in(REFRESH, command="true", service="Type=oneshot", start=False)
    host.run(f"systemctl stop migd && mount -t tmpfs -o size=256k tmpfs {STATE} && systemctl start migd")
    host.migctl("apply all-3g.40gb")
    apply = paused_apply(host, "all-1g.10gb", MID_JOB)
    host.run(f"cat /dev/zero >{STATE}/filler; {host.simctl} release")
    outcome(apply)
    host.run(f"systemctl stop {KUBELET}")
    began, opened = time.monotonic(), sessions(host)

    for _ in range(5):
        now = host.migctl("status", code=1, user="tester")
        assert now["state"] == "degraded" and "No space left" in now["problems"][0]
        assert now["remedy"] == {"action": "mend-disk", "folder": STATE}
    assert "No space left" in message(host.migctl("apply all-7g", code=2))
    assert steps(host, began) == [] and sessions(host) - opened <= 5

    host.run(f"rm {STATE}/filler")
    assert (state(host), saved_layout(host), host.instances()) == ("ready", "all-1g.10gb", [SEVENTHS] * 2)
    assert steps(host, began) == []


def test_whatever_stands_in_a_state_files_place_is_named_and_its_remedy_clears_it(gpu_host):
    host = gpu_host("H100-80GB", layout="all-3g.40gb")
    pid = daemon_pid(host)
    damages = {
        "test -e $0 || echo '{}' >$0; printf '\\377' >>$0": "migctl reset-failed",
        "rm -f $0; mkfifo $0": "migctl reset-failed",
        "rm -f $0; mkdir $0": "rmdir {path}",
    }
    for name in ("intent.json", "reboot-guard.json", "history.json"):
        path = f"{STATE}/{name}"
        for damage, remedy in damages.items():
            host.run(["sh", "-c", damage, path])
            now = status(host)
            (told,) = now["problems"] + now["warnings"]
            assert path in told and remedy.format(path=path) in told, damage

            host.run(remedy.format(path=path))
            now = status(host)
            assert (now["state"], now["warnings"]) == ("ready", []), (name, damage)
    host.migctl("apply all-1g.10gb")
    assert daemon_pid(host) == pid


def test_a_job_whose_record_is_destroyed_ends_unknown_and_its_clients_are_not_forgotten(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    apply = paused_apply(host, "all-1g.10gb", MID_JOB)
    host.run(f"truncate -s 20 {STATE}/intent.json")
    kill_daemon(host)
    host.sim("clear-faults", "release")

    code, job = outcome(apply)

    assert (code, job["result"], job["id"]) == (6, "unknown", 2)
    now = at_rest(host)
    assert now["state"] == "degraded" and f"these enabled clients are down: {KUBELET}" in now["problems"]
    for action in ("reset-failed", "reapply"):
        assert status(host)["remedy"] == {"action": action}
        host.migctl(action)
    assert (state(host), host.instances(), host.active(KUBELET)) == ("ready", [HALVES] * 2, True)
    assert [job["id"] for job in history(host)] == [1, 3, 4]


def test_a_driver_that_goes_in_mid_job_and_returns_gets_the_saved_layout_unasked(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    placements = host.placements()
    apply = paused_apply(host, "all-1g.10gb", MID_JOB)
    host.sim("set driver=absent", "reload", "release")
    assert outcome(apply)[0] == 6

    host.sim("set driver=loaded")

    eventually(lambda: announced_state(host) == "ready", "the layout is back")
    assert (host.placements(), history(host)[-1]["kind"], host.active(KUBELET)) == (placements, "boot", True)


def test_a_driver_that_is_slow_to_start_is_not_a_missing_one(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    # Longer than a status call waits.
    host.sim("delays init=25")
    now = host.migctl("status")
    assert now["state"] == announced_state(host) == "ready"
    assert "earlier read" in now["warnings"][0] and "slow" in now["warnings"][0]
