"""Turning a node to an instance for each job and back, and what a site can get wrong."""

import pytest

from cluster import GRES_CONF, LARGE, REMOTE_CONF, SLURM_CONF, on
from job_node import INCLUDE, JobNode
from testhost import eventually

BOTH = ["22.05-local", "24.11-local"]
IMITATION = (
    "\n   SubmitTime=1\n   Socks/Node=*\n   JOB_GRES=gpu:2\n     Nodes=gpu01 CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:0-1)\n"
)


@on(["local", "dynamic"], always=BOTH)
def test_one_include_and_one_apply_turn_a_node_to_shards_and_one_apply_turns_it_back(hosts, version, kind):
    node = JobNode(hosts, version, kind)
    host = node.host
    host.configure('[leases]\nmax-slices-per-user = 1\nmax-time = "1s"')
    node.share()
    assert node.doctor()["severity"] == "ok"
    assert node.sees(f"--gres={node.shard('3g.40gb', 2)}") == ["3g.40gb"] * 2
    host.run("scontrol create PartitionName=alone Nodes=ALL OverSubscribe=EXCLUSIVE")
    assert node.sees("--gres=gpu:2") == ["7g.80gb"] * 2
    job = node.start("gpu:1", "--partition=alone")
    assert host.instances() == [["7g.80gb"]] * 2
    node.finish(job)
    small = node.shard("1g.10gb")
    assert node.sees(f"--gres={small}", f"--job-name={IMITATION}", f"--comment={IMITATION}") == ["1g.10gb"]
    assert "srun --gres=shard:1" in host.migctl("acquire 1g", code=2)["error"]["message"]
    assert "slurm-shard" in host.migctl("add 1g --gpu 0", code=2)["error"]["message"]

    # Each step sees its own part, and each task of an array its own instances.
    steps = "for gres in gpu:1 none; do srun --gres=$gres sh -c 'echo \"[$CUDA_VISIBLE_DEVICES]\"'; done >steps; hold"
    job = node.start("gpu:2", command=steps)
    assert host.read("/tmp/steps").split() in ([f"[{uuid}]", "[]"] for uuid in node.uuids(job))
    node.finish(job)
    job = node.start(small, "--array=1-2")
    eventually(lambda: len(node.leases()) == 2, "both tasks have a lease")
    lease = next(it for it in node.leases() if it["job"] == int(job))
    assert (lease["user"], lease["expires_usec"], [lease["uuid"]]) == ("tester", None, node.uuids(job))
    assert "scancel" in host.migctl(f"release {lease['id']}", code=7, user="tester")["error"]["message"]

    plan = host.migctl(f"plan {LARGE}", code=None)
    assert {it["gpu"] for it in plan["blockers"]} == {0}
    (warning,) = plan["warnings"]
    assert "from 1g.10gb to none on GPU 0" in warning
    apply = host.spawn(f"migctl apply {LARGE}")
    eventually(lambda: "DRAIN" in node.node()[0], "the node drains")
    assert host.instances()[0] == ["1g.10gb"] * 2
    host.run(f"scancel {job}")
    assert apply.wait(120) == 0, apply.communicate()
    if version == "24.11":
        assert "to forget job" in node.reason() and "Name=shard" in host.read(GRES_CONF)
        host.run("sed -i '1i MinJobAge=2' /etc/slurm/slurm.conf /srv/controller/slurm.conf")
        node.restart_controller()
    node.await_true()
    assert "shard" not in host.read(GRES_CONF) + host.out("sinfo --format=%G")
    for _ in range(2):
        node.restart_controller()
        # A controller that is stopped while it calls its nodes may leave them out until its next ping.
        eventually(lambda: "SlurmdStartTime=2" in host.out("scontrol show node"), "the node has registered")
    assert node.srun("3g.40gb").isdigit() and not node.leases()


