"""A seeded stream of jobs of every size, through sbatch, srun and salloc."""

import itertools
import os
import random
import re
from collections import namedtuple

import pytest

from job_node import JobNode
from testhost import DEADLINE, DRIVER_ROOT

JOBS = 200 if os.environ.get("MIGD_EVERY_CASE") else 24
# Notes the time and the driver's devices at its start and at its end, and its own devices.
PROBE = f"""#!/bin/sh
devices() {{ {DRIVER_ROOT}/usr/bin/nvidia-smi -L | tr '\\n' ';'; echo; }}
{{ date +%s.%N; devices; sleep "$2"; devices; date +%s.%N; echo "$CUDA_VISIBLE_DEVICES"; }} >/tmp/probe-$1
"""
WAYS = [
    "sbatch --wait --quiet -o /dev/null --gres={} --wrap 'probe {}'",
    "srun --quiet --export=NONE --gres={} /usr/local/bin/probe {}",
    "salloc --quiet --gres={} srun probe {}",
]
# `places` has each device's GPU and UUID.
Run = namedtuple("Run", "began ended places")


def devices(listed):
    """From each usable device's UUID to its GPU and its profile."""
    found = {}
    for index, gpu in enumerate(listed.split(";GPU ")):
        instances = re.findall(r"MIG (\S+) [^;]*UUID: (\S+)\)", gpu) or [("gpu", re.search(r"UUID: (\S+)\)", gpu)[1])]
        found |= {uuid: (index, profile) for profile, uuid in instances}
    return found


def every_case(*values):
    return pytest.param(*values, marks=pytest.mark.every_case)


@pytest.mark.parametrize(
    "version, model", [("22.05", "A100"), ("24.11", "H100"), every_case("22.05", "H100"), every_case("24.11", "A100")]
)
def test_each_job_runs_on_devices_of_its_own_and_nothing_is_left(hosts, version, model):
    node = JobNode(hosts, version, "local", model).share()
    host, chance = node.host, random.Random(27)
    host.write("/usr/local/bin/probe", PROBE, mode=0o755)
    whole = "gpu" if model == "H100" else "7g.80gb"
    sizes = [(node.shard("1g.10gb", count), ["1g.10gb"] * count) for count in (1, 1, 1, 3)]
    sizes += [(node.shard("3g.40gb", count), ["3g.40gb"] * count) for count in (1, 1, 2)]
    sizes += [(f"gpu:{count}", [whole] * count) for count in (1, 2)]
    jobs = [chance.choice(sizes) for _ in range(JOBS)]
    lines = []
    for number, (gres, _) in enumerate(jobs):
        line = chance.choice(WAYS).format(gres, f"{number} {chance.random() / 2:.2f}")
        user = chance.choice(["tester", "other"])
        lines.append(f"setpriv --reuid={user} --regid={user} --init-groups {line}\n")

    host.run("cd /tmp && xargs -d '\\n' -n 1 -P 16 sh -c", input="".join(lines), timeout=DEADLINE + 10 * JOBS)

    runs = []
    for number, (_, profiles) in enumerate(jobs):
        began, before, after, ended, uuids = host.read(f"/tmp/probe-{number}").splitlines()
        for known in devices(before), devices(after):
            assert [known[uuid][1] for uuid in uuids.split(",")] == profiles
        runs.append(Run(float(began), float(ended), {(known[uuid][0], uuid) for uuid in uuids.split(",")}))
        assert len(runs[-1].places) == len(profiles)
    together = [(a, b) for a, b in itertools.combinations(runs, 2) if a.began < b.ended and b.began < a.ended]
    assert together and not any(a.places & b.places for a, b in together)
    node.assert_clean()
    assert "rolog" not in host.out("journalctl -u slurmctld | grep -i -e drain -e 'launch fail' || true")
