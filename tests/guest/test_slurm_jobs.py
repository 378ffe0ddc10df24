"""An instance for each job, where Slurm gives each job a cgroup and constrains its devices."""

from slurm_node import node, start_slurm
from testhost import eventually

LAYOUT = "mig-configs: {shared: [{devices: all, mig-enabled: true, on-demand: true, slurm-shard: 3g}]}\n"
# Lists the nodes that it can open, and fails if anything but a device filter refuses one.
LIST_OPEN_NODES = """#!/bin/sh
for node in /dev/nvidia[0-9]* /dev/nvidia-caps/*; do
    case $( (: <"$node") 2>&1) in '') echo "$node" ;; *'not permitted') ;; *) exit 1 ;; esac
done
"""
# Once every job runs, it lists what its script and a step of it can open. Then it waits for the test.
JOB = """#!/bin/sh -e
touch "began-$SLURM_JOB_ID"
until [ -e look ]; do sleep 1; done
list-open-nodes >"script-$SLURM_JOB_ID"
srun list-open-nodes >"step-$SLURM_JOB_ID"
touch "looked-$SLURM_JOB_ID"
until [ -e end ]; do sleep 1; done
"""


def nodes_by_job(guest):
    found = {}
    for gpu in guest.migctl("status")["gpus"]:
        own = {f"/dev/nvidia{gpu['minor']}"}
        if gpu.get("lease"):
            found[gpu["lease"]["job"]] = own
        for it in gpu["mig"]["instances"]:
            caps = {f"/dev/nvidia-caps/nvidia-cap{part['cap_minor']}" for part in (it, *it["compute"])}
            found[it["lease"]["job"]] = own | caps
    return found


def test_a_job_opens_only_its_own_devices_even_beside_its_users_other_jobs(guests):
    guest = guests("3xH100-80GB")
    guest.write("/etc/migd/layouts.d/jobs.yaml", LAYOUT)
    guest.write("/usr/local/bin/list-open-nodes", LIST_OPEN_NODES, mode=0o755)
    guest.write("/usr/local/bin/job", JOB, mode=0o755)
    guest.boot()
    guest.run("useradd -m other")
    guest.migctl("apply all-disabled")
    start_slurm(guest, "gpu,shard", "Include /usr/share/migd/slurm-jobs.conf\n")
    assert guest.migctl("apply shared")["warnings"] == []

    jobs = []
    for user, gres in [("tester", "gpu:1"), *[("tester", "shard:1")] * 3, ("other", "shard:1")]:
        jobs.append(int(guest.out(f"sbatch --parsable --chdir=/tmp --gres={gres} /usr/local/bin/job", user=user)))
        eventually(lambda: guest.exists(f"/tmp/began-{jobs[-1]}"), "the job runs")
    guest.run("touch /tmp/look")

    # The four shards fill two GPUs, so one user's jobs share a GPU with each other and with another user's.
    own = nodes_by_job(guest)
    assert [len(own[job]) for job in jobs] == [1, 3, 3, 3, 3]
    leased = set().union(*own.values())
    assert len(leased) == 3 + 4 * 2
    for job in jobs:
        eventually(lambda job=job: guest.exists(f"/tmp/looked-{job}"), f"job {job} has looked")
        for part in "script", "step":
            assert set(guest.read(f"/tmp/{part}-{job}").split()) & leased == own[job]

    guest.run("touch /tmp/end")
    eventually(lambda: not guest.migctl("leases")["leases"] and node(guest) == "idle", "nothing is left")
    assert not any(guest.instances())
