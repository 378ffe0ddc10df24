"""What the node agent costs the API server and its node, with its default settings.

docs/reference/performance.md has the figures.

Usage, as root: PYTHONPATH=bench:tests:tests/kubernetes:tests/kubelet python -m migd_bench.agent [IDLE-SECONDS]
"""

import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import node_layer
from control_plane import CHART, ControlPlane
from real_node import RealNode
from testhost import Lab, Stage, eventually

LAYOUTS = ("all-1g.10gb", "all-3g.40gb", "all-2g.20gb")
# Longer than kubelet takes to report a change, so that the last request of one is counted.
QUIET_SECONDS = 15


def requests_since(node: RealNode, count: int) -> Counter[str]:
    """The agent's requests after the first `count`, by verb and resource."""
    kinds = ("leases", "events", "configmaps", "pods", "nodes")
    asked = node.plane.agent_requests(node.name)[count:]
    return Counter(f"{verb} {next(kind for kind in kinds if f'/{kind}' in address)}" for verb, address in asked)


def show(title: str, requests: Counter[str]) -> None:
    print(f"{title}: {requests.total()} requests: {dict(sorted(requests.items()))}", flush=True)


def measure_changes(node: RealNode, title: str) -> None:
    for layout in LAYOUTS:
        time.sleep(QUIET_SECONDS)
        before, began = requests_since(node, 0).total(), time.monotonic()
        node.change_to(layout)
        seconds = time.monotonic() - began
        time.sleep(QUIET_SECONDS)
        show(f"{title}, {layout}, {seconds:.1f} s", requests_since(node, before))


def measure_idle(node: RealNode, seconds: int) -> None:
    pid = node.pid_of(node.agent_pod())

    def cpu_seconds() -> float:
        return (
            sum(int(line.split()[0]) for line in node.host.out(f"cat /proc/{pid}/task/*/schedstat").splitlines()) / 1e9
        )

    def sessions() -> int:
        return int(node.host.machine()["counters"]["sessions"])

    cpu, asked, opened = cpu_seconds(), requests_since(node, 0).total(), sessions()
    time.sleep(seconds)
    show(f"idle for {seconds} s", requests_since(node, asked))
    print(f"CPU: {(cpu_seconds() - cpu) * 1000:.1f} ms; driver sessions: {sessions() - opened}")
    print(node.host.out(f"grep Rss /proc/{pid}/status"))


def main(idle_seconds: int) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        plane = ControlPlane(folder)
        stack.callback(plane.stop)
        plane.start(real_kubelet=True)
        stage = Stage(folder)
        host = stack.enter_context(Lab(stage))("8xH100", boot=False)
        # The daemon's own drift check would otherwise be counted among the driver sessions.
        host.configure('[drift]\ninterval = "0s"')
        node = RealNode(plane, host, node_layer.build(stage), folder, status_seconds=10)
        stack.callback(node.close)

        plane.helm("install", "--create-namespace", "migd", CHART, "--set", "rollout.maxChanging=0")
        node.add_plugin()
        eventually(node.condition, "the agent runs")
        measure_changes(node, "no limit")
        with node.new_agent():
            plane.helm("upgrade", "migd", CHART, "--set", "rollout.maxChanging=1")
        measure_changes(node, "with a limit")
        measure_idle(node, idle_seconds)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 900)
