"""Maintenance keeps units down, across a reboot too, and its end brings them back."""

import json

import pytest

from host_checks import failed_units, status
from model_host import ONE, THREE, TWO

OWN = {"chat": (0, THREE), "asr": (1, TWO)}
DCGM = "nvidia-dcgm.service"


@pytest.fixture
def site(models):
    site = models()
    site.host.stand_in(DCGM)
    site.start([("3g", "chat", "model@chat")], [("2g", "asr", "model@asr")])
    return site


def test_the_whole_host_through_a_driver_upgrade(site):
    host = site.host
    host.migctl("maintenance begin --reason 'for acme'")
    assert (site.serving(), host.active(DCGM), host.machine()["sessions"]) == ({}, False, [])
    assert "for acme" in host.out("migctl status", check=False)
    assert "maintenance" in host.run("migctl wait --serving --timeout 1s", check=False).stderr

    host.sim("set version=590.48.01")
    host.reboot()
    host.migctl("resize asr 1g")
    assert (site.serving(), host.active(DCGM), failed_units(host)) == ({}, False, [])
    assert status(host)["maintenance"]["reason"] == "for acme"

    ended = host.out("migctl maintenance end")
    assert "Outage    " + DCGM not in ended
    assert any(line.startswith("Stopped") and DCGM in line for line in ended.splitlines()), ended
    assert (site.serving(), host.active(DCGM)) == (OWN | {"asr": (1, ONE)}, True)
    assert "model@asr.service" in host.out("migctl wait --serving --timeout 10s")
    assert status(host)["maintenance"] is None

    # The journal and the history speak of a name that is no more.
    host.migctl("remove asr")
    full, report = host.out("migctl report --full"), host.out("migctl report")
    assert json.loads(report)["journal"]
    for word in ("chat", "asr"):
        assert word in full and not [line for line in report.splitlines() if word in line]


@pytest.mark.parametrize("way", ["", "--direct"])
def test_one_gpu(site, way):
    host = site.host
    with site.restarting(["model@chat", DCGM]):
        host.migctl(f"{way} maintenance begin --gpu 1")
    assert host.run("systemctl start model@asr", check=False).returncode
    host.reboot()
    assert (site.serving(), host.active(DCGM), failed_units(host)) == ({"chat": OWN["chat"]}, True, [])
    host.migctl(f"{way} wait --serving --timeout 1s", code=1)

    with site.restarting(["model@chat", DCGM]):
        host.migctl(f"{way} maintenance end")
    assert site.serving() == OWN
    host.migctl(f"{way} wait --serving --timeout 10s")
