"""The tarball, by the very commands that docs/guides/install.md gives."""

import re

import pytest

from testhost import PROJECT


def documented_commands(heading):
    section = (PROJECT / "docs/guides/install.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    commands = re.findall(r"^    sudo (.*)", section, re.MULTILINE)
    assert commands
    return "\n".join(commands).replace("x86_64", "$(uname -m)")


@pytest.mark.parametrize("heading", ["The tarball", "As a system extension"])
def test_the_tarball_installs_quietly_and_gates_clients_at_the_next_boot(bare_host, heading):
    host = bare_host()
    host.configure('layout = "all-3g.40gb"')
    # However slowly the daemon starts, the next command reaches it.
    host.write("/etc/systemd/system/migd.service.d/slow.conf", "[Service]\nExecStartPre=sleep 2\n")
    host.run(f"set -e; cd /srv/packages\n{documented_commands(heading)}")
    assert host.migctl("wait", code=None)["state"] == "unmanaged"
    assert host.changes() == []
    assert host.exists("/usr/share/doc/migd/CHANGELOG.md")
    assert host.exists("/usr/share/doc/migd/docs/guides/slurm.md")
    assert host.out("systemctl list-units --failed --plain --no-legend") == ""

    host.migctl("apply all-1g.10gb")
    host.sim("delays create-gi=0.03")
    host.reboot()
    assert host.out("systemctl is-system-running") == "running"
    assert host.instances() == [["1g.10gb"] * 7] * 2
    assert host.events("kubelet.service")[-1].time > host.changes()[-1]["ended"]
