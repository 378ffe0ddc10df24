"""A service that ran and does not come back rolls the change back. One that is only slow does not."""

import time

import pytest

from host_checks import MANAGER, NAME, SELECTED, message, outcome, state
from model_host import ONE, THREE, TWO, reply
from testhost import eventually

OWN = {"chat": (0, THREE), "asr": (0, TWO)}
# The unit's settings, what the server does on too small an instance, and what the error says.
FAILURES = {
    "fails": ("Type=notify", "exit 1", "failed with exit-code"),
    "times-out": ("Type=notify\nTimeoutStartSec=3s", "exec sleep infinity", "failed with timeout"),
    "dies": ("", "sleep 1; exit 1", "failed with exit-code"),
    "loops": ("Restart=always", "sleep 0.3; exit 1", "keeps failing"),
    "loops-slowly": ("Type=notify\nRestart=always\nRestartSec=1h\nTimeoutStartSec=3s", "exit 1", "keeps failing"),
}


def test_a_service_that_ran_comes_back_on_its_old_instance(models):
    site = models("H100-80GB")
    host = site.host
    for kind, (service, script, _) in FAILURES.items():
        site.template(kind, service)
        site.behave(kind, f"{ONE}+me", script)
    site.start([("1g", kind, f"{kind}@{kind}") for kind in FAILURES])
    units, own = [f"{kind}@{kind}" for kind in FAILURES], dict.fromkeys(FAILURES, (0, ONE))
    before = host.placements(), host.read(SELECTED)

    for unit, (kind, (_, _, cause)) in zip(units, FAILURES.items(), strict=True):
        with site.restarting(units, unit):
            job = host.migctl(f"resize {kind} 1g.10gb+me", code=4)
        assert (job["result"], job["error"]["kind"], job["unit_errors"]) == ("rolled-back", "Unit", [])
        assert f"{unit}.service did not come up" in message(job) and cause in message(job)
        assert (host.placements(), host.read(SELECTED)) == before
        assert (site.serving(), host.active(unit), state(host)) == (own, True, "ready")


@pytest.fixture
def site(models):
    site = models("H100-80GB")
    site.start([("3g", "chat", "model@chat"), ("2g", "asr", "model@asr")])
    return site


def test_a_slow_start_is_waited_for_until_it_is_cancelled(site):
    host = site.host
    host.stand_in("dcgm.service")
    host.configure('[clients]\nstop = ["dcgm.service"]\n[timeouts]\nunit = "2s"\njob = "4s"')
    site.behave("asr", ONE, "hold load")

    def resize_until_it_loads():
        host.run("rm -f /run/held-load; touch /run/hold-load")
        resize = host.spawn("migctl --json resize asr 1g")
        eventually(lambda: host.exists("/run/held-load") and host.active("dcgm"), "only the model is waited for")
        return resize

    resize = resize_until_it_loads()
    host.run("migctl cancel", timeout=30)
    code, job = outcome(resize)
    assert (code, job["error"]["kind"], site.serving(), host.active("dcgm")) == (4, "Cancelled", OWN, True)

    resize, began = resize_until_it_loads(), time.monotonic()
    assert host.migctl("wait --timeout 10s")["state"] == "ready"
    host.migctl("wait --serving --timeout 1s", code=1)
    serving = host.spawn("migctl --json wait --serving --timeout 1m")
    time.sleep(max(0, began + 4.5 - time.monotonic()))
    host.run("rm /run/hold-load")
    assert (outcome(resize)[0], outcome(serving)[0], site.serving()) == (0, 0, OWN | {"asr": (0, ONE)})


def test_a_service_may_ask_migd_as_it_starts(site):
    host = site.host
    for profile in (ONE, TWO):
        site.behave("asr", profile, "migctl wait --timeout 1h && migctl status && migctl exec asr -- true || exit 1")
    host.migctl("resize asr 1g", timeout=30)
    host.migctl("--direct resize asr 2g", timeout=30)
    assert site.serving() == OWN
    host.reboot()
    assert (site.serving(), host.active("model@asr")) == (OWN, True)


def test_a_service_that_did_not_run_before_keeps_the_layout(site):
    host = site.host
    site.behave("new", ONE, "exit 1")
    assert "model@chat" in message(host.migctl("add 1g --name new --unit model@chat", code=2))
    assert "modle@new" in message(host.migctl("add 1g --name new --unit modle@new", code=2))
    host.run("systemctl enable model@new")

    job = host.migctl("add 1g --name new --unit model@new", code=6)
    assert "model@new.service did not come up" in job["unit_errors"][0]
    assert (host.instances(), site.serving(), state(host)) == ([[ONE, TWO, THREE]], OWN, "ready")
    assert "model@new.service on new has failed" in host.out("migctl status")
    findings = host.migctl("doctor", code=1)["findings"]
    assert [it["severity"] for it in findings if "model@new.service" in it["message"]] == ["error"]
    assert "model@new" in host.run("migctl wait --serving --timeout 1s", check=False).stderr
    assert '\\"failed\\"' in host.out(f"busctl call {MANAGER} WaitServing t 100000")

    host.run("rm -r /etc/models")
    with site.restarting(["model@chat", "model@asr"]):
        host.migctl("reapply")
    assert site.serving() == OWN | {"new": (0, ONE)}
    host.migctl("wait --serving --timeout 10s")
    assert '\\"failed\\"' not in host.out(f"busctl call {MANAGER} WaitServing t 10000000")

    # busctl prints only the message of an error, and a job's report has the cause.
    site.behave("asr", ONE, "exit 1")
    path = host.out(f"busctl call {MANAGER} Apply 'sa{{sv}}' '' 2 resize s 1g name s asr").split('"')[1]
    for _ in ("while it runs", "afterwards"):
        report = reply(host.out(f"busctl -j --timeout=60 call {NAME} {path} {NAME}.Job Wait"))
        assert (report["result"], report["error"]["kind"]) == ("rolled-back", "Unit")
