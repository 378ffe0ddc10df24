"""The measurements that need no systemd."""

import json
import random
import statistics
import time
from collections import Counter
from dataclasses import dataclass

from .fewest import arrangements, fewest_destroys
from .rig import Contender, Counts, Migd

SEVEN = {"1g.10gb": 7}
FIVE_AND_ONE = {"1g.10gb": 5, "2g.20gb": 1}
CREATE_SEVEN = ",".join(["1g.10gb"] * 7)


@dataclass(frozen=True)
class Job:
    name: str
    setup: tuple[str, ...]
    target: Counts
    # The fewest changes that do it. Each create and destroy is of a GPU instance and its compute instance.
    creates: int = 0
    destroys: int = 0
    ampere_modes: int = 0
    hopper_modes: int = 0

    @property
    def fewest_changes(self) -> int:
        return 2 * (self.creates + self.destroys) + self.ampere_modes + self.hopper_modes

    def floor(self, delays: dict[str, float]) -> float:
        return (
            self.creates * (delays["create_gi"] + delays["create_ci"])
            + self.destroys * (delays["destroy_gi"] + delays["destroy_ci"])
            + self.ampere_modes * delays["set_mode"]
        )


FULL_H100 = ("init 8xH100-80GB", f"create all {CREATE_SEVEN}")
RESPLIT = Job("H100, 7 x 1g.10gb to 5 x 1g.10gb + 2g.20gb", FULL_H100, FIVE_AND_ONE, creates=8, destroys=16)
CHANGING_JOBS = [
    Job("H100, MIG off to 7 x 1g.10gb", ("init 8xH100-80GB",), SEVEN, creates=56, hopper_modes=8),
    RESPLIT,
    Job(
        "A100, 7 x 1g.10gb on seven GPUs, the eighth joins",
        ("init 8xA100-80GB", f"create 0,1,2,3,4,5,6 {CREATE_SEVEN}"),
        SEVEN,
        creates=7,
        ampere_modes=1,
    ),
]
NOTHING_TO_DO = Job("H100, nothing to do", FULL_H100, SEVEN)


@dataclass(frozen=True)
class Timing:
    seconds: float
    floor: float
    changes: int
    sessions: int


def time_job(contender: Contender, job: Job, runs: int) -> Timing:
    """The run of median wall time."""
    timings = []
    for _ in range(runs):
        with contender.on(*job.setup, "delays baseline") as tool:
            if job.fewest_changes == 0:
                # The first apply has the choice to save.
                tool.apply(job.target)
            before = tool.machine.show()
            seconds = tool.apply(job.target)
            after = tool.machine.show()["counters"]
            changes, sessions = (after[key] - before["counters"][key] for key in ("changes", "sessions"))
            timings.append(Timing(seconds, job.floor(before["host"]["delays"]), changes, sessions))
    return sorted(timings, key=lambda timing: timing.seconds)[runs // 2]


def count_destroys(contender: Contender, layouts: int) -> tuple[int, int]:
    """Instances destroyed, and the fewest possible, over a seeded series of layouts on one H100."""
    targets = arrangements("H100-80GB")
    fewest = 0
    with contender.on("init H100-80GB") as tool:
        for layout in random.Random(0).choices(sorted(targets), k=layouts):
            current = frozenset((it["profile"], it["start"]) for it in tool.machine.show()["gpus"][0]["instances"])
            fewest += fewest_destroys(current, targets[layout])
            tool.apply(Counter(layout))
        return tool.machine.show()["counters"]["destroys"], fewest


def own_cost(contender: Contender, gpus: int, runs: int) -> tuple[float, float]:
    """Seconds outside the driver's changes, and the daemon's peak MiB, from MIG off to seven instances a GPU."""
    seconds, memory = [], []
    for _ in range(runs):
        with contender.on(f"init {gpus}xH100-80GB") as tool:
            assert isinstance(tool, Migd)
            seconds.append(tool.apply(SEVEN) - tool.machine.seconds_in_changes())
            memory.append(tool.peak_mib())
    return statistics.median(seconds), statistics.median(memory)


def plan_filtered(contender: Contender, entries: int, runs: int) -> float:
    """Seconds to plan a layout whose entries each have a filter of their own. Only the last selects a GPU."""
    filters = [*(f"0x{0x1000 + number:04X}10DE" for number in range(entries - 1)), "H100"]
    layout = [{"device-filter": it, "devices": "all", "mig-enabled": True, "mig-devices": SEVEN} for it in filters]
    seconds = []
    with contender.on("init 8xH100-80GB") as tool:
        assert isinstance(tool, Migd)
        tool.file.write_text(json.dumps({"mig-configs": {"bench": layout}}, separators=(",", ":")))
        for _ in range(runs):
            started = time.monotonic()
            tool.migctl("plan", "-f", tool.file)
            seconds.append(time.monotonic() - started)
    return statistics.median(seconds)
