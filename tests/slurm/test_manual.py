"""The manual's examples and claims, and the `before` and `after` units that a site may have instead."""

import re
import textwrap
import time

from cluster import EXAMPLES, GRES_CONF, LARGE, NODE_LINE, SETTINGS, SLURM_CONF, SMALL, on
from testhost import PROJECT, eventually


@on(["local"], always=["24.11-local"])
def test_the_timer_gives_small_instances_by_day_and_large_ones_by_night(slurm, version, kind):
    node = slurm(version, kind)
    host = node.host
    manual = (PROJECT / "docs/guides/slurm.md").read_text()
    for path, text in re.findall(r"In `(/etc/systemd/system/\S+)`:\n\n((?:    .*\n|\n)+)", manual):
        host.write(path, textwrap.dedent(text))
    host.run("systemctl enable --now mig-by-hour.timer")
    assert "08,20:00:00" in host.show("mig-by-hour.timer", "TimersCalendar")

    host.write("/etc/systemd/system/mig-by-hour.timer.d/now.conf", "[Timer]\nOnActiveSec=0\nAccuracySec=1ms\n")
    for hour, offered in ((22, {"3g.40gb": 4}), (12, {"1g.10gb": 14})):
        zone = f"[Service]\nEnvironment=TZ=TEST{time.gmtime().tm_hour - hour}\n"
        host.write("/etc/systemd/system/mig-by-hour.service.d/zone.conf", zone)
        host.run("systemctl stop mig-by-hour.timer && systemctl daemon-reload && systemctl start mig-by-hour.timer")
        eventually(lambda offered=offered: node.offered() == offered and node.in_service(), f"it has {offered}")
        eventually(lambda: host.show("mig-by-hour.service", "ActiveState") == "inactive", "the service has succeeded")


@on(["local"], always=["24.11-local"])
def test_the_drain_and_resume_units_work_alone_and_beside_the_integration(slurm, version, kind):
    node = slurm(version, kind, integrated=False)
    host = node.host
    host.run(f"cd {EXAMPLES} && install -m755 slurm-drain /usr/local/sbin/")
    host.run(f"cd {EXAMPLES} && install -m644 migd-slurm-*.service /etc/systemd/system/")
    host.write("/etc/systemd/system/migd-slurm-drain.service.d/a.conf", "[Service]\nEnvironment=SLURM_POLL_SECONDS=0.2")
    host.configure('[clients]\nbefore = ["migd-slurm-drain.service"]\nafter = ["migd-slurm-resume.service"]')
    job, changes, gres_conf = node.submit(None), host.changes(), host.read(GRES_CONF)

    def waiting_apply():
        apply = host.spawn("migctl apply 1g.10gb+me,1g.10gb:6")
        eventually(lambda: "DRAIN" in node.node()[0], "the node drains")
        assert node.reason() == "migd: changing the MIG layout" and host.changes() == changes
        return apply

    apply = waiting_apply()
    host.migctl("cancel")
    assert apply.wait(120) == 4
    node.await_service()

    apply = waiting_apply()
    node.finish(job)
    assert apply.wait(120) == 0
    node.await_service()
    assert host.read(GRES_CONF) == gres_conf

    node.drain("bad fan")
    host.migctl(f"apply {SMALL}")
    assert node.reason() == "bad fan" and not node.in_service()
    node.resume()
    host.write("/usr/local/bin/squeue", "#!/bin/sh\nexit 1\n", mode=0o755)
    assert host.migctl(f"apply {LARGE}", code=3)["error"]["kind"] == "Vetoed"
    host.run("rm /usr/local/bin/squeue")
    node.await_service()

    host.run(f"cp {EXAMPLES}/slurm.toml /etc/migd/config.d/ && systemctl daemon-reload")
    host.migctl(f"apply {LARGE}")
    node.await_true()
    assert node.srun("3g.40gb")


@on(["local"])
def test_slurm_itself_kills_a_job_when_the_number_of_devices_changes(slurm, version, kind):
    """Why a node stays drained under a job on an untouched GPU."""
    node = slurm(version, kind, integrated=False)
    host = node.host
    job = node.submit("1g.10gb")
    host.write(GRES_CONF, host.read(GRES_CONF).rstrip("\n").rpartition("\n")[0] + "\n")
    host.write(SLURM_CONF, SETTINGS + NODE_LINE.format("gpu:nvidia_a100_1g.10gb:13"))
    host.run("systemctl stop slurmd && systemctl restart slurmctld && systemctl start slurmd")
    eventually(lambda: host.run("scontrol ping", check=False).returncode == 0, "the controller is back")
    eventually(lambda: node.job_state(job) != "RUNNING", "Slurm has ended the job")


@on(["local"], always=["22.05-local"])
def test_files_that_migd_cannot_make_true_refuse_the_change_or_say_what_to_set(slurm, version, kind):
    node = slurm(version, kind)
    host = node.host
    gres_conf, changes = host.read(GRES_CONF), host.changes()

    def refusal():
        message = host.migctl(f"apply {LARGE}", code=3)["error"]["message"]
        assert host.changes() == changes and node.in_service()
        return message

    host.write(GRES_CONF, "AutoDetect=nvidia\n")
    assert "AutoDetect=nvml" in refusal()
    host.write(GRES_CONF, gres_conf)
    host.configure('[slurm]\nnode = "gpu02"')
    assert "slurm.node" in refusal()
    host.configure("")
    host.run("mount --bind -o ro /etc/slurm /etc/slurm")
    node.assert_refuses(f"cannot write {GRES_CONF}")
    host.run("umount /etc/slurm")
    host.write(GRES_CONF, "# No GPU yet\n")
    host.run(f"mount --bind -o ro {GRES_CONF} {GRES_CONF}")
    assert f"cannot write {GRES_CONF}" in refusal()
    host.run(f"umount {GRES_CONF}")
    host.write(GRES_CONF, gres_conf)

    # The node's line stands in an included file, which an editor has saved with CRLF and a Latin-1 comment.
    def nodes(gres):
        return b"# caf\xe9\r\n" + NODE_LINE.format(gres).replace("\n", "\r\n").encode()

    host.write("/etc/slurm/nodes.conf", nodes("gpu:nvidia_a100_1g.10gb:14"), mode=0o664)
    host.write("/tmp/expected", nodes("gpu:nvidia_a100_3g.40gb:4"))
    host.write(SLURM_CONF, SETTINGS + "Include /etc/slurm/nodes.conf\n")
    host.run("scontrol reconfigure")
    assert host.migctl(f"apply {LARGE}")["warnings"] == [] and node.in_service()
    assert host.out("cmp /tmp/expected /etc/slurm/nodes.conf && stat -c %a /etc/slurm/nodes.conf") == "664"

    host.run("mount --bind -o ro /etc/slurm/nodes.conf /etc/slurm/nodes.conf")
    assert "set Gres=gpu:nvidia_a100_1g.10gb:14" in host.migctl(f"apply {SMALL}")["warnings"][0]
    assert not node.in_service()
    host.run("umount /etc/slurm/nodes.conf")
    node.await_true()
