"""The clients' outage, on a disposable host with real systemd."""

import json
import statistics
from pathlib import Path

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


def stamps(unit: str) -> list[float]:
    """When systemd began and finished stopping the unit, and began and finished starting it."""
    shown = dict(line.split("=", 1) for line in inside(f"systemctl show {unit}").splitlines())
    edges = ("ActiveExit", "InactiveEnter", "InactiveExit", "ActiveEnter")
    return [int(shown[f"{edge}TimestampMonotonic"]) / 1e6 for edge in edges]


def measure() -> float:
    for line in (*RESPLIT.setup, "delays baseline"):
        inside(f"{SIMCTL} {line}")
    inside(f"systemctl reset-failed {' '.join(CLIENTS)} && migctl apply -f /opt/layout.json")
    changes = json.loads(inside(f"{SIMCTL} log"))
    units = [stamps(name) for name in CLIENTS]
    if not all(down <= changes[0]["started"] and changes[-1]["ended"] <= rising for _, down, rising, _ in units):
        raise SystemExit(f"a client was not down for the whole change: {units}")
    outage = max(up for *_, up in units) - min(falling for falling, *_ in units)
    slowest_stop = max(down - falling for falling, down, _, _ in units)
    slowest_start = max(up - rising for _, _, rising, up in units)
    return outage - slowest_stop - slowest_start - float(sum(it["ended"] - it["started"] for it in changes))


def excess(driver_root: Path, runs: int) -> float:
    """The median outage beyond the slowest stop, the driver's changes and the slowest start."""
    units = {
        f"etc/systemd/system/{name}.service": UNIT.format(stop=stop, start=start)
        for name, (stop, start) in CLIENTS.items()
    }
    with booted(driver_root, "8xH100-80GB", units | {"opt/layout.json": layout(RESPLIT.target)}):
        inside(f"systemctl enable --now {' '.join(CLIENTS)}")
        return statistics.median(measure() for _ in range(runs))
