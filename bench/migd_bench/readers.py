"""What other users' calls and the largest documents cost a job and the daemon, on a host with real systemd."""

import itertools
import json
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .measures import RESPLIT
from .systemd_host import SIMCTL, booted, daemon_mib, inside

MIB = 1 << 20
USERS = ("tester", "nobody", "daemon", "bin")
# What each user's fifty readers ask, and how many ask it.
QUESTIONS = {
    "status": 36,
    "history": 2,
    "layouts": 1,
    "doctor": 1,
    "plan -f /opt/large.yaml -c job": 5,
    "plan -f /opt/large.json -c job": 5,
}
# A reader notes each exit code, and asks again a second later.
READ = 'while :; do migctl "$@" >/dev/null 2>&1; echo $? >>/run/answers; sleep 1; done\n'
SPARE_CPU = "-p CPUSchedulingPolicy=idle -p CPUWeight=1"
# The kernel takes one such write every tenth of a second.
LEAST_SHARE = "sleep 0.2; echo 19 >autogroup"
BUSY = "3"
WARM_UP_SECONDS = 5
IDLE_SECONDS = 5


@dataclass(frozen=True)
class Cost:
    quiet_seconds: float
    crowded_seconds: float
    peak_mib: float
    answered: int
    refused: int


def largest(head: str, item: Callable[[int], str], tail: str) -> str:
    """A text with as many items as fit within the limit."""
    sizes = itertools.accumulate((len(item(number)) for number in itertools.count()), initial=len(head + tail))
    count = sum(1 for _ in itertools.takewhile(lambda size: size <= MIB, sizes)) - 1
    return head + "".join(map(item, range(count))) + tail


def documents() -> dict[str, str]:
    entries = [{"devices": "all", "mig-enabled": True, "mig-devices": RESPLIT.target}]
    compact = json.dumps(entries, separators=(",", ":"))
    block = "  - devices: [0, 1, 2, 3]\n    mig-enabled: true\n    mig-devices:\n      1g.10gb: 7\n"
    yaml = largest(f"version: v1\nmig-configs:\n  job: {compact}\n", lambda number: f"  l{number}:\n{block}", "")
    as_json = largest(f'{{"mig-configs":{{"job":{compact}', lambda number: f',"l{number}":{compact}', "}}")
    return {"opt/large.yaml": yaml, "opt/large.json": as_json, "etc/migd/layouts.d/large.yaml": yaml}


def time_job() -> float:
    # The machine is edited in place: a new one would leave the readers with no driver for a moment.
    inside(f"{SIMCTL} destroy all && {SIMCTL} {RESPLIT.setup[1]} && {SIMCTL} delays baseline")
    timer = "date +%s.%N; migctl apply -f /opt/large.yaml -c job >/dev/null; date +%s.%N"
    started, ended = map(float, inside(timer).split())
    return ended - started


def start_readers() -> None:
    """They run only on spare CPU. A GPU host has cores for them, and their own cost is not what is measured."""
    inside("install -m666 /dev/null /run/answers")
    for user in USERS:
        unit = f"readers-{user}"
        inside(f"systemd-run -q --unit={unit} --uid={user} -p Type=exec {SPARE_CPU} sh /opt/readers")
        # A policy counts only inside a group of the scheduler. Without a CPU cgroup, that is the session's autogroup.
        inside(f"cd /proc/$(systemctl show --value -p MainPID {unit}) && if [ -e autogroup ]; then {LEAST_SHARE}; fi")


def cost(driver_root: Path, runs: int) -> Cost:
    crowd = "".join(f"sh /opt/read {question} &\n" * count for question, count in QUESTIONS.items()) + "wait\n"
    with booted(driver_root, "8xH100-80GB", documents() | {"opt/read": READ, "opt/readers": crowd}):
        inside("migctl status")
        quiet = statistics.median(time_job() for _ in range(runs))
        start_readers()
        crowded = []
        for _ in range(runs):
            time.sleep(WARM_UP_SECONDS)
            crowded.append(time_job())
        codes = Counter(inside("systemctl stop 'readers-*' && cat /run/answers").split())
        if set(codes) - {"0", "1", BUSY} or not codes["0"]:
            raise SystemExit(f"the readers exited with {dict(codes)}")
        return Cost(quiet, statistics.median(crowded), daemon_mib("VmHWM"), codes.total() - codes[BUSY], codes[BUSY])


def idle_mib(driver_root: Path) -> float:
    """The daemon's resident memory at rest, with 56 instances."""
    with booted(driver_root, "8xA100-80GB", {}):
        inside("migctl apply all-1g.10gb && migctl status")
        time.sleep(IDLE_SECONDS)
        return daemon_mib("VmRSS")
