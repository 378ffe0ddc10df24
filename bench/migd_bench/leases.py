"""What leases cost their users and the daemon, on a host with real systemd and polkit."""

import json
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from .rig import DEADLINE_SECONDS
from .systemd_host import SIMCTL, booted, inside

SLOTS = 56
FEW_WAITING, MANY_WAITING = 10, 1000
STANDING_SECONDS = 20
USAGE_DAYS, LEASES_A_DAY = 400, 1000
IN_USE = 19
AS_USER = "setpriv --reuid=tester --regid=tester --init-groups"
# Prints the time, starts $1 commands at once under the other arguments, and holds them until each has started.
START = """#!/bin/bash
starts=$(mktemp -u) && mkfifo "$starts" && exec 3<>"$starts"
echo "$EPOCHREALTIME"
for ((n = 0; n < $1; n++)); do
    "${@:2}" bash -c 'echo "$EPOCHREALTIME"; exec sleep infinity' >&3 &
done
head -n "$1" <&3
kill $(jobs -p)
"""


@dataclass(frozen=True)
class Waits:
    """In seconds. A lone command's is less the time that it takes to start without migctl."""

    driver_for_one: float
    alone: float
    beside_others: float
    beside_refusals: float
    driver_for_all: float
    all_at_once: float


@dataclass(frozen=True)
class QueueCost:
    """The daemon's CPU: in seconds for a handover, and as a share of a core while the long queue stands still."""

    with_few: float
    with_many: float
    standing: float


def last_start(commands: int, others: int, wrapper: str = "migctl run 1g --") -> float:
    """The time until the last of some commands has started. Their leases have ended when it returns."""
    began, *starts = map(float, inside(f"{AS_USER} bash /opt/start {commands} {wrapper}").split())
    deadline = time.monotonic() + DEADLINE_SECONDS
    while len(json.loads(inside("migctl leases --json"))["leases"]) > others:
        if time.monotonic() > deadline:
            raise SystemExit("the leases did not end")
        time.sleep(0.2)
    return max(starts) - began


def waits(driver_root: Path, runs: int) -> Waits:
    with booted(driver_root, "8xH100-80GB", {"opt/start": START}):
        inside(f"{SIMCTL} caps && migctl apply all-on-demand && {SIMCTL} delays baseline")
        delays = json.loads(inside(f"{SIMCTL} show"))["host"]["delays"]
        create = delays["create_gi"] + delays["create_ci"]
        own_start = statistics.median(last_start(1, 0, "") for _ in range(5 * runs))
        alone = statistics.median(last_start(1, 0) for _ in range(5 * runs)) - own_start
        all_at_once = statistics.median(last_start(SLOTS, 0) for _ in range(runs))
        inside(f"for n in $(seq {SLOTS - 1}); do migctl acquire 1g --name n$n; done")
        beside_others = statistics.median(last_start(1, SLOTS - 1) for _ in range(5 * runs)) - own_start
        beside_refusals = start_beside_refusals(5 * runs) - own_start
        for_one, for_all = (delays["init"] + count * create for count in (1, SLOTS))
        return Waits(for_one, alone, beside_others, beside_refusals, for_all, all_at_once)


def start_beside_refusals(runs: int) -> float:
    """A start on the GPU that has room, while the daemon keeps trying to destroy the seven instances of another."""
    leases = json.loads(inside("migctl leases --json"))["leases"]
    on_gpu = Counter(lease["gpu"] for lease in leases)
    (sick, _), *_, (healthy, _) = on_gpu.most_common()
    inside(f"{SIMCTL} fault destroy-gi fail code={IN_USE} times=forever gpu={sick}")
    for lease in leases:
        if lease["gpu"] == sick:
            inside(f"systemd-run -q sh -c 'while migctl release {lease['id']}; do sleep 2; done'")

    def refusals() -> int:
        return int(json.loads(inside(f"{SIMCTL} show"))["faults"][0]["fired"])

    before = refusals()
    seconds = statistics.median(last_start(1, len(leases), f"migctl run 1g --gpu {healthy} --") for _ in range(runs))
    if refusals() - before < runs:
        raise SystemExit("too few destroys were refused during the measurement")
    return seconds


def probe(driver_root: Path, measure: str, *numbers: int) -> list[float]:
    """Runs a measure of lease_probe.py on a new host whose one GPU is a pool."""
    with booted(driver_root, "H100-80GB", {"opt/probe": Path(__file__).with_name("lease_probe.py")}):
        inside(f"{SIMCTL} caps && migctl apply all-on-demand")
        return list(json.loads(inside(f"python3 -IS /opt/probe {measure} {' '.join(map(str, numbers))}")))


def queue_cost(driver_root: Path, runs: int) -> QueueCost:
    return QueueCost(*probe(driver_root, "queue", FEW_WAITING, MANY_WAITING, 5 * runs, STANDING_SECONDS))


def usage_seconds(driver_root: Path, runs: int) -> list[float]:
    """Through migctl, and through D-Bus."""
    return probe(driver_root, "usage", USAGE_DAYS, LEASES_A_DAY, 5 * runs)
