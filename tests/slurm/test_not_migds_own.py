"""What others have set on a node stays, or the change is refused before anything is touched."""

import re

import pytest

from cluster import GRES_CONF, LARGE, NODE, SLURM_CONF, SMALL, on
from testhost import eventually

WHOLE = "nvidia_a100-sxm4-80gb"


def whole_gpus(node):
    """The device nodes of a node with MIG off."""
    return sorted(line.rpartition("=")[2] for line in node.host.migctl("export -o slurm")["gres_conf"])


def ask_for_reboot(node, words):
    """A job without a GPU has to keep the request pending."""
    node.host.run(["scontrol", "reboot", *words, NODE])
    assert "REBOOT_REQUESTED" in node.node()[0]


def allow_reboots(node):
    node.host.run(f"echo RebootProgram=/bin/true | tee -a {SLURM_CONF} /srv/controller/slurm.conf")
    node.host.run("scontrol reconfigure")
    node.await_service()


@pytest.mark.slow
@on(["local"], always=["22.05-local", "24.11-local"])
def test_a_pending_reboot_stays_with_its_reason(slurm, version, kind):
    node = slurm(version, kind)
    host = node.host
    allow_reboots(node)
    node.submit(None)
    ask_for_reboot(node, ["nextstate=DOWN", "reason=new kernel"])
    assert host.migctl(f"apply {LARGE}")["warnings"] == []
    flags, _, offered = node.node()
    assert "REBOOT_REQUESTED" in flags and "DRAIN" not in flags and offered == {"3g.40gb": 4}
    shown = host.out(f"scontrol show node {NODE}")
    # 22.05 keeps no reason through an update of a node that is in service.
    assert "NextState=DOWN" in shown and ("Reason=new kernel" in shown) == (version != "22.05")

    # Slurm does not show the drain of an ASAP that comes during migd's.
    host.run(f"scontrol cancel_reboot {NODE}")
    job = node.submit("3g.40gb")
    apply = host.spawn(f"migctl apply {SMALL}")
    eventually(lambda: node.reason().startswith("migd: "), "migd has drained the node")
    ask_for_reboot(node, ["ASAP"])
    node.finish(job)
    assert apply.wait(120) == 0
    assert {"REBOOT_REQUESTED", "DRAIN"} <= node.node()[0] and "asked to reboot" in node.reason()
    host.run(f"scontrol cancel_reboot {NODE}")
    node.await_true()


@on(["dynamic"], always=["22.05-dynamic", "24.11-dynamic"])
def test_a_dynamic_node_keeps_its_attributes_and_its_reservation_refuses_the_change(slurm, version, kind):
    node = slurm(version, kind)
    host = node.host
    for start in ("now", "tomorrow"):
        host.run(f"scontrol create reservation Reservation=course Start={start} Duration=60 User=root Nodes={NODE}")
        node.assert_refuses("would lose the reservation course")
        host.run("scontrol delete Reservation=course")

    values = ["Weight=7", "Comment=rack 4, Weight=9", "Extra=a b", "AvailableFeatures=x,y", "ActiveFeatures=y"]
    host.run(["scontrol", "update", f"NodeName={NODE}", *values])
    host.run(f"scontrol create PartitionName=own Nodes={NODE}")
    assert host.migctl(f"apply {LARGE}")["warnings"] == []
    assert node.in_service() and node.offered() == {"3g.40gb": 4}
    shown = host.out(f"scontrol show node {NODE}")
    assert [it for it in [*values, "Partitions=all,own"] if not re.search(rf"(?m) {it}( |$)", shown)] == [], shown


@pytest.mark.slow
@on(["dynamic"], always=["24.11-dynamic"])
def test_a_dynamic_node_is_not_deleted_under_a_pending_reboot_or_by_force_out_of_a_reservation(slurm, version, kind):
    node = slurm(version, kind)
    host = node.host
    allow_reboots(node)
    job = node.submit(None)
    ask_for_reboot(node, [])
    node.assert_refuses("would lose its pending reboot")
    host.run(f"scontrol cancel_reboot {NODE}")
    node.finish(job)

    host.run(f"scontrol create reservation Reservation=course Start=tomorrow Duration=60 User=root Nodes={NODE}")
    host.migctl(f"apply {LARGE} --force")
    assert "reservation course" in node.reason() and f"Nodes={NODE} " in host.out("scontrol show reservation course")
    host.run("scontrol delete Reservation=course")
    node.await_true()


