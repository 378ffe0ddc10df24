"""Boots, and a controller that cannot be reached."""

from cluster import GRES_CONF, LARGE, SMALL, on
from testhost import eventually


@on(["local", "dynamic", "remote"], always=["22.05-local", "24.11-remote"])
def test_a_boot_brings_the_node_back_with_the_same_layout_or_another(slurm, version, kind):
    node = slurm(version, kind)
    host = node.host
    host.migctl(f"apply {SMALL}")
    host.reboot()
    node.await_true()
    node.await_rest()
    assert not any("restarting" in entry["MESSAGE"] for entry in host.journal("-b", "-u", "migd-slurm"))

    host.configure(f'layout = "{LARGE}"')
    host.reboot()
    if kind == "remote":
        node.do_as_told()
    node.await_true()
    assert node.srun("3g.40gb") and not node.srun("1g.10gb")


@on(["local", "dynamic"], always=["24.11-dynamic"])
def test_a_boot_that_changes_the_layout_keeps_a_drain_and_clears_lost_jobs(slurm, version, kind):
    node = slurm(version, kind)
    job = node.submit("1g.10gb")
    node.drain("bad fan")
    node.host.configure(f'layout = "{LARGE}"')
    # The controller saves its state as it stops. A shutdown would wait a minute and a half for the job.
    node.host.run(f"systemctl stop {node.controller}")
    node.host.power_cut()
    node.host.boot()
    eventually(lambda: node.offered() == {"3g.40gb": 4}, "Slurm has the new devices")
    node.await_rest()
    assert node.reason() == "bad fan" and node.job_state(job) != "RUNNING"
    node.resume()
    node.await_true()
    assert node.srun("3g.40gb")


@on(["remote", "dynamic"], always=["22.05-remote"])
def test_an_unreachable_controller_refuses_a_change_and_holds_up_no_boot(slurm, version, kind):
    node = slurm(version, kind)
    host = node.host
    host.migctl(f"apply {SMALL}")
    host.run(f"systemctl disable --now {node.controller}")
    before = host.changes(), host.read(GRES_CONF), host.show("slurmd.service", "MainPID")
    plan, doctor = host.spawn(f"migctl plan {LARGE}"), host.spawn("migctl doctor")
    for reader in (plan, doctor):
        assert "controller cannot be reached" in " ".join("".join(reader.communicate(timeout=60)).split())
    job = host.migctl(f"apply {LARGE}", code=3)
    assert job["result"] == "refused" and "controller cannot be reached" in job["error"]["message"]
    assert (host.changes(), host.read(GRES_CONF), host.show("slurmd.service", "MainPID")) == before

    host.configure(f'layout = "{LARGE}"')
    host.reboot()
    assert host.migctl("status")["state"] == "ready" and node.existing() == {"3g.40gb": 4}
    assert not host.active("slurmd.service")
    host.run(f"systemctl start {node.controller}")
    if kind == "remote":
        node.do_as_told()
    node.await_true()


@on(["local"])
def test_slurmd_starts_without_a_controller_where_the_devices_are_the_agreed_ones(slurm, version, kind):
    node = slurm(version, kind)
    node.host.migctl(f"apply {SMALL}")
    node.host.run(f"systemctl disable {node.controller}")
    node.host.reboot()
    assert node.host.active("slurmd.service")


@on(["local"])
def test_a_node_that_was_down_for_silence_returns_as_slurm_would_have_it(slurm, version, kind):
    node = slurm(version, kind)
    host = node.host
    for policy, layout, flags in ((0, LARGE, {"DOWN"}), (2, SMALL, {"IDLE"})):
        host.run(f"echo ReturnToService={policy} >>/etc/slurm/slurm.conf && scontrol reconfigure")
        host.run(["scontrol", "update", "NodeName=gpu01", "State=DOWN", "Reason=Not responding"])
        host.migctl(f"apply {layout}")
        eventually(lambda flags=flags: node.node()[0] == flags, f"the node is {flags}")
        assert node.offered() == node.existing()


@on(["local"])
def test_a_lost_gpu_keeps_the_node_drained(slurm, version, kind):
    node = slurm(version, kind)
    node.host.sim("gpu 1 lost=true")
    node.host.run("systemctl start migd-slurm")
    eventually(lambda: "a GPU cannot be read" in node.reason(), "the node is drained")
