"""Slurm gets nothing of a GPU that has a pool."""

from cluster import GRES_CONF, LARGE, on
from testhost import eventually

LAYOUTS = """version: v1
mig-configs:
  shared:
    - {devices: [0], mig-enabled: true, mig-devices: {3g.40gb: 2}}
    - {devices: [1], mig-enabled: true, on-demand: true, mig-devices: {3g.40gb: 1}}
"""


@on(["local", "dynamic"], always=["24.11-local"])
def test_neither_a_pools_gpu_nor_a_lease_is_offered(slurm, version, kind):
    node = slurm(version, kind, LARGE)
    host = node.host
    host.write("/etc/migd/layouts.d/shared.yaml", LAYOUTS)
    assert host.migctl("apply shared")["warnings"] == []
    host.migctl("acquire 1g --name notebook")
    host.reboot()
    node.await_service()
    assert node.existing() == {"3g.40gb": 3, "1g.10gb": 1} and node.offered() == {"3g.40gb": 2}
    assert node.gpus_in_gres_conf() == {0}
    assert host.migctl("export -o slurm")["gres"] == "gpu:nvidia_a100_3g.40gb:2"
    assert node.srun("3g.40gb") and not node.srun("1g.10gb")
    findings = host.migctl("doctor")["findings"]
    assert [it["severity"] for it in findings if it["check"] in ("slurm", "pools")] == ["ok"]

    assert host.migctl("apply all-on-demand")["warnings"] == []
    assert node.in_service() and node.offered() == {}
    host.migctl("release notebook")
    assert host.migctl(f"apply {LARGE}")["warnings"] == []
    assert node.in_service() and node.offered() == {"3g.40gb": 4}


@on(["local"])
def test_a_job_from_before_the_pool_keeps_its_instance(slurm, version, kind):
    node = slurm(version, kind, LARGE)
    host = node.host
    host.write("/etc/migd/layouts.d/shared.yaml", LAYOUTS)
    jobs = [node.submit("3g.40gb") for _ in range(3)]
    host.migctl("apply shared")
    assert f"Slurm jobs {', '.join(jobs)}" in node.reason()
    assert [it["holder"] for it in host.migctl("plan all-on-demand --gpu 1")["blockers"]] == [f"Slurm job {jobs[2]}"]
    for job in jobs:
        node.finish(job)
    node.await_service()
    assert node.offered() == {"3g.40gb": 2}


@on(["local", "dynamic"], always=["22.05-local"])
def test_autodetect_keeps_a_node_with_a_pool_drained(slurm, version, kind):
    node = slurm(version, kind, autodetect=True)
    host = node.host
    (warning,) = host.migctl("apply all-on-demand --gpu 1")["warnings"]
    assert "AutoDetect=nvml would offer leased instances" in warning and "AutoDetect=nvml" in node.reason()
    assert node.doctor()["severity"] == "error"
    host.migctl("acquire 1g --name notebook")
    host.write(GRES_CONF, "# Ours\n")
    eventually(node.in_service, "the node is back")
    assert node.offered() == {"1g.10gb": 7} and node.gpus_in_gres_conf() == {0}