@pytest.mark.slow
@on(["local"], always=["22.05-local", "24.11-local"])
def test_shards_refuse_a_change_and_the_controller_stays_up_if_it_is_forced(slurm, version, kind):
    node = slurm(version, kind, "all-disabled")
    host = node.host
    lines = [f"Name=gpu Type={WHOLE} File={gpu}\nName=shard Count=4 File={gpu}\n" for gpu in whole_gpus(node)]
    node.set_up_anew(f"gpu:{WHOLE}:2,shard:8", "".join(lines), "gpu,shard")
    node.await_rest()
    job = host.out("sbatch --parsable -o /dev/null --gres=shard:1 --wrap 'sleep 1d'")
    eventually(lambda: node.job_state(job) == "RUNNING", "the job runs")
    (blocker,) = host.migctl(f"plan {LARGE}", code=None)["blockers"]
    assert blocker["holder"] == f"Slurm job {job}"
    assert host.migctl("status")["gpus"][blocker["gpu"]]["minor"] == int(whole_gpus(node)[0][-1])
    host.run(f"scancel {job}")
    eventually(lambda: node.node()[0] == {"IDLE"}, "the job has ended")
    node.assert_refuses("shard or mps")

    before = host.read(GRES_CONF), host.read(SLURM_CONF), host.show("slurmctld.service", "MainPID")
    host.migctl(f"apply {LARGE} --force")
    assert "shard or mps" in node.reason()
    host.migctl("undo --force")
    node.await_service()
    assert (host.read(GRES_CONF), host.read(SLURM_CONF), host.show("slurmctld.service", "MainPID")) == before
    host.run("srun --immediate=20 --gres=shard:1 true")

    # Slurm's own drain over too few shards is not taken for an administrator's, which would stay.
    node.await_rest()
    host.run(f"sed -i 's/Count=4/Count=1/; s/shard:8/shard:2/' {GRES_CONF} {SLURM_CONF} && systemctl restart slurmd")
    eventually(lambda: "INVALID_REG" in node.node()[0], "Slurm has refused the registration", timeout=40)
    assert "gres/shard count" in host.out("journalctl -u slurmctld")
    host.write(GRES_CONF, before[0])
    host.write(SLURM_CONF, before[1])
    host.run("systemctl restart slurmd")
    node.await_service()


@pytest.mark.slow
@on(["local"], always=["24.11-local"])
def test_mps_refuses_a_change(slurm, version, kind):
    node = slurm(version, kind, "all-disabled")
    lines = [f"Name=gpu Type={WHOLE} File={gpu}\nName=mps Count=100 File={gpu}\n" for gpu in whole_gpus(node)]
    node.set_up_anew(f"gpu:{WHOLE}:2,mps:200", "".join(lines), "gpu,mps")
    node.await_rest()
    node.host.run("srun --immediate=20 --gres=mps:50 true")
    eventually(lambda: node.node()[0] == {"IDLE"}, "the job has ended")
    node.assert_refuses("shard or mps")


@pytest.mark.slow
@on(["local"], always=["22.05-local", "24.11-local"])
def test_a_controller_that_cannot_take_the_files_is_not_left_down(slurm, version, kind):
    node = slurm(version, kind)
    host = node.host
    files = {path: host.read(path) for path in (GRES_CONF, SLURM_CONF)}
    # Someone's edit, with which no controller starts.
    host.write(SLURM_CONF, files[SLURM_CONF] + "SchedulerType=sched/none_such\n")
    failing_start = "/etc/systemd/system/slurmctld.service.d/fail.conf"
    if version == "22.05":
        node.assert_refuses("has not read the last changes to slurm.conf")
        host.write(SLURM_CONF, files[SLURM_CONF])
        host.write(failing_start, f"[Service]\nExecStartPre=sh -c '! grep -q 3g.40gb {SLURM_CONF}'\n")
        host.run("systemctl daemon-reload")
    (warning,) = host.migctl(f"apply {LARGE}")["warnings"]
    assert "slurmctld failed with the new GRES" in warning
    host.run("scontrol ping")
    assert "slurmctld failed" in node.reason() and host.read(GRES_CONF) == files[GRES_CONF]
    assert "1g.10gb:14" in host.read(SLURM_CONF)

    host.write(SLURM_CONF, files[SLURM_CONF])
    host.run(f"rm -f {failing_start} && systemctl daemon-reload")
    host.migctl("reapply")
    node.await_true()
    assert node.srun("3g.40gb")


@pytest.mark.slow
@on(["local"], always=["24.11-local"])
def test_links_and_comments_come_back_with_the_whole_gpus(slurm, version, kind):
    node = slurm(version, kind, "all-disabled")
    host = node.host
    first, second = whole_gpus(node)
    gres_conf = (
        f"Name=gpu Type={WHOLE} File={first} Links=-1,2 # left\nName=gpu Type={WHOLE} File={second} Links=2,-1\n"
    )
    node.set_up_anew(f"gpu:{WHOLE}:2", gres_conf)
    node.await_rest()
    for command in (f"apply {LARGE} --gpu 1", f"apply {LARGE}"):
        assert host.migctl(command)["warnings"] == [] and node.in_service() and node.srun("3g.40gb")
    assert host.migctl("apply all-disabled")["warnings"] == [] and node.in_service()
    assert host.read(GRES_CONF) == gres_conf


@pytest.mark.slow
@on(["local"], always=["22.05-local"])
def test_an_allocation_with_no_gpu_and_no_step_holds_the_reboot(slurm, version, kind):
    node = slurm(version, kind, LARGE)
    host = node.host
    host.sim("passthrough all")
    job = re.search(r"allocation (\d+)", host.run("salloc --no-shell").stderr)[1]
    parked = host.migctl("apply all-disabled --reboot=if-idle", code=5)
    assert f"work is running: Slurm job {job}" in parked["error"]["message"] and host.reboots() == 0
