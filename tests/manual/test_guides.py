"""The files and commands of the README, the D-Bus reference, and the guides to images and to scripting."""

import json
import re

from testhost import BIN, PROJECT, TOOLS, checked
from transcript import words

HALVES = [["3g.40gb"] * 2] * 2


def guide(name):
    return (PROJECT / "docs/guides" / name).read_text()


def listings(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page)


def test_an_image_gets_its_layout_at_each_boot_of_a_diskless_node(hosts):
    page = guide("images.md")
    *checks, wait = re.findall(r"(?m)^    (migctl .*)", page)
    path = re.search(r"`(/etc/migd/\S+)`:", page)[1]
    host = hosts("A100-80GB,H100-80GB", boot=False)
    host.write(path, listings(page, "toml")[0])
    host.write("/etc/fstab", "/etc/migd /etc/migd none bind,ro 0 0\nstate /var/lib/migd tmpfs mode=755 0 0\n")
    host.stand_in("kubelet.service")

    for boot in (host.boot, host.reboot):
        boot()
        host.run(wait, user="tester")
        assert host.instances() == HALVES
        assert host.events("kubelet.service")[-1].time > host.changes()[-1]["ended"]
        assert [job["result"] for job in host.migctl("history")["jobs"]] == ["applied"]
    assert host.migctl("apply all-1g", code=None)["error"]["kind"] == "Storage"

    host.run("systemctl mask --now migd.service")
    host.sim("set driver=absent")
    assert len(checks) == 2
    host.run(" && ".join(checks), user="tester")


def test_the_scripts(hosts):
    page = guide("scripting.md")
    host = hosts(boot=False)
    host.layers.append(TOOLS / "python-dbus")
    host.write("/srv/apply.py", listings(page, "python")[0])
    host.boot()

    state, _, reply = host.out("set -e\n" + "".join(listings(page, "sh"))).splitlines()
    assert state == 's "unmanaged"'
    assert json.loads(json.loads(reply)["data"][0])["result"] == "applied"
    assert [job["layout"] for job in host.migctl("history")["jobs"]] == ["all-1g", "all-3g"]
    assert host.instances() == HALVES

    devices = [line.split() for line in host.out("python3 /srv/apply.py 7g").splitlines()]
    assert [(gpu, profile, uuid[:4]) for gpu, profile, uuid in devices] == [(gpu, "7g.80gb", "MIG-") for gpu in "01"]
    assert host.out("python3 /srv/apply.py all-disabled") == ""
    host.sim("busy 1")
    for layout, error in (("7g:2", "org.nvidia.Mig1.Error.DoesNotFit: "), ("all-1g", "in use on GPU 1")):
        assert host.run(f"python3 /srv/apply.py {layout}", check=False).stderr.startswith(error)


def test_the_uses_in_the_readme(hosts):
    readme = (PROJECT / "README.md").read_text()
    host = hosts()
    host.stand_in("chat.service")
    host.write("/usr/local/bin/python", "#!/bin/sh\nprintenv CUDA_VISIBLE_DEVICES\n", mode=0o755)

    def run(heading):
        section = readme.split(f"### {heading}\n")[1].split("\n#")[0]
        for sudo, command in re.findall(r"(?m)^    (sudo )?(.*)", section):
            printed = host.out(command, user=None if sudo else "tester")
        return printed

    run("An inference host")
    assert host.instances() == [["3g.40gb"], []] and host.active("chat.service")
    run("A fixed layout")
    assert [len(instances) for instances in host.instances()] == [4, 4]
    assert run("A shared server").startswith("MIG-")


def test_the_readmes_picture_shows_what_migctl_prints():
    def text(svg):
        return words(re.sub(r"<[^>]*>", "", svg))

    fresh = checked([PROJECT / "packaging/screenshot", BIN / "migctl"])
    assert "verified" in text(fresh) and "u001b" not in fresh
    assert text((PROJECT / "docs/images/demo.svg").read_text()) == text(fresh), "run packaging/screenshot"


def test_the_calls_in_the_dbus_reference(hosts):
    host = hosts()
    host.migctl("apply all-on-demand")
    calls = re.findall(r"(?m)^    (busctl .*)", (PROJECT / "docs/reference/dbus.md").read_text())
    assert len(calls) >= 2
    host.run(" && ".join(calls))
    assert "1g.10gb" in host.instances()[1]
