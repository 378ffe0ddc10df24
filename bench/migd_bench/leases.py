"""How long a user waits for `migctl run`, on a host with real systemd and polkit."""

import json
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from .rig import DEADLINE_SECONDS
from .systemd_host import SIMCTL, booted, inside

SLOTS = 56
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
    driver_for_all: float
    all_at_once: float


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
        return Waits(delays["init"] + create, alone, beside_others, delays["init"] + SLOTS * create, all_at_once)
