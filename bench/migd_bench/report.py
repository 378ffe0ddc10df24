"""Builds, measures and prints the tables of docs/reference/performance.md."""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from . import leases, outage, readers, services, slurm_jobs
from .measures import CHANGING_JOBS, NOTHING_TO_DO, Timing, count_destroys, own_cost, plan_filtered, time_job
from .rig import BIN, RELEASE, SIMULATOR, Contender, run

BUILD_SECONDS = 3600
RANDOM_LAYOUTS = 80
FILTERED_ENTRIES = 10_000
# A measure, its target, then a figure for each tool that has one.
Row = list[str]


def progress(text: str) -> None:
    print(f"bench: {text}", file=sys.stderr)


def span(values: Sequence[float], digits: int) -> str:
    low, high = (f"{value:.{digits}f}" for value in (min(values), max(values)))
    return low if low == high else f"{low} to {high}"


def table(heading: Row, rows: list[Row]) -> str:
    lines = ["| " + " | ".join(row + [""] * (len(heading) - len(row))) + " |" for row in [heading, *rows]]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def cargo_bench(name: str) -> str:
    return run("cargo", "bench", "--locked", "--bench", name, timeout=BUILD_SECONDS)


class Bench:
    def __init__(self, driver_root: Path, peer: Path | None, runs: int) -> None:
        self.driver_root = driver_root
        self.peer = peer
        self.runs = runs
        self.migd = Contender(driver_root)
        self.tools = {"migd": self.migd} | ({"mig-parted": Contender(driver_root, peer)} if peer else {})
        self.job_rows: list[Row] = []
        self.own_tables: list[str] = []

    def jobs(self) -> list[Row]:
        timings = [[time_job(tool, job, self.runs) for job in CHANGING_JOBS] for tool in self.tools.values()]
        for job, *results in zip(CHANGING_JOBS, *timings, strict=True):
            self.add_job(job.name, job.fewest_changes, results)
        return [
            [
                "Wall time over the floor",
                "at most 1.05",
                *(span([t.seconds / t.floor for t in ts], 3) for ts in timings),
            ],
            ["NVML sessions a job", "1", *(span([t.sessions for t in ts], 0) for ts in timings)],
        ]

    def idle(self) -> list[Row]:
        results = [time_job(tool, NOTHING_TO_DO, 5 * self.runs) for tool in self.tools.values()]
        self.add_job(NOTHING_TO_DO.name, 0, results)
        figures = [f"{result.seconds * 1000:.0f} ms" for result in results]
        if len(results) > 1:
            figures[0] += f" ({results[0].seconds / results[1].seconds:.2f})"
        return [["Nothing to do, 8 GPUs", "at most 0.10 of mig-parted's", *figures]]

    def add_job(self, name: str, fewest: int, results: Sequence[Timing]) -> None:
        figures = (f"{result.seconds:.3f} s, {result.changes}, {result.sessions}" for result in results)
        self.job_rows.append([name, f"{results[0].floor:.3f} s, {fewest}", *figures])

    def destroys(self) -> list[Row]:
        counts = (count_destroys(tool, RANDOM_LAYOUTS) for tool in self.tools.values())
        figures = (f"{made / fewest:.2f} ({made} of {fewest})" for made, fewest in counts)
        return [["Instances destroyed over the fewest possible", "1", *figures]]

    def outage(self) -> list[Row]:
        seconds = outage.excess(self.driver_root, 3 * self.runs)
        name = "Client outage beyond the slowest stop, the changes and the slowest start"
        return [[name, "at most 100 ms", f"{seconds * 1000:.0f} ms"]]

    def services(self) -> list[Row]:
        found = services.figures(self.driver_root, self.peer, self.runs)
        hosts = (found.unnamed, found.few, found.many)
        planning = found.many.plan - found.many.status
        return [
            ["Services that a resize restarts, of 56", "1", *(str(it.restarted) for it in found.resizes)],
            ["The resized service's outage", "", *(f"{it.outage * 1000:.0f} ms" for it in found.resizes)],
            [
                "The same beyond its own stop, the driver's changes and its own start",
                "at most 100 ms",
                *(f"{it.excess * 1000:.0f} ms" for it in found.resizes),
            ],
            ["`migctl status` with 0, 5 and 56 services", "", ", ".join(f"{it.status * 1000:.0f} ms" for it in hosts)],
            ["`migctl plan` with 0, 5 and 56 services", "", ", ".join(f"{it.plan * 1000:.0f} ms" for it in hosts)],
            ["The plan's time beyond the status's, with 56", "at most 10 ms", f"{planning * 1000:.0f} ms"],
        ]

    def planner(self) -> list[Row]:
        output = cargo_bench("planner")
        worst = max(map(int, re.findall(r"(\d+) µs", output)))
        return [["Planning or refusing one GPU, worst case", "at most 1 ms", f"{worst / 1000:.2f} ms"]]

    def scale(self) -> list[Row]:
        (time_8, memory_8), (time_80, memory_80) = (own_cost(self.migd, gpus, 3 * self.runs) for gpus in (8, 80))
        time = f"{time_80 / time_8:.1f} ({time_80 * 1000:.0f} and {time_8 * 1000:.0f} ms)"
        memory = f"{memory_80 / memory_8:.1f} ({memory_80:.1f} and {memory_8:.1f} MiB)"
        return [
            ["80 GPUs against 8, own time", "at most 10", time],
            ["80 GPUs against 8, memory", "at most 10", memory],
        ]

    def filters(self) -> list[Row]:
        seconds = plan_filtered(self.migd, FILTERED_ENTRIES, self.runs)
        return [[f"Planning {FILTERED_ENTRIES:,} filtered entries", "at most 1 s", f"{seconds:.2f} s"]]

    def readers(self) -> list[Row]:
        cost = readers.cost(self.driver_root, self.runs)
        progress(f"{cost.answered} calls were answered, and {cost.refused} refused")
        quiet, crowded = cost.quiet_seconds, cost.crowded_seconds
        time = f"{crowded / quiet:.2f} ({crowded:.2f} and {quiet:.2f} s)"
        return [
            ["A job beside 200 readers with 1 MiB documents, against none", "at most 1.10", time],
            ["The daemon's peak memory meanwhile", "under 64 MiB", f"{cost.peak_mib:.0f} MiB"],
        ]

    def leases(self) -> list[Row]:
        return self.lease_starts() + self.lease_queue() + self.lease_usage()

    def lease_starts(self) -> list[Row]:
        waits = leases.waits(self.driver_root, self.runs)
        starts = (waits.alone, waits.beside_others, waits.beside_refusals)
        alone, beside, refused = (f"{(it - waits.driver_for_one) * 1000:.0f} ms" for it in starts)
        ratio = waits.all_at_once / waits.driver_for_all
        return [
            ["`migctl run` to its command's start, beyond the driver's time", "at most 15 ms", alone],
            ["The same beside 55 other leases", "at most 15 ms", beside],
            ["The same while another GPU refuses seven destroys", "no longer", refused],
            ["56 requests at once, over the driver's time", "at most 1.05", f"{ratio:.3f} ({waits.all_at_once:.2f} s)"],
        ]

    def lease_queue(self) -> list[Row]:
        cost = leases.queue_cost(self.driver_root, self.runs)
        few, many = leases.FEW_WAITING, leases.MANY_WAITING
        ratio = f"{cost.with_many / cost.with_few:.2f} ({cost.with_many * 1000:.1f} and {cost.with_few * 1000:.1f} ms)"
        return [
            [f"The daemon's CPU for a handover with {many:,} waiting, against {few}", "at most 2", ratio],
            [f"The daemon's CPU while {many:,} wait", "none", f"{cost.standing:.3%} of a core"],
        ]

    def lease_usage(self) -> list[Row]:
        by_migctl, by_bus = (f"{it * 1000:.0f} ms" for it in leases.usage_seconds(self.driver_root, self.runs))
        name = f"`migctl usage` over {leases.USAGE_DAYS} days of {leases.LEASES_A_DAY:,} leases a day"
        return [[name, "at most 200 ms", by_migctl], ["The same through D-Bus", "at most 200 ms", by_bus]]

    def slurm(self) -> list[Row]:
        cost = slurm_jobs.cost(self.driver_root, self.runs)
        added = (cost.with_hooks - cost.with_empty_hooks - cost.driver) * 1000
        time = f"{added:.0f} ms ({cost.with_hooks * 1000:.0f} and {cost.with_empty_hooks * 1000:.0f} ms)"
        calls, requests = (", ".join(map(str, counts)) for counts in (cost.calls, cost.requests))
        return [
            ["A Slurm job's start against empty hooks, beyond the driver's time", "at most 100 ms", time],
            ["Slurm commands that the prolog, the task prolog and the epilog run", "at most 1 each", calls],
            ["The requests that those send to the controller", "", requests],
        ]

    def placement(self) -> list[Row]:
        self.own_tables.append(cargo_bench("placement"))
        return []

    def queue(self) -> list[Row]:
        self.own_tables.append(cargo_bench("queue"))
        return []

    def memory(self) -> list[Row]:
        return [
            ["Resident memory at rest, 56 instances", "at most 12 MiB", f"{readers.idle_mib(self.driver_root):.1f} MiB"]
        ]


