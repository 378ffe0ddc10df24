"""A resize of one of 56 services, and what names cost a status and a plan, on a host with real systemd."""

import itertools
import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .outage import Stamps, beyond_own, stamps
from .rig import SIMULATOR
from .systemd_host import SIMCTL, booted, inside

GPUS, SLOTS, FEW = 8, 7, 5
SMALL, LARGE = "1g.10gb", "1g.20gb"
# A GPU and the start of an instance. Only the last instance of a full GPU has room to grow.
Place = tuple[int, int]
PLACES = list(itertools.product(range(GPUS), range(SLOTS)))
RESIZED = (0, SLOTS - 1)

# A service counts as started once it is on its instance. It reads its place from a file, since mig-parted moves them.
SERVE = f"""#!/bin/bash
read -r gpu start <"/run/places/$1"
exec {SIMCTL} run "$gpu" at="$start" -- sh -c 'systemd-notify --ready && exec sleep infinity'
"""
UNIT = """[Unit]
StartLimitIntervalSec=0

[Service]
Type=notify
NotifyAccess=all
ExecStart=bash /opt/serve %i
TimeoutStartSec=5min

[Install]
WantedBy=multi-user.target
"""
# Writes where each service belongs, as a site's hook would.
PLACE = f"""import json, pathlib, subprocess
for index, gpu in enumerate(json.loads(subprocess.check_output(["{SIMCTL}", "show"]))["gpus"]):
    for rank, instance in enumerate(sorted(gpu["instances"], key=lambda it: (it["profile"], it["start"]))):
        pathlib.Path(f"/run/places/m{{index}}x{{rank}}").write_text(f"{{index}} {{instance['start']}}\\n")
"""
# Prints when each of $1 runs of a command began and ended.
TIMER = """#!/bin/bash -e
for ((n = 0; n < $1; n++)); do began=$EPOCHREALTIME; "${@:2}" >/dev/null; echo "$began $EPOCHREALTIME"; done
"""


@dataclass(frozen=True)
class Resize:
    """The times are in seconds, and are those of the resized service."""

    restarted: int
    outage: float
    excess: float


@dataclass(frozen=True)
class Queries:
    """The seconds of one migctl command."""

    status: float
    plan: float


@dataclass(frozen=True)
class Figures:
    resizes: list[Resize]
    few: Queries
    many: Queries
    unnamed: Queries


def name(place: Place) -> str:
    return f"m{place[0]}x{place[1]}"


def unit(place: Place) -> str:
    return f"model@{name(place)}.service"


def document(entries: list[dict[str, Any]]) -> str:
    return json.dumps({"version": "v1", "mig-configs": {"bench": [it | {"mig-enabled": True} for it in entries]}})


def named_layout(services: int) -> str:
    """All 56 instances, of which the first few have a name and a service."""

    def instance(place: Place) -> dict[str, Any]:
        binding = {"name": name(place), "units": [unit(place)]} if place in PLACES[:services] else {}
        return {"profile": SMALL, "start": place[1], **binding}

    slots = range(SLOTS)
    return document([{"devices": [gpu], "mig-instances": [instance((gpu, n)) for n in slots]} for gpu in range(GPUS)])


def peer_layout(profile: str) -> str:
    counts = {SMALL: SLOTS} if profile == SMALL else {SMALL: SLOTS - 1, profile: 1}
    rest = {"devices": list(range(1, GPUS)), "mig-devices": {SMALL: SLOTS}}
    return document([{"devices": [0], "mig-devices": counts}, rest])


def peer_hooks() -> str:
    """A hook is not told what changes, so it stops every service."""

    def hook(line: str) -> list[dict[str, Any]]:
        # The peer has a /proc of its own, which systemctl would take for a chroot.
        variables = {"PATH": "/usr/bin:/bin", "SYSTEMD_OFFLINE": "0", "SYSTEMD_IGNORE_CHROOT": "1"}
        return [{"command": "/bin/sh", "args": ["-ec", line], "envs": variables}]

    units = " ".join(map(unit, PLACES))
    hooks = {
        "pre-apply-config": hook(f"systemctl stop {units}"),
        "apply-exit": hook(f"python3 /opt/place.py; systemctl start {units}"),
    }
    return json.dumps({"version": "v1", "hooks": hooks})


def all_stamps() -> dict[Place, Stamps]:
    """Ends the benchmark unless every service runs."""
    units = [unit(place) for place in PLACES]
    if set(inside(f"systemctl is-active {' '.join(units)}").split()) != {"active"}:
        raise SystemExit("a service is down")
    return dict(zip(PLACES, stamps(*units), strict=True))


def resize(command: Callable[[str], str], profile: str) -> Resize:
    before, earlier = all_stamps(), len(json.loads(inside(f"{SIMCTL} log")))
    inside(command(profile))
    after = all_stamps()
    held = sorted(it["profile"] for it in json.loads(inside(f"{SIMCTL} show"))["gpus"][0]["instances"])
    if held != [SMALL] * (SLOTS - 1) + [profile]:
        raise SystemExit(f"a resize to {profile} left {held} on GPU 0")
    own = after[RESIZED]
    changes = json.loads(inside(f"{SIMCTL} log"))[earlier:]
    return Resize(sum(before[it] != after[it] for it in PLACES), own.up - own.falling, beyond_own([own], changes))


def median_resize(command: Callable[[str], str], runs: int) -> Resize:
    """Resizes there and back. The count is the highest of any run."""
    inside(f"{SIMCTL} delays baseline")
    done = [resize(command, profile) for _ in range(runs) for profile in (LARGE, SMALL)]
    outage, excess = statistics.median(it.outage for it in done), statistics.median(it.excess for it in done)
    return Resize(max(it.restarted for it in done), outage, excess)


def queries(services: int, runs: int) -> Queries:
    def seconds(command: str) -> float:
        spans = (line.split() for line in inside(f"bash /opt/timer {runs} migctl {command}").splitlines())
        return statistics.median(float(ended) - float(began) for began, ended in spans)

    file = f"/opt/named-{services}.json"
    if services:
        inside(f"systemctl enable {' '.join(map(unit, PLACES[:services]))}")
    inside(f"migctl apply -f {file} && migctl wait --serving && python3 /opt/place.py")
    return Queries(seconds("status"), seconds(f"plan -f {file}"))


def figures(driver_root: Path, peer: Path | None, runs: int) -> Figures:
    files: dict[str, str | Path] = {
        "etc/systemd/system/model@.service": UNIT,
        "opt/serve": SERVE,
        "opt/place.py": PLACE,
        "opt/timer": TIMER,
        **{f"opt/named-{count}.json": named_layout(count) for count in (0, FEW, len(PLACES))},
    }
    if peer:
        files |= {"opt/peer": peer, "opt/enter": SIMULATOR / "enter", "opt/hooks.json": peer_hooks()}
        files |= {f"opt/{profile}.json": peer_layout(profile) for profile in (SMALL, LARGE)}
    with booted(driver_root, f"{GPUS}xH100-80GB", files):
        inside(f"mkdir /run/places && {SIMCTL} caps")
        unnamed, few, many = (queries(count, 5 * runs) for count in (0, FEW, len(PLACES)))
        resizes = [median_resize(lambda profile: f"migctl resize {name(RESIZED)} {profile}", runs)]
        if peer:
            inside("migctl forget && systemctl stop migd")
            apply = "/opt/enter /opt/nvml-sim /opt/peer apply -k /opt/hooks.json -f"
            resizes.append(median_resize(lambda profile: f"{apply} /opt/{profile}.json", runs))
        return Figures(resizes, few, many, unnamed)
