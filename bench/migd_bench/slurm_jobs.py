"""What the hooks add to a job's start under real Slurm, and how often they ask its controller."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path

from .systemd_host import SIMCTL, booted, inside

HOOKS = ("prolog", "task-prolog", "epilog")
SLURM_CONF = """ClusterName=bench
SlurmctldHost=gpu01(127.0.0.1)
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/var/lib/slurm/slurmctld/pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
GresTypes=gpu,shard
NodeName=gpu01 NodeAddr=127.0.0.1 CPUs=1
PartitionName=all Nodes=ALL Default=YES
Include /usr/share/migd/slurm-jobs.conf
"""
LAYOUT = "mig-configs: {shared: [{devices: all, mig-enabled: true, on-demand: true, slurm-shard: 1g}]}\n"
# getaddrinfo answers only on a host with an address besides 127.0.0.1.
SET_UP = """hostname gpu01 && echo 127.0.0.1 localhost gpu01 >/etc/hosts && ip address add 127.0.0.2/8 dev lo
for minor in 0 1 2 3 4 5 6 7; do mknod -m 666 /dev/nvidia$minor c 240 $minor; done
cp /opt/slurm.conf /etc/slurm && echo CgroupPlugin=disabled >/etc/slurm/cgroup.conf && touch /etc/slurm/gres.conf
cp /usr/share/doc/migd/examples/slurm.toml /etc/migd/config.d && systemctl daemon-reload
systemctl start munge slurmctld slurmd
timeout 120 sh -c 'until sinfo --noheader --format=%T | grep -qx idle; do sleep 0.2; done'
migctl apply shared
"""
IS_BUSY = "squeue --noheader | grep -q . || migctl --json leases | grep -q uuid"
AT_REST = f"timeout 120 sh -c 'while {IS_BUSY}; do sleep 0.2; done'"
# Prints when srun was called, and when its task began and on what.
START = """#!/bin/bash
echo "$EPOCHREALTIME"
cd /tmp && exec setpriv --reuid=tester --regid=tester --init-groups \\
    srun --gres=shard:1 bash -c 'echo "$EPOCHREALTIME $CUDA_VISIBLE_DEVICES"'
"""
# Stands in a hook's place, and notes the Slurm commands that it ran and the requests that the controller counted.
COUNTING = r"""#!/bin/sh
export PATH=/usr/local/bin:/usr/bin
hook=${0#*/slurm-}
requests() { sdiag | awk '/^\tREQUEST_/ && !/STATS_INFO|COMPLETE/ { sub(/.*count:/, ""); n += $1 } END { print n }'; }
before=$(requests) called=$(wc -l </tmp/calls)
migctl slurm "$hook" || exit
echo $(($(wc -l </tmp/calls) - called)) >>"/tmp/calls-$hook"
echo $(($(requests) - before)) >>"/tmp/requests-$hook"
"""
# Stands before a Slurm command on the PATH.
WRAPPER = """#!/bin/sh
if [ "$(cat /proc/$PPID/comm)" = migctl ]; then echo "$0" >>/tmp/calls; fi
exec "/usr/bin/${0##*/}" "$@"
"""


@dataclass(frozen=True)
class Cost:
    """The times are in seconds, from the call of srun to the start of its task."""

    with_hooks: float
    with_empty_hooks: float
    driver: float
    calls: list[int]
    requests: list[int]


def start(has_instance: bool) -> float:
    called, began, device = inside(f"bash /opt/start && {AT_REST}").split()
    if device.startswith("MIG-") != has_instance:
        raise SystemExit(f"a job ran on {device}")
    return float(began) - float(called)


def replace_hooks(script: str) -> None:
    inside(f"for hook in {' '.join(HOOKS)}; do install {script} /usr/share/migd/slurm-$hook; done")


def questions(runs: int) -> list[list[int]]:
    """The commands and the requests of each hook, over batch jobs, whose user asks the controller nothing meanwhile."""
    replace_hooks("/opt/counting")
    inside("install -m666 /dev/null /tmp/calls")
    inside("for command in scontrol squeue sinfo; do install /opt/wrapper /usr/local/bin/$command; done")
    for run in range(1, runs + 1):
        ended = f"until [ $(cat /tmp/requests-epilog | wc -l) = {run} ]; do sleep 0.2; done"
        inside(f"sbatch -o /dev/null --gres=shard:1 --wrap true && timeout 120 sh -c '{ended}' && {AT_REST}")
    inside("rm /usr/local/bin/scontrol /usr/local/bin/squeue /usr/local/bin/sinfo")
    noted = [[inside(f"cat /tmp/{kind}-{hook}").split() for hook in HOOKS] for kind in ("calls", "requests")]
    return [[statistics.median_high(map(int, counts)) for counts in of_kind] for of_kind in noted]


def cost(driver_root: Path, runs: int) -> Cost:
    files = {"opt/slurm.conf": SLURM_CONF, "opt/start": START, "opt/counting": COUNTING, "opt/empty": "#!/bin/sh\n"}
    files |= {"opt/wrapper": WRAPPER, "etc/migd/layouts.d/jobs.yaml": LAYOUT}
    with booted(driver_root, "8xH100-80GB", files, system="debian-13"):
        inside(f"{SIMCTL} caps\n{SET_UP}{SIMCTL} delays baseline")
        delays = json.loads(inside(f"{SIMCTL} show"))["host"]["delays"]
        with_hooks = statistics.median(start(has_instance=True) for _ in range(5 * runs))
        calls, requests = questions(runs)
        replace_hooks("/opt/empty")
        empty = statistics.median(start(has_instance=False) for _ in range(5 * runs))
        return Cost(with_hooks, empty, delays["init"] + delays["create_gi"] + delays["create_ci"], calls, requests)
