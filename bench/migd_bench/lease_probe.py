"""Runs as root inside the benchmark's host, and prints one measure of leases as JSON. It needs only Python itself."""

import ctypes
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

USERS = [f"user{number}" for number in range(8)]
# The daemon is at rest once it has used no CPU for this long.
REST_SECONDS = 0.15
DEADLINE_SECONDS = 240
DAY_USEC = 86_400_000_000
# As in src/lease/usage.rs and src/model/share.rs.
DETAILED_DAYS = 62
PARTS_OF_A_SLICE = 120
USAGE_USERS = 50


class Daemon:
    """The CPU time of the daemon's process, without the child that calls the driver."""

    def __init__(self) -> None:
        pid = int(subprocess.check_output(["systemctl", "show", "--value", "-p", "MainPID", "migd"]))
        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise SystemExit("migd is not running")
        self.clock = clock.value

    def seconds(self) -> float:
        return time.clock_gettime(self.clock)

    def seconds_at_rest(self) -> float:
        while True:
            before = self.seconds()
            time.sleep(REST_SECONDS)
            if self.seconds() == before:
                return before


class Queue:
    """Requests for the host's one GPU, by each user in turn. One of them holds it."""

    def __init__(self) -> None:
        self.users = itertools.cycle(USERS)
        self.runs: dict[int, subprocess.Popen[bytes]] = {}
        reader, self.starts = os.pipe()
        self.started = os.fdopen(reader)
        self.add()
        self.holder = int(self.started.readline())

    def add(self) -> None:
        command = ["migctl", "run", "7g", "--wait", "forever", "--", "sh", "-c", "echo $$; exec sleep infinity"]
        run = subprocess.Popen(command, user=next(self.users), stdout=self.starts, stderr=subprocess.DEVNULL)
        self.runs[run.pid] = run

    def fill(self, waiting: int) -> None:
        while len(self.runs) <= waiting:
            self.add()
        while len(json.loads(subprocess.check_output(["migctl", "leases", "--json"]))["waiting"]) < waiting:
            if any(run.poll() is not None for run in self.runs.values()):
                raise SystemExit("a request was refused")
            time.sleep(0.1)

    def hand_over(self) -> None:
        run = self.runs.pop(self.holder)
        run.kill()
        run.wait()
        self.holder = int(self.started.readline())

    def close(self) -> None:
        for run in self.runs.values():
            run.kill()


def queue(few: int, many: int, handovers: int, standing_seconds: int) -> list[float]:
    """The daemon's CPU seconds for a handover with `few` and with `many` waiting, and its share of a core meanwhile."""
    daemon, requests, figures = Daemon(), Queue(), []
    try:
        for waiting in (few, many):
            costs = []
            for _ in range(handovers):
                requests.fill(waiting)
                before = daemon.seconds_at_rest()
                requests.hand_over()
                costs.append(daemon.seconds_at_rest() - before)
            figures.append(statistics.median(costs))
        requests.fill(many)
        before = daemon.seconds_at_rest()
        time.sleep(standing_seconds)
        return [*figures, (daemon.seconds() - before) / standing_seconds]
    finally:
        requests.close()


def write_usage(days: int, leases: int) -> None:
    """Writes the files that this many leases of one slice and one hour leave on each of the days before today."""
    folder, today, hour = Path("/var/lib/migd/usage"), time.time_ns() // 1000 // DAY_USEC, DAY_USEC // 24
    folder.mkdir(exist_ok=True)

    def charge(lease: int, user: int, start: int, length: int, count: int) -> dict[str, int | str]:
        use = {"amount": count * PARTS_OF_A_SLICE * hour, "leases": count, "waited_usec": count * 60_000_000}
        return {"lease": lease, "user": f"user{user}", "from_usec": start, "to_usec": start + length, **use}

    for day in range(today - days, today):
        start = day * DAY_USEC
        files = {"summary.json": [charge(0, it, start, DAY_USEC, leases // USAGE_USERS) for it in range(USAGE_USERS)]}
        if day + DETAILED_DAYS >= today:
            starts = enumerate(start + number * (DAY_USEC - hour) // leases for number in range(leases))
            files["json"] = [charge(day * leases + it, it % USAGE_USERS, began, hour, 1) for it, began in starts]
        for ending, charges in files.items():
            (folder / f"{day}.{ending}").write_text(json.dumps({"version": 1, "charges": charges}))


def usage(days: int, leases: int, runs: int) -> list[float]:
    """The seconds that a user waits for the whole report, through migctl and through D-Bus."""
    write_usage(days, leases)
    call = "org.nvidia.Mig1 /org/nvidia/Mig1 org.nvidia.Mig1 Accounting tt 0 0"
    figures = []
    for command in (f"migctl usage --json --since {days + 1}d", f"busctl -j call {call}"):
        seconds = []
        for _ in range(runs):
            began = time.monotonic()
            output = subprocess.check_output(command.split(), user=USERS[0])
            seconds.append(time.monotonic() - began)
        report = json.loads(output)
        report = json.loads(report["data"][0]) if "data" in report else report
        if sum(user["leases"] for user in report["users"]) != days * leases:
            raise SystemExit(f"`{command}` does not count every lease: {report}")
        figures.append(statistics.median(seconds))
    return figures


if __name__ == "__main__":
    signal.alarm(DEADLINE_SECONDS)
    for name in USERS:
        subprocess.run(["useradd", name], check=True)
    numbers = map(int, sys.argv[2:])
    print(json.dumps(queue(*numbers) if sys.argv[1] == "queue" else usage(*numbers)))
