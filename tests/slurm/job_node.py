"""A Slurm node that makes an instance for each job."""

import json

from cluster import REMOTE_CONF, SLURM_CONF, Cluster
from testhost import eventually

INCLUDE = "Include /usr/share/migd/slurm-jobs.conf\n"
LAYOUTS = """mig-configs:
  shared:
    - {devices: [0], mig-enabled: true, on-demand: true, slurm-shard: 1g.10gb}
    - {devices: [1], mig-enabled: true, on-demand: true, slurm-shard: 3g}
  mixed:
    - {devices: [0], mig-enabled: true, mig-devices: {3g.40gb: 2}}
    - {devices: [1], mig-enabled: true, on-demand: true, slurm-shard: 2g}
  beside-a-pool:
    - {devices: [0], mig-enabled: true, on-demand: true}
    - {devices: [1], mig-enabled: true, on-demand: true, slurm-shard: 2g}
  too-large:
    - {devices: all, mig-enabled: true, on-demand: true, slurm-shard: 3g.71gb}
"""
# Notes its devices, and lasts until that note is removed.
HOLD = """#!/bin/sh
echo "$CUDA_VISIBLE_DEVICES" >/tmp/new-$SLURM_JOB_ID && mv /tmp/new-$SLURM_JOB_ID /tmp/began-$SLURM_JOB_ID
while test -e /tmp/began-$SLURM_JOB_ID; do sleep 0.2; done
"""


class JobNode(Cluster):
    """It starts with whole GPUs. `prepare` and an apply turn it to shards."""

    def __init__(self, lab, version, kind, model="A100"):
        super().__init__(lab, version, kind, "all-disabled", gpus=f"2x{model}-80GB")
        self.model = model.lower()
        self.host.write("/etc/migd/layouts.d/jobs.yaml", LAYOUTS)
        self.host.write("/usr/local/bin/hold", HOLD, mode=0o755)
        self.host.run("useradd -m other")

    def prepare(self, lines=INCLUDE):
        """Edits slurm.conf as the guide says."""
        for path in SLURM_CONF, REMOTE_CONF:
            self.host.write(path, self.host.read(path).replace("GresTypes=gpu\n", "GresTypes=gpu,shard\n") + lines)
        self.restart_controller()
        self.await_service()

    def restart_controller(self):
        self.host.run(f"systemctl reset-failed; systemctl restart {self.controller}")
        eventually(lambda: self.host.run("scontrol ping", check=False).returncode == 0, "the controller answers")

    def share(self, layout="shared", lines=INCLUDE):
        self.prepare(lines)
        assert self.host.migctl(f"apply {layout}")["warnings"] == []
        assert self.in_service()
        return self

    def shard(self, profile, count=1):
        types = self.host.out("sinfo --noheader --format=%G").split(",")
        (name,) = {it.split(":")[1] for it in types if f"by_{profile}" in it}
        return f"shard:{name}:{count}"

    def queue(self, gres, *options, command="hold"):
        words = ["sbatch", "--parsable", "--chdir=/tmp", f"--gres={gres}", *options, "--wrap", command]
        return self.host.out(words, user="tester")

    def start(self, gres, *options, **command):
        job = self.queue(gres, *options, **command)
        eventually(lambda: self.host.exists(f"/tmp/began-{job}"), f"job {job} runs")
        return job

    def uuids(self, job):
        return self.host.read(f"/tmp/began-{job}").strip().split(",")

    def sees(self, *options):
        """The profile of each device that a task of `srun` is given, while it runs."""
        script = "printenv CUDA_VISIBLE_DEVICES; migctl --json leases"
        first, rest = self.host.out(["srun", "--chdir=/tmp", *options, "sh", "-c", script], user="tester").split(
            "\n", 1
        )
        known = {it["uuid"]: it["profile"] for lease in json.loads(rest)["leases"] for it in lease["devices"]}
        return [known.get(uuid, uuid) for uuid in first.split(",")]

    def leases(self):
        return self.host.migctl("leases")["leases"]

    def assert_clean(self):
        """In the end there is no job, lease, instance or job's file, and the node is in service."""
        eventually(lambda: not self.host.out("squeue --noheader"), "every job has ended")
        eventually(lambda: not self.leases() and not any(self.host.instances()), "every lease and instance has gone")
        eventually(lambda: not self.host.out("ls /run/migd/slurm/jobs", check=False), "every job's file has gone")
        self.await_service()
        assert self.host.migctl("status")["state"] == "ready"
