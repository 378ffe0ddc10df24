"""A kill or a power cut at any step of a job leaves every service on its own instance."""

import itertools

import pytest

from host_checks import at_rest, kill_daemon
from model_host import ONE, THREE, TWO, WIDE, layout
from testhost import DEADLINE, eventually

# Two services trade places, so that a stale UUID would be the other's. The third is never concerned.
OLD = {"chat": (0, THREE), "asr": (0, TWO), "embed": (1, ONE)}
NEW = {"chat": (0, WIDE), "asr": (0, "4g.40gb"), "embed": (1, ONE)}
EMBED = [("1g", "embed", "model@embed")]


@pytest.fixture
def site(models):
    site = models()
    host = site.host
    # Only to save time.
    host.write("/etc/systemd/system/migd.service.d/quick.conf", "[Service]\nRestartSec=10ms\n")
    site.template("model", "Type=notify\nExecStop=hold stop-%i\nRestart=always")
    new = [(WIDE, "chat", "model@chat"), ("4g", "asr", "model@asr")]
    host.write("/etc/migd/layouts.d/new.yaml", layout(new, EMBED, name="new"))
    site.behave("asr", NEW["asr"][1], "hold load")
    site.start([("3g", "chat", "model@chat"), ("2g", "asr", "model@asr")], EMBED)
    return site


def sigkill(site):
    with site.restarting(["model@embed"]):
        kill_daemon(site.host)
        let_go(site.host)
        at_rest(site.host)


def power_cut(site):
    site.host.power_cut()
    site.host.boot(wait=False)
    let_go(site.host)
    site.host.wait_boot()


def let_go(host):
    host.run("rm -f /run/hold-stop-* /run/held-* && simctl clear-faults && simctl release")


def cut_at(site, cut, *, hold=None, fault=None):
    """Says whether the job came to that point. The new model never loads, so no job is saved."""
    host = site.host
    host.run(f"touch /run/hold-load /run/hold-{hold}")
    if fault:
        host.sim(f"fault {fault}")
    apply = host.spawn("migctl apply new")

    def reached():
        return host.exists(f"/run/held-{hold}") if hold else host.machine()["paused"]

    eventually(lambda: reached() or host.exists("/run/held-load"), "the job has reached the point, or the wait")
    arrived = reached()
    cut(site)
    apply.wait(DEADLINE)
    now = at_rest(host)
    assert (now["state"], now["layout"]) == ("ready", "serve")
    site.await_serving(OLD)
    site.assert_never_astray({name: [OLD[name], NEW[name]] for name in OLD})
    return arrived


@pytest.mark.parametrize("cut", [sigkill, power_cut])
def test_in_the_stop_the_change_and_the_wait(site, cut):
    assert cut_at(site, cut, hold="stop-chat")
    assert cut_at(site, cut, fault="create-ci pause after=true")
    assert cut_at(site, cut, hold="load")


@pytest.mark.slow
@pytest.mark.parametrize("cut", [sigkill, power_cut])
def test_at_every_change(site, cut):
    points = (cut_at(site, cut, fault=f"change pause after=true nth={nth}") for nth in itertools.count(1))
    # Two instances go and two come, each with its compute instance.
    assert len(list(itertools.takewhile(bool, points))) == 8
