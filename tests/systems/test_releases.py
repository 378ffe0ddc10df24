"""The built package on older and newer systemd, D-Bus and polkit than the other tests use."""

import json
import re
import shutil
import textwrap
import time
from pathlib import Path

import pytest

from built import build
from testhost import PROJECT, checked, eventually

KUBELET = "kubelet.service"
HALVES = [["3g.40gb", "3g.40gb"]] * 2
RELEASES = {"debian-11": ("247", "dbus-daemon"), "debian-13": ("257", "dbus-broker-lau")}


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    layer = tmp_path_factory.mktemp("systems")
    (layer / "srv/packages").mkdir(parents=True)
    build(layer / "srv/packages", "deb")
    return layer


@pytest.fixture(scope="session")
def own_glibc(tmp_path_factory):
    """A layer with this machine's glibc. A debug build and the simulator need it; a release needs only 2.28."""
    layer = tmp_path_factory.mktemp("glibc")
    for file in map(Path, checked(["dpkg", "--listfiles", "libc6"]).splitlines()):
        if file.parent.name.endswith(("-linux-gnu", "lib64")) and file.is_file():
            folder = layer / str(file.parent).removeprefix("/usr").lstrip("/")
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder)
    return layer


@pytest.fixture(params=RELEASES)
def host(request, hosts, package, own_glibc):
    host = hosts(migd=False, boot=False, system=request.param)
    host.layers.append(package)
    install = "dpkg --install"
    if request.param == "debian-11":
        host.layers.append(own_glibc)
        install += " --ignore-depends=libc6"
    host.stand_in(KUBELET)
    host.boot()
    version, bus = RELEASES[request.param]
    assert host.out("systemctl --version").split()[1] == version
    assert host.read(f"/proc/{host.show('dbus.service', 'MainPID')}/comm").strip() == bus
    host.run(f"{install} /srv/packages/migd_*.deb")
    return host


def await_ready(host):
    eventually(lambda: host.migctl("status", code=None).get("state") == "ready", "the host is ready")
    eventually(lambda: host.active(KUBELET), "kubelet runs")


def test_a_job_stops_the_clients_and_the_gate_holds_them_at_boot(host):
    assert host.active("migd.service")
    assert [finding for finding in host.migctl("doctor")["findings"] if finding["severity"] == "error"] == []
    since = time.monotonic()
    assert host.migctl("apply all-3g.40gb")["stopped"] == [KUBELET]
    stop, start = host.events(KUBELET, since)
    assert stop.time < host.changes()[0]["started"] and host.changes()[-1]["ended"] < start.time

    assert "mig-ready.service" in host.show(KUBELET, "After").split()
    since = time.monotonic()
    host.reboot()
    await_ready(host)
    assert host.instances() == HALVES
    assert since < host.changes()[-1]["ended"] < host.events(KUBELET)[-1].time
    assert host.out("systemctl list-units --failed --plain --no-legend 'mig*'") == ""

    host.run("dpkg --purge migd")
    assert host.out("find /lib/ /usr/lib/ /etc -name 'migd*' -o -name 'mig-ready*'") == ""


def test_an_inhibitor_holds_the_reboot_and_without_it_there_is_exactly_one(host):
    host.sim("passthrough all")
    # From systemd 257 there is a weak lock, which logind itself would let root pass.
    mode = "block-weak" if int(host.out("systemctl --version").split()[1]) >= 257 else "block"
    host.run(f"systemd-run -u backup systemd-inhibit --what=shutdown --mode={mode} --who=backup --why=copying sleep 1d")
    eventually(lambda: "backup" in host.out("systemd-inhibit --list"), "the lock is taken")
    job = host.migctl("apply all-3g.40gb --reboot=always", code=5)
    assert job["result"] == "reboot-required" and "backup" in job["error"]["message"]
    assert host.active(KUBELET) and host.reboots() == 0

    host.run("systemctl stop backup")
    eventually(lambda: "backup" not in host.out("systemd-inhibit --list"), "the lock is gone")
    old = host.boot_id()
    output, _ = host.spawn("migctl --json apply all-3g.40gb").communicate(timeout=120)
    assert json.loads(output)["result"] == "rebooting"
    host.wait_boot(old)
    await_ready(host)
    assert (host.instances(), host.reboots()) == (HALVES, 1)


def test_the_documented_polkit_rule_lets_a_group_apply(host):
    suffix = "pkla" if host.system == "debian-11" else "rules"
    manual = (PROJECT / "docs/reference/dbus.md").read_text()
    path, rule = re.search(rf"`(/etc/polkit-1/\S+\.{suffix})`:\n\n((?:    .*\n)+)", manual).groups()
    host.write(path, textwrap.dedent(rule))
    host.run("groupadd gpu-admins && systemctl restart polkit.service")
    assert host.migctl("apply all-3g.40gb", user="tester", code=None)["error"]["kind"] == "AccessDenied"
    assert host.changes() == []

    host.run("usermod -aG gpu-admins tester")
    assert host.migctl("apply all-3g.40gb", user="tester")["result"] == "applied"
    assert host.migctl("reset-failed", user="tester", code=None)["error"]["kind"] == "AccessDenied"
