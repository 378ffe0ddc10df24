#!/usr/bin/env python3
"""Runs the real nvidia-mig-parted and migctl side by side on simulated GPUs, and prints where they differ.

Exits with 1 if a difference is not one of those that docs/guides/mig-parted.md explains.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SIM = Path(__file__).resolve().parent.parent / "tests/nvml-sim"
STATION = "3xA100-80GB,DGX-Display,A100-80GB"
MIXED = "2xA100-80GB,A30-24GB,T4-16GB,H100-80GB"
BOARDS = [
    "A100-40GB", "A100-80GB", "A30-24GB", "H100-80GB", "H100-PCIe-80GB", "H100-NVL-94GB", "H200-141GB", "GH200-96GB",
    "B200-180GB", "GB200-186GB", "RTX-PRO-6000-Blackwell-96GB",
]  # fmt: skip
HOSTS = [*BOARDS, "8xA100-40GB", "8xA100-80GB", STATION]

Result = subprocess.CompletedProcess[str]


@dataclass
class Side:
    """One tool, with a simulated machine of its own."""

    program: Path
    root: Path
    wrapper: list[Path]

    def run(self, *args: str | Path) -> Result:
        # A daemon on this machine's own bus must never get these requests.
        env = {"PATH": os.defpath, "MIGD_ROOT": str(self.root), "DBUS_SYSTEM_BUS_ADDRESS": "unix:path=no-bus"}
        command = [*self.wrapper, self.program, *args]
        return subprocess.run(command, env=env, cwd=self.root, capture_output=True, text=True, timeout=600)

    def simctl(self, *args: str) -> str:
        return subprocess.check_output([self.root / "usr/bin/simctl", *args], text=True)

    def state(self, placed: bool = False) -> list[Any]:
        """Each GPU's mode and instances, as the simulator itself reports them."""

        def instance(found: Any) -> tuple[str, int, list[int]]:
            return found["profile"], found["start"] if placed else 0, sorted(ci["sms"] for ci in found["compute"])

        gpus = json.loads(self.simctl("show"))["gpus"]
        return [(gpu["enabled"], sorted(map(instance, gpu["instances"]))) for gpu in gpus]


