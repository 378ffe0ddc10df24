"""A simulated host, and the two tools that can partition it."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", PROJECT / "target"))
RELEASE = (TARGET / "release").resolve()
BIN = Path(os.environ.get("MIGD_BIN") or RELEASE).resolve()
SIMULATOR = PROJECT / "tests/nvml-sim"
DEADLINE_SECONDS = 300

Counts = dict[str, int]


def run(*command: str | Path, env: dict[str, str] | None = None, timeout: float = DEADLINE_SECONDS) -> str:
    done = subprocess.run(command, check=False, cwd=PROJECT, env=env, capture_output=True, text=True, timeout=timeout)
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(map(str, command))} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def layout(counts: Counts) -> str:
    entry = {"devices": "all", "mig-enabled": True, "mig-devices": counts}
    return json.dumps({"version": "v1", "mig-configs": {"bench": [entry]}})


class Machine:
    """Simulated GPUs behind the library in `driver_root`."""

    def __init__(self, driver_root: Path, state: Path) -> None:
        self.driver_root = driver_root
        self.env = os.environ | {"MIGD_SIM_STATE": str(state)}

    def simctl(self, line: str) -> str:
        return run(self.driver_root / "usr/bin/simctl", *line.split(), env=self.env)

    def show(self) -> Any:
        return json.loads(self.simctl("show"))

    def seconds_in_changes(self) -> float:
        return float(sum(change["ended"] - change["started"] for change in json.loads(self.simctl("log"))))


class Tool:
    """Applies a layout file to a machine."""

    def __init__(self, machine: Machine, folder: Path) -> None:
        self.machine = machine
        self.file = folder / "layout.json"

    def timed_apply(self) -> float:
        raise NotImplementedError

    def apply(self, counts: Counts) -> float:
        """Gives the wall time, once the machine is seen to hold the layout."""
        self.file.write_text(layout(counts))
        seconds = self.timed_apply()
        wanted = sorted(name for name, count in counts.items() for _ in range(count))
        for gpu in self.machine.show()["gpus"]:
            found = sorted(instance["profile"] for instance in gpu["instances"] for _ in instance["compute"])
            if found != wanted:
                raise SystemExit(f"{type(self).__name__} left {found} on {gpu['address']}, not {wanted}")
        return seconds


class Migd(Tool):
    def __init__(self, machine: Machine, folder: Path, pid: int) -> None:
        super().__init__(machine, folder)
        self.socket = folder / "run/migd/migd.sock"
        self.pid = pid

    def migctl(self, *arguments: str | Path) -> None:
        run(BIN / "migctl", "--address", self.socket, *arguments)

    def timed_apply(self) -> float:
        started = time.monotonic()
        self.migctl("apply", "-f", self.file)
        return time.monotonic() - started

    def peak_mib(self) -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) / 1024


class Peer(Tool):
    # Timed inside the namespace, so that setting that up is not held against the peer.
    TIMER = 'started=$EPOCHREALTIME; "$@" >&2 && echo "$started $EPOCHREALTIME"'

    def __init__(self, machine: Machine, folder: Path, program: Path) -> None:
        super().__init__(machine, folder)
        self.program = program

    def timed_apply(self) -> float:
        enter = (SIMULATOR / "enter", self.machine.driver_root, "bash", "-c", self.TIMER, "timer")
        times = run(*enter, self.program, "apply", "-f", self.file, env=self.machine.env | {"LC_ALL": "C"})
        started, ended = map(float, times.split())
        return ended - started


@contextlib.contextmanager
def daemon(machine: Machine, folder: Path) -> Iterator[Migd]:
    (folder / "etc/migd").mkdir(parents=True)
    (folder / "etc/migd/config.toml").write_text(f"driver-root = {json.dumps(str(machine.driver_root))}\n")
    command: list[str | Path] = [BIN / "migd", "--platform", "container", "--root", folder]
    log = folder / "migd.log"
    with log.open("w") as output, subprocess.Popen(command, env=machine.env, stdout=output, stderr=output) as process:
        try:
            tool = Migd(machine, folder, process.pid)
            deadline = time.monotonic() + DEADLINE_SECONDS
            while not tool.socket.exists():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"migd did not start:\n{log.read_text()}")
                time.sleep(0.01)
            tool.migctl("wait")
            yield tool
        finally:
            process.kill()


class Contender:
    """Sets one tool up afresh: migd's daemon, or the `peer` program."""

    def __init__(self, driver_root: Path, peer: Path | None = None) -> None:
        self.driver_root = driver_root
        self.peer = peer

    @contextlib.contextmanager
    def on(self, *setup: str) -> Iterator[Tool]:
        """`setup` is simctl commands."""
        # migd's files are synced to a real disk. The simulator's stand for hardware, and stay in memory.
        with tempfile.TemporaryDirectory(dir="/var/tmp") as disk, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
            machine = Machine(self.driver_root, Path(memory, "state.json"))
            for line in setup:
                machine.simctl(line)
            if self.peer:
                yield Peer(machine, Path(disk), self.peer)
            else:
                with daemon(machine, Path(disk)) as tool:
                    yield tool