PARTS: dict[str, Callable[[Bench], list[Row]]] = {
    part.__name__: part
    for part in (
        Bench.jobs,
        Bench.destroys,
        Bench.idle,
        Bench.outage,
        Bench.services,
        Bench.planner,
        Bench.filters,
        Bench.scale,
        Bench.readers,
        Bench.memory,
        Bench.leases,
        Bench.slurm,
        Bench.placement,
        Bench.queue,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(
        epilog="PEER=path/to/nvidia-mig-parted measures that too, on the same library. "
        "MIGD_BIN=target/debug tries the benchmark itself out on other binaries."
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--runs", type=int, default=3, help="runs of each long job; short ones get more (default: 3)")
    parser.add_argument("--no-build", action="store_true", help="use the release binaries that are there")
    arguments = parser.parse_args()
    peer = Path(os.environ["PEER"]).resolve() if os.environ.get("PEER") else None
    if set(arguments.parts) - set(PARTS) or arguments.runs < 1:
        parser.error(f"the parts are {', '.join(PARTS)}, and --runs is at least 1")
    if peer and not (peer.is_file() and os.access(peer, os.X_OK)):
        parser.error(f"PEER is {peer}, which is not a program")

    progress("building")
    if BIN == RELEASE and not arguments.no_build:
        run("cargo", "build", "--release", "--locked", timeout=BUILD_SECONDS)
    with tempfile.TemporaryDirectory() as driver_root:
        run(SIMULATOR / "install", *(["--release"] if BIN == RELEASE else []), driver_root, timeout=BUILD_SECONDS)
        bench = Bench(Path(driver_root), peer, arguments.runs)
        rows = []
        for part in arguments.parts or PARTS:
            progress(part)
            rows += PARTS[part](bench)

    print(table(["Measure", "Target", *bench.tools], rows))
    if bench.job_rows:
        heading = [
            "Job on 8 GPUs",
            "Floor: time, changes",
            *(f"{tool}: time, changes, sessions" for tool in bench.tools),
        ]
        print("\n" + table(heading, bench.job_rows))
    for text in bench.own_tables:
        print("\n" + text, end="")
    print(f"\n{os.cpu_count()} cores; load average {os.getloadavg()[1]:.1f} over the last five minutes.")
    return 0
