"""The clients' outage, on a disposable host with real systemd."""

import json
import statistics
from pathlib import Path
from typing import NamedTuple

from .measures import RESPLIT
from .rig import layout
from .systemd_host import SIMCTL, booted, inside

# Seconds that each stand-in takes to stop and to start. One after another, they would overshoot by far.
CLIENTS = {"kubelet": (0.4, 0.2), "slurmd": (0.2, 0.3), "nvidia-dcgm": (0.3, 0.1)}
UNIT = """[Service]
ExecStartPre=sleep {start}
ExecStart=sleep infinity
ExecStop=sleep {stop}

[Install]
WantedBy=multi-user.target
"""


class Stamps(NamedTuple):
    """When systemd began and finished stopping a unit, and began and finished starting it."""

    falling: float
    down: float
    rising: float
    up: float


def stamps(*units: str) -> list[Stamps]:
    keys = [f"{edge}TimestampMonotonic" for edge in ("ActiveExit", "InactiveEnter", "InactiveExit", "ActiveEnter")]
    blocks = inside(f"systemctl show -p {','.join(keys)} {' '.join(units)}").split("\n\n")
    shown = (dict(line.split("=", 1) for line in block.splitlines()) for block in blocks)
    return [Stamps(*(int(unit[key]) / 1e6 for key in keys)) for unit in shown]


def beyond_own(units: list[Stamps], changes: list[dict[str, float]]) -> float:
    """The units' outage, less the slowest stop, the driver's changes and the slowest start."""
    if not all(it.down <= changes[0]["started"] and changes[-1]["ended"] <= it.rising for it in units):
        raise SystemExit(f"a unit was not down for the whole change: {units}")
    outage = max(it.up for it in units) - min(it.falling for it in units)
    slowest_stop = max(it.down - it.falling for it in units)
    slowest_start = max(it.up - it.rising for it in units)
    return outage - slowest_stop - slowest_start - sum(it["ended"] - it["started"] for it in changes)


def measure() -> float:
    for line in (*RESPLIT.setup, "delays baseline"):
        inside(f"{SIMCTL} {line}")
    inside(f"systemctl reset-failed {' '.join(CLIENTS)} && migctl apply -f /opt/layout.json")
    return beyond_own(stamps(*CLIENTS), json.loads(inside(f"{SIMCTL} log")))


def excess(driver_root: Path, runs: int) -> float:
    """The median outage beyond the slowest stop, the driver's changes and the slowest start."""
    units = {
        f"etc/systemd/system/{name}.service": UNIT.format(stop=stop, start=start)
        for name, (stop, start) in CLIENTS.items()
    }
    with booted(driver_root, "8xH100-80GB", units | {"opt/layout.json": layout(RESPLIT.target)}):
        inside(f"systemctl enable --now {' '.join(CLIENTS)}")
        return statistics.median(measure() for _ in range(runs))
