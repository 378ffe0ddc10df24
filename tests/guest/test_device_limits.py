"""Real Slurm with ConstrainDevices=yes, which the kernel enforces with a filter on each job's cgroup."""

import re

from slurm_node import node, start_slurm
from testhost import eventually

LIST_OPEN_NODES = """#!/bin/sh
for node in /dev/nvidia-caps/*; do if (: <"$node") 2>/dev/null; then echo "$node"; fi; done
"""
# It opens no GPU, and lists what it could open whenever the test asks.
PATIENT_JOB = """#!/bin/sh
until [ -e /tmp/end ]; do
    if [ ! -e /tmp/nodes ]; then list-open-nodes >/tmp/nodes.new && mv /tmp/nodes.new /tmp/nodes; fi
    sleep 1
done
"""


def devices(guest, profile):
    """Slurm's type for the profile, and the capability nodes of each such instance."""
    lines = [line for line in guest.migctl("export -o slurm")["gres_conf"] if profile in line]
    nodes = [set(re.findall(r"/dev/nvidia-caps/nvidia-cap\d+", line)) for line in lines]
    return re.search(r"Type=(\S+)", lines[0])[1], nodes


def open_to_patient_job(guest):
    guest.run("rm -f /tmp/nodes && until [ -e /tmp/nodes ]; do sleep 1; done")
    return set(guest.read("/tmp/nodes").split())


def test_no_job_gets_a_new_instance_while_an_older_job_can_open_it(guests):
    guest = guests("H100-80GB")
    guest.write("/usr/local/bin/list-open-nodes", LIST_OPEN_NODES, mode=0o755)
    guest.write("/usr/local/bin/patient-job", PATIENT_JOB, mode=0o755)
    guest.boot()
    guest.migctl("apply all-3g.40gb")
    start_slurm(guest)

    def submit(kind, *words):
        return guest.out(["sbatch", "--parsable", "--chdir=/tmp", f"--gres=gpu:{kind}:1", *words], user="tester")

    def job_state(job):
        return guest.out(f"squeue --noheader --states=all --jobs={job} --format=%T")

    half, halves = devices(guest, "3g.40gb")
    older = submit(half, "/usr/local/bin/patient-job")
    own = open_to_patient_job(guest)
    assert own in halves

    # As many devices as before, so that Slurm itself could take the new ones at once.
    guest.migctl("apply 3g.40gb:1,2g.20gb:1")

    # The job's filter denies only the nodes that Slurm knew of at its start.
    small, (new,) = devices(guest, "2g.20gb")
    assert open_to_patient_job(guest) >= own | new
    eventually(lambda: f"job {older} to end" in node(guest, "%E"), "migd waits for the older job")
    assert "ConstrainDevices" in node(guest, "%E")
    assert (node(guest), job_state(older)) == ("draining", "RUNNING")

    guest.run("touch /tmp/end")

    eventually(lambda: node(guest) == "idle" and small in node(guest, "%G"), "the node is back with the new GRES")
    assert job_state(older) == "COMPLETED"
    newer = submit(small, "--output=/tmp/newer", "/usr/local/bin/list-open-nodes")
    eventually(lambda: job_state(newer) == "COMPLETED", "the newer job has run")
    assert set(guest.read("/tmp/newer").split()) & (own | new) == new