def meaning(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Null counts are empty counts, and a lone filter is a list of one."""
    filters = (entry.get("device-filter", []) for entry in entries)
    return [
        entry | {"mig-devices": entry["mig-devices"] or {}, "device-filter": [ids] if isinstance(ids, str) else ids}
        for entry, ids in zip(entries, filters, strict=True)
    ]


def sm_difference(theirs: list[Any], ours: list[Any]) -> str:
    """Explains two states that are equal but for migd's choice between two compute profiles of one name."""

    def shape(state: list[Any]) -> list[Any]:
        return [(enabled, [(name, start, len(sms)) for name, start, sms in found]) for enabled, found in state]

    def total(state: list[Any]) -> int:
        return sum(sum(sms) for _, found in state for _, _, sms in found)

    return "migd gives more SMs" if shape(theirs) == shape(ours) and total(theirs) < total(ours) else ""


class Comparison:
    def __init__(self, peer: Side, ours: Side) -> None:
        self.peer, self.ours = peer, ours
        self.tally: Counter[tuple[str, str]] = Counter()

    def note(self, kind: str, case: str, peer: object, ours: object, explained: str = "") -> None:
        verdict = "same" if peer == ours else explained or "DIFFERENT"
        self.tally[kind, verdict] += 1
        if verdict == "DIFFERENT":
            print(f"{kind}, {case}:\n  nvidia-mig-parted: {peer}\n  migctl:            {ours}", flush=True)

    def both(self, action: Callable[[Side], Any]) -> tuple[Any, Any]:
        return action(self.peer), action(self.ours)

    def reset(self, host: str) -> None:
        self.both(lambda side: side.simctl("init", host))

    def outcomes(self, *args: str | Path) -> tuple[Any, Any]:
        peer, ours = self.both(lambda side: side.run(*args))
        return (peer.returncode, peer.stdout), (ours.returncode, ours.stdout)

    def generated(self, host: str) -> None:
        self.reset(host)
        peer, ours = self.both(lambda side: json.loads(side.run("generate-config", "-o", "json").stdout)["mig-configs"])
        for name in sorted(peer | ours):
            explained = "only migd has all-1g" if name == "all-1g" else ""
            if meaning(peer.get(name, [])) == meaning(ours.get(name, [])):
                explained = "same meaning, other spelling"
            self.note("generate-config", f"{host} {name}", peer.get(name), ours.get(name), explained)

    def layout(self, file: Path, name: str, hosts: list[str]) -> None:
        """Applies a layout on the first host that migctl accepts it for."""
        choice = ("-f", file, "-c", name)
        host = hosts[0] if hosts else HOSTS[0]
        case = f"{file.name} {name} on {host}"
        self.reset(host)
        peer, ours = self.outcomes("apply", *choice)
        if not hosts:
            made_nothing = peer[0] == 0 and not any(instances for _, instances in self.peer.state())
            explained = "it reports success and makes nothing" if made_nothing else ""
            self.note("apply, fits no simulated board", case, peer, ours, explained)
        else:
            self.note("apply", case, peer, ours)
            states = self.both(Side.state)
            self.note("instances", case, *states, sm_difference(*states))
            self.note("assert", case, *self.outcomes("assert", *choice))
            self.formats(case, host)

    def formats(self, case: str, host: str) -> None:
        self.note("export", case, *self.outcomes("export"))
        self.both(lambda side: side.run("checkpoint", "-f", "saved.json"))
        states = self.both(lambda side: side.state(placed=True))
        self.reset(host)
        for writer, reader, state, kind in [
            (self.peer, self.ours, states[0], "its checkpoint, our restore"),
            (self.ours, self.peer, states[1], "our checkpoint, its restore"),
        ]:
            code = reader.run("restore", "-f", writer.root / "saved.json").returncode
            restored = reader.state(placed=True)
            explained = sm_difference(state, restored) if code == 0 and reader is self.ours else ""
            self.note(kind, case, (0, state), (code, restored), explained)

    def split_instances(self) -> None:
        self.reset(MIXED)
        for line in ("create 0,4 3g.40gb at=4 compute=[1,2]", "create 0 1g.10gb+me at=1", "create 2 2g.12gb at=2"):
            self.peer.simctl(*line.split())
            self.ours.simctl(*line.split())
        peer, ours = self.outcomes("export", "-o", "json")
        self.note("export -o json", "split instances", json.loads(peer[1]), json.loads(ours[1]))
        self.formats("split instances", MIXED)


def layouts(ours: Side, migctl: Path, folder: Path) -> Iterator[tuple[Path, str, list[str]]]:
    """Every layout of every file, with the hosts that it fits."""
    for file in sorted(folder.iterdir()):
        fits: dict[str, list[str]] = {}
        for host in HOSTS:
            ours.simctl("init", host)
            command: list[str | Path] = [migctl, "--direct", "--root", ours.root, "--json", "plan", "--all", "-f", file]
            for checked in json.loads(subprocess.run(command, capture_output=True, text=True).stdout)["layouts"]:
                is_whole = checked["plan"] and not checked["plan"]["warnings"]
                fits.setdefault(checked["layout"], []).extend([host] if is_whole else [])
        for name, hosts in fits.items():
            is_station = "station" in f"{file.name}{name}" and STATION in hosts
            yield file, name, [STATION] if is_station else hosts


def install(program: Path, root: Path, reads_sysfs: bool) -> Side:
    subprocess.run([SIM / "install", root], check=True)
    (root / "etc/migd").mkdir(parents=True)
    (root / "etc/migd/config.toml").write_text(f"driver-root = {json.dumps(str(root))}\n")
    (root / "nvidia-mig-parted").symlink_to(program)
    return Side(root / "nvidia-mig-parted", root, [SIM / "enter", root] if reads_sysfs else [])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the real nvidia-mig-parted")
    parser.add_argument("folder", type=Path, help="a folder of layout files")
    parser.add_argument("--migctl", type=Path, default=SIM.parent.parent / "target/debug/migctl")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        peer = install(args.peer.resolve(), Path(scratch, "peer"), reads_sysfs=True)
        ours = install(args.migctl.resolve(), Path(scratch, "ours"), reads_sysfs=False)
        comparison = Comparison(peer, ours)
        for host in [*BOARDS, MIXED]:
            comparison.generated(host)
        comparison.split_instances()
        for file, name, hosts in layouts(ours, args.migctl.resolve(), args.folder.resolve()):
            print(file.name, name, file=sys.stderr)
            comparison.layout(file, name, hosts)
    for (kind, verdict), count in sorted(comparison.tally.items()):
        print(f"{count:5}  {kind}: {verdict}")
    return int(any(verdict == "DIFFERENT" for _, verdict in comparison.tally))


if __name__ == "__main__":
    sys.exit(main())
