#!/usr/bin/env python3
"""Measures what a settled agent costs, with its default settings. Usage: PYTHONPATH=tests measure_idle.py [SECONDS]"""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from cluster_node import REQUEST, Kubelets, Node, deploy
from control_plane import ControlPlane
from gpu_machine import Machine
from testhost import PROJECT

# How often kubelet reports an unchanged status.
HEARTBEAT_SECONDS = 300


def cpu_seconds(pid):
    return sum(int(it.read_text().split()[0]) for it in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def measure(node, machine, seconds):
    pid = machine.agent.pid
    cpu, asked, sessions = cpu_seconds(pid), len(node.plane.agent_requests(node.name)), machine.count("sessions")
    for start in range(0, seconds, HEARTBEAT_SECONDS):
        node.plane.call("PATCH", f"{node.path}/status", {"status": {"nodeInfo": {"osImage": f"heartbeat {start}"}}})
        time.sleep(min(HEARTBEAT_SECONDS, seconds - start))
    print(f"idle for {seconds} s")
    print(f"CPU: {(cpu_seconds(pid) - cpu) * 1000:.1f} ms")
    print("API requests:", dict(Counter(verb for verb, _ in node.plane.agent_requests(node.name)[asked:])))
    print("driver sessions:", machine.count("sessions") - sessions)
    print(*(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if "Rss" in line), sep="\n")


def main(seconds):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        subprocess.run([PROJECT / "tests/nvml-sim/install", folder / "sim"], check=True)
        plane = ControlPlane(folder)
        stack.callback(plane.stop)
        plane.start()
        deploy(plane)
        node = Node(plane, Kubelets(plane), "idle", {}, [])
        machine = Machine(node, folder / "node", folder / "sim")
        stack.callback(machine.close)
        machine.sim("init 8xA100-80GB")
        # The daemon's own drift check would otherwise be counted among the driver sessions.
        machine.configure(f'driver-root = "{machine.driver_root}"\n[drift]\ninterval = "0s"')
        machine.start(MIGD_RETRY_INTERVAL="10s")
        time.sleep(5)
        asked = len(plane.agent_requests(node.name))
        node.label({REQUEST: "all-1g.10gb"})
        node.await_success("all-1g.10gb")
        time.sleep(5)
        print("API requests for a change:", len(plane.agent_requests(node.name)) - asked)
        measure(node, machine, seconds)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 900)
