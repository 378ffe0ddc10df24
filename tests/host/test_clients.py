"""Exactly the units that have to stop do, and exactly those come back."""

import time

import pytest

from host_checks import (
    GATE,
    HALVES,
    HOLD,
    KUBELET,
    ONESHOT,
    REFRESH,
    SEVENTHS,
    assert_clients_waited,
    changes_since,
    gpu_user,
    history,
    message,
    outcome,
    saved_layout,
    state,
    status,
    steps,
    untouched,
)
from testhost import DEADLINE, eventually

SLURMD, DCGM = "slurmd.service", "nvidia-dcgm.service"


def test_what_ran_comes_back_and_what_did_not_stays_down(gpu_host):
    host = gpu_host()
    host.stand_in(SLURMD)
    host.run(f"systemctl stop {SLURMD}")
    host.stand_in("nvsm.service", command="true", service=ONESHOT)
    for bystander in ("k3s.service", "nvidia-fabricmanager.service"):
        host.stand_in(bystander)
    began = time.monotonic()

    host.migctl("apply all-3g.40gb")

    assert {unit for unit, _ in steps(host, began)} == {KUBELET, "nvsm.service"}
    assert_clients_waited(host, began)
    assert_clients_waited(host, began, "nvsm.service")


def test_stop_for_mode_units_stop_only_for_a_mode_change(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    host.stand_in("nvsm-core.service")
    assert host.migctl("apply all-1g.10gb")["stopped"] == [KUBELET]
    assert len(host.events("nvsm-core.service")) == 1
    began = time.monotonic()
    host.migctl("apply all-disabled")
    assert_clients_waited(host, began, "nvsm-core.service")


def test_dependents_stop_first_and_come_back_last(gpu_host):
    host = gpu_host()
    host.stand_in("agent.service", unit=f"Requires={KUBELET}\nAfter={KUBELET}")
    host.stand_in("sidecar.service", unit="PartOf=agent.service\nAfter=agent.service")
    host.stand_in("idle.service", unit=f"BindsTo={KUBELET}", start=False)
    chain = [KUBELET, "agent.service", "sidecar.service"]
    assert sorted(host.migctl("plan all-balanced")["units"]["stop"]) == sorted(chain)
    began = time.monotonic()

    host.migctl("apply all-balanced")

    assert steps(host, began) == [(unit, "stop") for unit in reversed(chain)] + [(unit, "start") for unit in chain]


def test_sockets_and_timers_cannot_revive_a_client_and_come_back_with_it(gpu_host):
    host = gpu_host()
    host.write("/etc/systemd/system/slurmd.socket", "[Socket]\nListenStream=/run/slurmd.sock\n")
    host.write("/etc/systemd/system/nvidia-dcgm.timer", "[Timer]\nOnUnitInactiveSec=10ms\nAccuracySec=1ms\n")
    for unit in (SLURMD, DCGM):
        host.stand_in(unit, start=False)
    host.run(f"systemctl start slurmd.socket nvidia-dcgm.timer && systemctl start {SLURMD} {DCGM}")
    host.sim("fault create-gi pause", "delays set-mode=0.2")
    began = time.monotonic()

    apply = host.spawn("migctl --json apply all-3g.40gb")
    host.sim("wait-paused 120")
    knock = "import socket; socket.socket(socket.AF_UNIX).connect('/run/slurmd.sock')"
    assert host.run(["python3", "-c", knock], check=False).returncode
    host.sim("release")

    assert outcome(apply)[0] == 0
    assert host.active("slurmd.socket") and host.active("nvidia-dcgm.timer")
    assert_clients_waited(host, began, SLURMD)
    assert_clients_waited(host, began, DCGM)


def test_a_client_that_waits_to_be_restarted_counts_as_running(gpu_host):
    host = gpu_host()
    host.stand_in(SLURMD, service="Restart=always\nRestartSec=1h")
    host.run(f"systemctl kill --signal=KILL {SLURMD}")
    eventually(lambda: host.show(SLURMD, "SubState") == "auto-restart", "slurmd waits for its restart")
    host.migctl("apply all-enabled")
    assert host.active(SLURMD)


def test_many_jobs_in_a_row_do_not_trip_a_clients_start_limit(gpu_host):
    host = gpu_host("H100-80GB")
    host.stand_in(SLURMD, unit="StartLimitIntervalSec=1h\nStartLimitBurst=2")
    for layout in ("all-enabled", "all-disabled") * 2:
        host.migctl(f"apply {layout}")
    assert host.active(SLURMD)


def test_absent_masked_and_aliased_units_do_not_fail_the_job(gpu_host):
    host = gpu_host(settings='[clients]\nstop = ["absent.service", "masked.service", "alias.service"]')
    host.run(f"ln -s {KUBELET} /etc/systemd/system/alias.service && systemctl mask masked.service")
    began = time.monotonic()
    assert host.migctl("apply all-balanced")["stopped"] == [KUBELET]
    assert_clients_waited(host, began)
    logged = "\n".join(entry["MESSAGE"] for entry in host.journal("-u", "migd.service"))
    assert "skipping absent.service" in logged and "skipping masked.service" in logged


def test_a_client_that_will_not_stop_changes_no_gpu_and_the_request_can_be_repeated(gpu_host):
    host = gpu_host(settings='[timeouts]\nunit = "5s"')
    host.write("/usr/local/bin/hold", HOLD, mode=0o755)
    host.stand_in(SLURMD, service="ExecStop=hold stop\nTimeoutStopSec=1h")
    host.stand_in(DCGM)
    host.run("touch /run/hold-stop")

    job = host.migctl("apply all-3g.40gb", code=None)

    assert job["error"]["kind"] == "Unit" and f"{SLURMD} did not stop" in message(job)
    assert (host.changes(), saved_layout(host)) == ([], None)
    assert host.active(KUBELET) and host.active(DCGM)
    host.run("rm /run/hold-stop")
    eventually(lambda: host.active(SLURMD), "the slow client is back too")
    host.configure("")
    host.migctl("apply all-3g.40gb")
    assert state(host) == "ready"


def test_a_client_that_may_not_be_stopped_refuses_the_job(gpu_host):
    host = gpu_host()
    host.stand_in(SLURMD, unit="RefuseManualStop=yes")
    with untouched(host):
        assert "RefuseManualStop" in message(host.migctl("apply all-balanced", code=2))
    host.run(f"systemctl kill {SLURMD}")
    host.stand_in("keeper.service", unit=f"Upholds={KUBELET}")
    with untouched(host):
        assert "keeper.service" in message(host.migctl("apply all-balanced", code=2))


def test_a_client_that_will_not_start_is_named_apart_from_the_layouts_result(gpu_host):
    host = gpu_host()
    host.stand_in(SLURMD, service="ExecStartPre=test ! -e /run/broken")
    host.run("touch /run/broken")

    job = host.migctl("apply all-3g.40gb", code=6)

    assert (job["result"], job["error"], len(job["unit_errors"])) == ("degraded", None, 1)
    assert SLURMD in job["unit_errors"][0] and SLURMD in status(host)["problems"][0]
    assert (host.instances(), saved_layout(host)) == ([HALVES, HALVES], "all-3g.40gb")
    assert host.active(KUBELET)
    host.run(f"rm /run/broken && systemctl start {SLURMD} && migctl reset-failed")
    assert state(host) == "ready"


def held_units(host, verb):
    return sorted(host.out(f"ls /run | sed -n 's/^held-{verb}-//p'").split())


def two_slow_clients(gpu_host, settings):
    host = gpu_host(settings=settings)
    host.write("/usr/local/bin/hold", HOLD, mode=0o755)
    for unit in (SLURMD, DCGM):
        host.stand_in(unit, service="ExecStop=hold stop-%n\nExecStartPre=hold start-%n")
        host.run(f"touch /run/hold-stop-{unit} /run/hold-start-{unit}")
    return host, host.spawn("migctl --json apply all-enabled")


def test_unit_jobs_are_queued_together(gpu_host):
    host, apply = two_slow_clients(gpu_host, "")
    for verb in ("stop", "start"):
        eventually(lambda verb=verb: held_units(host, verb) == [DCGM, SLURMD], f"both {verb} at once")
        host.run(f"rm /run/hold-{verb}-*")
    assert outcome(apply)[0] == 0


def test_serial_takes_one_unit_at_a_time(gpu_host):
    host, apply = two_slow_clients(gpu_host, "[clients]\nserial = true")
    for verb in ("stop", "start"):
        (first,) = eventually(lambda verb=verb: held_units(host, verb), f"one begins to {verb}")
        assert [line.split()[1] for line in host.out("systemctl list-jobs --no-legend").splitlines()] == [first]
        host.run(f"rm /run/hold-{verb}-*")
    assert outcome(apply)[0] == 0


def test_wait_idle_waits_with_the_clients_running(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    gpu_user(host, "training.service", "0 at=0")
    with untouched(host):
        host.migctl("apply all-1g.10gb --wait-idle 500ms", code=3)
        apply = host.spawn("migctl --json apply all-1g.10gb --wait-idle 10m")
        eventually(lambda: (status(host)["job"] or {}).get("phase") == "wait-idle", "the job waits")
    host.run("systemctl stop training.service")
    assert outcome(apply)[0] == 0
    assert host.instances() == [SEVENTHS, SEVENTHS]


def test_before_refresh_and_after_units_run_in_order_and_before_may_veto(gpu_host):
    host = gpu_host(settings='[clients]\nbefore = ["drain.service"]\nafter = ["resume.service"]')
    for unit, command in (("drain.service", "test ! -e /run/veto"), ("resume.service", "true"), (REFRESH, "true")):
        host.stand_in(unit, command=command, service="Type=oneshot", start=False)

    def starts(since):
        return [unit for unit, what in steps(host, since) if what == "start" or unit == KUBELET]

    began = time.monotonic()
    host.migctl("apply all-3g.40gb")
    assert starts(began) == ["drain.service", KUBELET, REFRESH, KUBELET, "resume.service"]
    assert host.events(REFRESH)[0].time > host.changes()[-1]["ended"]
    with untouched(host):
        host.migctl("apply all-3g.40gb")

    host.run("touch /run/veto")
    began = time.monotonic()
    assert host.migctl("apply all-disabled", code=3)["error"]["kind"] == "Vetoed"
    assert (starts(began), changes_since(host, began)) == (["drain.service", "resume.service"], [])


def test_a_client_may_itself_wait_for_the_layout_as_it_starts(gpu_host):
    host = gpu_host()
    host.stand_in(SLURMD, service="ExecStartPre=migctl wait --timeout 10m\nTimeoutStartSec=10min")
    host.migctl("apply all-3g.40gb")
    assert host.active(SLURMD)


def test_a_reload_of_systemd_in_the_middle_of_a_job_loses_nothing(gpu_host):
    host, apply = two_slow_clients(gpu_host, "")
    for verb in ("stop", "start"):
        eventually(lambda verb=verb: held_units(host, verb), f"the clients begin to {verb}")
        host.run(f"rm /run/hold-{verb}-* && systemctl daemon-reexec")
    assert outcome(apply)[0] == 0
    assert all(map(host.active, (KUBELET, SLURMD, DCGM)))


def test_a_client_that_could_not_come_back_refuses_the_job(gpu_host):
    host = gpu_host(layout="all-3g.40gb")
    host.write("/usr/lib/systemd/system/dcgm.service", "[Service]\nExecStart=sleep infinity\n")
    for start, cause in [
        ("systemctl daemon-reload && systemctl start dcgm && systemctl mask dcgm", "masked"),
        ("systemctl stop dcgm && systemd-run --unit=dcgm-exporter sleep infinity", "transient"),
    ]:
        host.run(start)
        with untouched(host):
            assert cause in message(host.migctl("apply all-1g.10gb", code=None))


def test_a_cancel_ends_the_before_unit_ahead_of_the_after_unit(gpu_host):
    host = gpu_host(settings='[clients]\nbefore = ["drain"]\nafter = ["resume"]')
    host.stand_in("drain.service", service="Type=oneshot", start=False)
    host.stand_in("resume.service", command="true", service="Type=oneshot", start=False)
    began = time.monotonic()
    apply = host.spawn("migctl --json apply all-1g.10gb")
    eventually(lambda: host.events("drain.service"), "the drain runs")
    host.migctl("cancel")
    assert outcome(apply)[0] == 4
    assert [unit for unit, _ in steps(host, began)] == ["drain.service"] * 2 + ["resume.service"] * 2


@pytest.mark.parametrize(("order", "cause"), [("", "failed"), (f"After={GATE}", "is ordered after")])
def test_a_before_unit_vetoes_while_the_gate_is_shut(gpu_host, order, cause):
    host = gpu_host(settings='[clients]\nbefore = ["veto"]', boot=False)
    host.stand_in("veto.service", command="false", unit=order, service="Type=oneshot", start=False)
    early = f"After=migd.service\nBefore={GATE}"
    host.stand_in("site.service", command="migctl apply all-3g.40gb", unit=early, service="Type=oneshot")
    host.boot()
    (job,) = history(host)
    assert (job["result"], host.changes()) == ("refused", []) and cause in message(job)


def test_jobs_succeed_while_systemd_keeps_leaving_the_bus(gpu_host):
    host = gpu_host("H100-80GB")
    upgrades = host.spawn("until [ -e /run/enough ]; do systemctl daemon-reexec; sleep 0.05; done")
    for layout in ("all-3g", "all-7g") * 2:
        assert host.migctl(f"apply {layout}")["stopped"] == [KUBELET]
    host.run("touch /run/enough")
    upgrades.communicate(timeout=DEADLINE)
    assert host.active(KUBELET)
