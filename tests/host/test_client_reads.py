"""A job and the units that it waits for can ask migd whatever they like, and neither waits for the other in vain."""

import json
import time

from host_checks import (
    KUBELET,
    ONESHOT,
    REFRESH,
    SEVENTHS,
    failed_units,
    gpu_user,
    history,
    outcome,
    paused_apply,
    status,
    steps,
)
from testhost import eventually

SLURMD, DRAIN = "slurmd.service", "drain.service"
# Asks in each way, and notes how many devices it was told of.
READ = """#!/bin/sh -e
migctl wait --timeout 10m && migctl status
migctl export -o env >/run/devices-$1
"""


def devices_seen(host, name):
    return len(host.read(f"/run/devices-{name}").splitlines())


def test_units_that_a_job_starts_read_the_final_layout(gpu_host):
    host = gpu_host(settings='[clients]\nafter = ["resume"]', layout="all-3g.40gb")
    host.write("/usr/local/bin/read-layout", READ, mode=0o755)
    host.stand_in(SLURMD, service="ExecStartPre=read-layout client")
    host.stand_in(REFRESH, command="read-layout refresh", service="Type=oneshot", start=False)
    host.stand_in("resume.service", command="read-layout after", service="Type=oneshot", start=False)

    host.migctl("apply all-1g.10gb")

    assert [devices_seen(host, name) for name in ("refresh", "client", "after")] == [14] * 3


def test_a_client_that_is_started_in_mid_job_ends_up_with_the_final_layout(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    host.stand_in(SLURMD, service="ExecStartPre=sh -c 'nvidia-smi -L | grep MIG >/run/devices-client'", start=False)
    apply = paused_apply(host, "all-1g.10gb", "create-ci pause nth=6 after=true")
    host.run(f"systemctl start --no-block {KUBELET} {SLURMD}")
    eventually(lambda: host.active(KUBELET), "kubelet runs in mid-job")
    host.sim("release")

    code, job = outcome(apply)

    assert code == 0 and f"{KUBELET}" in job["warnings"][-1] and "in the middle of the job" in job["warnings"][-1]
    assert devices_seen(host, "client") == 14 and host.active(SLURMD)
    assert host.active(KUBELET) and host.events(KUBELET)[-1].time > host.changes()[-1]["ended"]


def test_a_caller_that_the_job_would_stop_is_refused_and_a_client_may_wait_as_it_stops(gpu_host):
    host = gpu_host()
    command = "sh -c 'migctl --json apply all-3g.40gb >/run/reply; true'"
    host.stand_in("site.service", command=command, unit=f"Requires={KUBELET}\nAfter={KUBELET}", service=ONESHOT)
    refusal = json.loads(host.read("/run/reply"))["error"]["message"]
    assert "site.service" in refusal and "Requires=" in refusal
    assert (history(host), host.changes(), steps(host, 0, KUBELET)) == ([], [], [(KUBELET, "start")])

    host.run("systemctl disable --now site.service")
    host.stand_in(SLURMD, service="ExecStop=migctl wait --timeout 1h\nTimeoutStopSec=1h")
    assert sorted(host.migctl("apply all-3g.40gb")["stopped"]) == [KUBELET, SLURMD]
    assert failed_units(host) == []


def test_a_job_that_only_waits_holds_no_session_and_says_what_it_waits_for(gpu_host):
    host = gpu_host(settings=f'[clients]\nbefore = ["{DRAIN}"]', layout="all-3g.40gb")
    drain = (
        "sh -c 'migctl wait && migctl export -o env >/run/devices-drain && while [ -e /run/x ]; do sleep 0.05; done'"
    )
    host.stand_in(DRAIN, command=drain, service="Type=oneshot", start=False)
    gpu_user(host, "training.service", "0 at=0")
    assert "first runs the Before units" in " ".join(host.out("migctl plan all-1g.10gb").split())

    def waiting_in(phase, activity):
        apply = host.spawn("migctl --json apply all-1g.10gb --wait-idle 1h")
        wanted = (phase, True)

        def waits():
            job = status(host)["job"] or {"phase": None, "activity": ""}
            return (job["phase"], activity in job["activity"]) == wanted

        eventually(waits, f"the job is in {phase}")
        eventually(lambda: host.machine()["sessions"] == [], "no session is open")
        for user in (None, "tester"):
            for flags in ("", "--direct"):
                assert len(host.migctl(f"{flags} export -o env", user=user)["devices"]) == 4
        return apply

    host.run("touch /run/x")
    apply = waiting_in("before", DRAIN)
    eventually(lambda: host.exists("/run/devices-drain") and devices_seen(host, "drain") == 4, "the drain has read")
    host.migctl("cancel")
    assert outcome(apply)[0] == 4 and failed_units(host) == []

    host.run("rm /run/x")
    began = time.monotonic()
    apply = waiting_in("wait-idle", "training.service")
    assert steps(host, began, KUBELET) == []
    host.run("systemctl stop training.service")
    assert outcome(apply)[0] == 0 and host.instances() == [SEVENTHS] * 2
