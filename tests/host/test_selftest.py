"""The self-test and the report, through the daemon on a real host."""

import json
import re
import time

import pytest

from host_checks import (
    KUBELET,
    MANAGER,
    SELECTED,
    allow,
    assert_clients_waited,
    assert_no_reboot,
    at_rest,
    history,
    kill_daemon,
    message,
    outcome,
    state,
    status,
    untouched,
)
from test_terminal import Terminal
from testhost import DEADLINE, eventually

LAYOUT = "1c.2g.12gb:2,1g.6gb"
RUN = "selftest --gpu 0 --yes"
UUID = re.compile(r"[0-9a-f]{8}([-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32}")


def paused_selftest(host, fault, arguments=""):
    host.sim(f"fault {fault}")
    process = host.spawn(f"migctl --json {RUN} {arguments}")
    host.sim(f"wait-paused {DEADLINE}")
    return process


def test_the_self_test_stops_the_clients_shows_progress_and_puts_everything_back(gpu_host):
    host = gpu_host("2xA30", layout=LAYOUT)
    old, choice, began = host.placements(), host.read(SELECTED), time.monotonic()
    process = paused_selftest(host, "create-gi pause nth=40")
    job = status(host)["job"]
    assert job["activity"].startswith("GPU 0: ") and 0 < job["fraction"] < 1 and not host.active(KUBELET)
    assert host.migctl("apply all-1g", code=3)["error"]["kind"] == "Busy"
    host.sim("release")

    code, job = outcome(process)
    assert (code, job["stopped"]) == (0, [KUBELET]) and all(check["passed"] for check in job["checks"])
    assert (host.placements(), host.read(SELECTED), state(host)) == (old, choice, "ready")
    assert_clients_waited(host, began)
    assert_no_reboot(host)


@pytest.mark.parametrize("how", ["cancel", "kill", "power-cut"])
@pytest.mark.parametrize("fault", ["create-ci pause nth=9 after=true", "set-mode pause after=true"])
def test_the_gpus_are_back_after_an_interruption(gpu_host, how, fault):
    host = gpu_host("2xA30", layout=LAYOUT)
    old = host.placements()
    process = paused_selftest(host, fault, "--mode")
    if how == "power-cut":
        host.power_cut()
        host.boot()
    else:
        kill_daemon(host) if how == "kill" else host.run(f"busctl call {MANAGER} Cancel")
        host.sim("release")
        code, job = outcome(process)
        assert (code, job["result"]) == (4, "rolled-back")
    assert (at_rest(host)["state"], host.placements()) == ("ready", old)
    assert host.active(KUBELET) and [gpu["pending"] for gpu in host.machine()["gpus"]] == [True, True]


def test_a_mode_that_may_need_a_reboot_is_not_tested(gpu_host):
    host = gpu_host("A30", settings='reboot = "always"')
    host.sim("passthrough 0")
    assert "migctl apply all-enabled --gpu 0" in host.migctl(RUN, code=2)["error"]["message"]
    assert host.changes() == []
    assert state(host) == "unmanaged" and host.active(KUBELET)
    assert_no_reboot(host)


def test_a_terminal_is_told_what_will_happen_and_asked(gpu_host):
    host = gpu_host("A30", layout=LAYOUT)
    with untouched(host):
        terminal = Terminal(host, "exec migctl selftest --gpu 0").answer("[y/N]", "\n")
        assert terminal.end() == 2
    assert KUBELET in terminal.screen and "destroy 2 GPU instances" in terminal.screen
    assert Terminal(host, "exec migctl selftest --gpu 0").answer("[y/N]", "y\n").end() == 0


def test_the_bus_member_needs_the_right_to_apply(gpu_host):
    host = gpu_host("A30", layout=LAYOUT)
    call = f"busctl --timeout={DEADLINE} call {MANAGER} SelfTest 'asa{{sv}}'"
    with untouched(host):
        assert "org.nvidia.mig1.apply" in message(host.migctl(RUN, code=7, user="tester"))
        assert "reboot" in host.run(f"{call} 1 0 1 reboot s always", check=False).stderr
        assert "at least one GPU" in host.run(f"{call} 0 0", check=False).stderr
    allow(host, "apply")
    assert "/job/2" in host.out(f"{call} 1 0 1 wait b true", user="tester")
    assert history(host)[-1]["checks"]

    host.sim("""gpu 0 'quirks=["random-uuids"]'""")
    assert "uuids" in host.run(f"{call} 1 0 1 wait b true", check=False).stderr


def test_a_report_has_the_journal_and_xid_lines_and_nothing_private(gpu_host):
    host = gpu_host("A30", layout=LAYOUT)
    name, uuid = host.out("uname -n"), host.machine()["gpus"][0]["uuid"]
    host.run(
        "cp /usr/bin/sleep /home/tester/secretjob && "
        "touch /dev/nvidia1 && systemd-run -p StandardOutput=file:/dev/nvidia1 "
        f"-u tester-{name}-merger simctl run 0 at=0 -- /home/tester/secretjob 1d"
    )
    xid = "NVRM: Xid (PCI:0000:07:00): 31, pid=77, name=secretjob, Ch 00000008"
    host.run(["logger", "-t", "kernel", xid])
    host.run(["logger", "-t", "kernel", "usb 1-1: SerialNumber: 12345678"])
    eventually(lambda: "secretjob" in str(host.migctl("plan all-disabled", code=None)), "the job runs")
    host.migctl("apply all-disabled", code=3)
    host.run("journalctl --sync")

    with untouched(host):
        full, text = host.out("migctl report --full"), host.out("migctl report -o /tmp/r.json >&2 && cat /tmp/r.json")
    for secret in (name, uuid, "tester", "secretjob", "merger"):
        assert secret in full and secret not in text
    report = json.loads(text)
    assert any("<unit-1>" in (finding["remedy"] or "") for finding in report["findings"])
    assert not UUID.search(text) and list(report["missing"]) == ["selftest"]
    assert report["versions"]["migd"] == report["versions"]["migctl"]
    assert [line.split("kernel")[1].split(": ", 1)[1] for line in report["xid"]] == [
        xid.replace("secretjob", "<process>")
    ]
    assert any("create GPU instance 2g.12gb" in line for line in report["journal"])
    assert host.migctl("--simulate @/tmp/r.json plan all-1g", user="tester")["changes"]
    assert {"journal", "xid"} <= set(host.migctl("report", user="tester")["missing"])


def test_a_report_does_not_start_a_daemon_that_is_down(gpu_host):
    host = gpu_host("A30", layout=LAYOUT)
    host.run("systemctl stop migd.service")
    host.sim("reload")
    with untouched(host):
        report = host.migctl("report")
    assert "daemon" in report["missing"] and not host.active("migd.service")
    assert report["driver"]["gpus"][0]["name"] == "NVIDIA A30" and report["history"]
