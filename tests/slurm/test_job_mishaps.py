"""Whatever becomes of a job, a daemon or the node, no instance is left, and a healthy node stays in service."""

import time

import pytest

from cluster import NODE, on
from job_node import JobNode
from testhost import DEADLINE, eventually

BOTH = ["22.05-local", "24.11-local"]


@pytest.mark.slow
@on(["local"], always=BOTH)
def test_a_cancel_a_requeue_a_restart_a_down_node_and_a_reboot_leak_nothing(hosts, version, kind):
    node = JobNode(hosts, version, kind, "H100").share()
    host = node.host

    host.run(f"scancel {node.start('shard:2')}")
    node.assert_clean()

    host.sim("fault create-gi pause")
    job = node.queue("shard:1")
    host.sim("wait-paused 120")
    host.run(f"scancel {job}")
    host.sim("release")
    node.assert_clean()

    job = node.start("shard:1")
    host.run(f"scontrol requeue {job}")
    eventually(lambda: not any(host.instances()), "the instance of the first run has gone")
    host.run(f"scancel {job}")

    jobs = [node.start(node.shard("1g.10gb")), node.start("gpu:1")]
    before = node.leases()
    for unit in "slurmd", "slurmctld", "migd":
        host.run(f"systemctl restart {unit}")
    node.await_service()
    assert node.leases() == before and node.sees(f"--gres={node.shard('1g.10gb')}") == ["1g.10gb"]
    for job in jobs:
        node.finish(job)
    node.assert_clean()

    # No epilog runs for a job that ends while slurmd is away.
    job = node.start("shard:1", "--no-requeue")
    host.run(f"systemctl stop slurmd && scontrol update NodeName={NODE} State=DOWN Reason=test && rm /tmp/began-{job}")
    eventually(lambda: not any(host.instances()), "the sweep has ended the lease")
    host.run("systemctl start slurmd")
    node.resume()
    node.assert_clean()

    node.start(node.shard("3g.40gb"), "--no-requeue")
    node.start("gpu:1", "--no-requeue")
    host.power_cut()
    host.boot()
    assert not node.leases()
    # A container keeps its machine's boot time, so the controller misses the jobs only at a later registration.
    register = "systemctl reset-failed; systemctl restart slurmd && sleep 4 && squeue --noheader"
    eventually(lambda: not host.out(register), "Slurm has missed the jobs")
    host.run(f"scontrol update NodeName={NODE} State=RESUME", check=False)
    node.assert_clean()
    assert node.sees("--gres=gpu:2") == ["gpu"] * 2 and node.sees(f"--gres={node.shard('3g.40gb')}") == ["3g.40gb"]


@pytest.mark.slow
@on(["local"], always=["24.11-local"])
def test_a_busy_instance_delays_the_next_job_and_only_a_failing_driver_drains_the_node(hosts, version, kind):
    node = JobNode(hosts, version, kind).share()
    host, both = node.host, node.shard("3g.40gb", 2)
    first = node.start(both)
    host.sim("busy 1 at=0")
    node.finish(first)
    second = node.queue(both)
    eventually(lambda: host.migctl("leases")["waiting"], "the second job's prolog waits")
    assert [it["state"] for it in node.leases()] == ["overdue"] and node.in_service()
    host.sim("idle 1")
    eventually(lambda: host.exists(f"/tmp/began-{second}"), "the second job runs")
    node.finish(second)
    node.assert_clean()

    host.sim("fault create-gi fail times=forever")
    third = node.queue(both)
    eventually(lambda: "DRAIN" in node.node()[0] and node.job_state(third) == "PENDING", "the node is drained")
    assert f"no device for job {third}" in node.reason() and "GPU 1" in node.reason()
    host.sim("clear-faults")
    host.run(f"scancel {third}")
    node.resume()
    node.assert_clean()
    assert node.sees(f"--gres={both}") == ["3g.40gb"] * 2


@pytest.mark.slow
@on(["local"], always=BOTH)
def test_an_srun_outlasts_a_long_wait_for_room_and_a_cancel_or_a_failure_meanwhile_leaks_nothing(hosts, version, kind):
    node = JobNode(hosts, version, kind).share()
    host, both = node.host, node.shard("3g.40gb", 2)

    def leave_busy():
        first = node.start(both)
        host.sim("busy 1 at=0")
        node.finish(first)

    leave_busy()
    cancelled = node.queue(both)
    time.sleep(6)
    host.run(f"scancel {cancelled}")
    srun = host.spawn(f"srun --chdir=/tmp --gres={both} printenv CUDA_VISIBLE_DEVICES", "tester")
    time.sleep(15)  # Longer than this cluster gives a launch.
    host.sim("idle 1")
    assert srun.communicate(timeout=DEADLINE)[0].count("MIG-") == 2
    node.assert_clean()

    leave_busy()
    job = node.queue(both)
    time.sleep(6)
    host.sim("fault create-gi fail times=forever", "idle 1")
    eventually(lambda: "DRAIN" in node.node()[0] and node.job_state(job) == "PENDING", "the job is requeued")
