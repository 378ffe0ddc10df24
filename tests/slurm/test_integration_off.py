"""With the integration off, no change takes a device from a job or leaves Slurm offering one that is gone."""

from cluster import LARGE, NODE, SMALL, on
from testhost import eventually
from ways_in import assert_all_say, refusals


@on(["local"], always=["22.05-local"])
def test_one_more_instance_is_refused_because_slurm_would_number_the_devices_anew(slurm, version, kind):
    node = slurm(version, kind, "1g.10gb:2", autodetect=True, integrated=False)
    host, jobs = node.host, [node.submit("1g.10gb") for _ in range(4)]
    refused = host.migctl("add 1g.10gb --gpu 1", code=3)
    assert sorted(it["holder"] for it in refused["blockers"]) == [f"Slurm job {job}" for job in jobs]
    assert refused["error"]["remedy"] == {"action": "drain-slurm-node", "node": NODE}
    uuids = {host.read(f"/tmp/began-{job}").strip(): f"Slurm job {job}" for job in jobs}
    assert {it["uuids"][0]: it["allocated_to"][0]["holder"] for it in host.migctl("top")["instances"]} == uuids

    # The printed command works, and then only the jobs are in the way.
    host.run(refused["error"]["message"].splitlines()[-1])
    assert host.migctl("add 1g.10gb --gpu 1", code=3)["error"]["remedy"] == {"action": "await-slurm-jobs"}
    waiting = host.spawn("migctl add 1g.10gb --gpu 1 --wait-idle 5m")
    for job in jobs:
        assert node.existing() == {"1g.10gb": 4}
        node.finish(job)
    assert waiting.wait(120) == 0
    assert node.doctor()["severity"] != "ok"


@on(["local"], always=["24.11-local"])
def test_a_job_with_no_process_keeps_its_instance_whichever_way_a_change_comes(slurm, ansible, version, kind):
    node = slurm(version, kind, integrated=False)
    host = node.host
    assert node.doctor()["severity"] == "ok"
    assert "in service" in host.migctl(f"apply {LARGE}", code=3)["error"]["message"]
    assert "would hand out" in host.migctl("apply all-on-demand", code=3)["error"]["message"]
    jobs = [node.submit("1g.10gb") for _ in range(2)]
    gpu = host.migctl(f"plan {LARGE}")["blockers"][0]["gpu"]
    said = refusals(host, ansible, gpu, {"3g.40gb": 2}, f"remove 1g --gpu {gpu}")
    assert_all_say(said, *(f"Slurm job {job} on GPU {gpu}" for job in jobs), "State=DRAIN")

    forced = host.run(f"migctl apply {LARGE} --force")
    assert "migd does not update this node's GRES" in forced.stderr
    assert all(f"Forced    Slurm job {job} on GPU {gpu}" in forced.stderr for job in jobs)
    assert len(host.migctl("history")["jobs"][-1]["forced"]) == 3
    eventually(lambda: node.doctor()["severity"] == "error", "doctor finds the devices that are gone")
    assert "1g.10gb:14" in node.doctor()["message"]


@on(["local"], always=["22.05-local"])
def test_a_controller_that_is_down_refuses_a_change_and_holds_up_no_boot(slurm, version, kind):
    node = slurm(version, kind, integrated=False)
    host = node.host
    host.run("systemctl disable --now slurmctld")
    assert "Slurm cannot be asked" in host.migctl(f"apply {LARGE}", code=3)["error"]["message"]
    assert host.migctl(f"apply {SMALL}")["result"] == "unchanged"
    host.reboot()
    assert host.migctl("wait")["state"] == "ready" and node.existing() == {"1g.10gb": 14}
    host.run("systemctl stop slurmd")
    assert host.migctl(f"apply {LARGE}")["result"] == "applied"