@on(["local", "remote", "dynamic"], always=["24.11-local", "24.11-remote"])
def test_a_gpu_is_never_given_out_whole_beside_its_new_shards(hosts, version, kind):
    node = JobNode(hosts, version, kind)
    node.prepare()
    node.host.migctl("apply shared")
    if kind == "remote":
        node.host.write(REMOTE_CONF, node.host.read(SLURM_CONF))
        node.reload_controller()
    node.await_service()

    for profile in "1g.10gb", "3g.40gb":
        jobs = [node.start(node.shard(profile)), node.start("gpu:1")]
        assert sorted(node.host.instances()) == [[profile], ["7g.80gb"]]
        for job in jobs:
            node.finish(job)
        node.assert_clean()


@pytest.mark.slow
@on(["local"], always=BOTH)
def test_a_site_keeps_its_own_scripts_and_is_told_what_to_write(hosts, version, kind):
    node = JobNode(hosts, version, kind)
    host = node.host

    def refusal(layout="shared", code=3):
        changes = host.changes()
        message = host.migctl(f"apply {layout}", code=code)["error"]["message"]
        assert host.changes() == changes and node.in_service()
        return message

    assert f"add `{INCLUDE.strip()}`" in refusal()
    assert "3g.40gb" in refusal("too-large", code=2)
    host.write("/etc/slurm/prolog", "#!/bin/sh\ntouch /tmp/prolog-$SLURM_JOB_ID\n", mode=0o755)
    host.write("/etc/slurm/task-prolog", "#!/bin/sh\necho export SITE=ours\n", mode=0o755)
    own, plain = "Prolog=/etc/slurm/prolog\nTaskProlog=/etc/slurm/task-prolog\n", host.read(SLURM_CONF)
    host.write(SLURM_CONF, plain + own + INCLUDE)
    message = refusal()
    assert "replaces TaskProlog=/etc/slurm/task-prolog" in message and "GresTypes=gpu,shard" in message
    assert ("replaces Prolog=" in message) == (version == "22.05")
    host.write(SLURM_CONF, plain)
    node.prepare(INCLUDE + own)
    assert "add `/usr/bin/migctl slurm task-prolog || exit`" in refusal()
    for hook in ["task-prolog", *(["prolog"] if version == "22.05" else [])]:
        host.run(f"echo '/usr/bin/migctl slurm {hook} || exit' >>/etc/slurm/{hook}")

    (warning,) = host.migctl("apply all-on-demand")["warnings"]
    assert "slurm-shard: 1g" in warning
    host.migctl("acquire 1g --gpu 1 --name notebook")
    assert "notebook" in refusal("beside-a-pool")
    host.migctl("release notebook")
    assert "give GPU 0 `slurm-shard` too" in refusal("mixed")
    assert host.migctl("apply beside-a-pool")["warnings"] == []
    assert "give GPU 0 `slurm-shard` too" in refusal("all-disabled --gpu 0")

    job = node.start("shard:2", command="echo $SITE >site; hold")
    assert host.read("/tmp/site") == "ours\n" and host.exists(f"/tmp/prolog-{job}")
    assert host.instances() == [[], ["2g.20gb"] * 2]
    assert node.uuids(job) == [it["uuid"] for it in node.leases()[0]["devices"]]
    host.run("migctl run 3g -- true")
    node.finish(job)

    host.run("sed -i /migctl/d /etc/slurm/task-prolog")
    finding = node.doctor()
    assert finding["severity"] == "error" and "migctl slurm task-prolog" in finding["remedy"]
    assert "migctl slurm task-prolog" in refusal()


@on(["local"], always=["24.11-local"])
def test_no_job_starts_on_a_gpu_that_is_joining_a_pool_of_whole_gpus(hosts, version, kind):
    node = JobNode(hosts, version, kind)
    host = node.host
    pool = "{devices: all, mig-enabled: false, on-demand: true}"
    host.write("/etc/migd/layouts.d/lab.yaml", f"mig-configs: {{lab: [{pool}]}}")
    first = node.start("gpu:1")
    assert host.migctl("plan lab", code=None)["units"]["before"] == ["migd-slurm@drain.service"]

    apply = host.spawn("migctl apply lab")
    eventually(lambda: "DRAIN" in node.node()[0], "the node drains")
    late = node.queue("gpu:1")
    node.finish(first)
    assert apply.wait(120) == 0, apply.communicate()
    node.await_service()
    assert "gpu:0" in host.out("sinfo --noheader --format=%G") and not host.exists(f"/tmp/began-{late}")
