"""A kill, a reboot or a power cut at each step of a change."""

import itertools
import os

import pytest

from cluster import LARGE, SMALL, on
from testhost import eventually

# Stands before the real command on the PATH. Each call that changes something is two steps, one on either side of it.
WRAPPER = """#!/bin/sh
step() {
    echo "$1 $command" >>/run/steps
    [ "$(wc -l </run/steps)" != "$(cat /run/stop-at)" ] || { : >/run/stopped; sleep 1d; }
}
command="${0##*/} $*"
case "$command" in
"scontrol update"* | "scontrol delete"* | "scontrol reconfigure") [ -e /run/stop-at ] ;;
"systemctl stop"* | "systemctl restart"*) [ -e /run/stop-at ] ;;
*) false ;;
esac && grep -q migd-slurm /proc/self/cgroup || exec "/usr/bin/${0##*/}" "$@"
step before
"/usr/bin/${0##*/}" "$@" || exit
step after
"""
# The steps of a run that is not of every case: after the drain, and with slurmd stopped and Slurm half told.
SOME_STEPS = {"kill": ["driver", 2, 6], "reboot": [6], "power-cut": ["driver"]}


def interrupt(node, how):
    host = node.host
    if how == "kill":
        host.run("rm -f /run/stop-at; systemctl kill --signal=KILL migd.service 'migd-slurm*.service'", check=False)
    elif how == "reboot":
        # The shutdown lets a paused driver call go on, as a real one would.
        old = host.boot_id()
        host.run(f"systemctl reboot; {host.simctl} release", check=False)
        host.wait_boot(old, finished=False)
    else:
        host.power_cut()
        host.boot(wait=False)


def settle(node):
    def is_settled():
        assert not node.is_false()
        if node.kind == "remote" and "set Gres=" in node.reason():
            node.do_as_told()
            eventually(lambda: "set Gres=" not in node.reason(), "the node has heard of it")
        status = node.host.migctl("status", code=None)
        return status.get("state") == "ready" and status["job"] is None and node.in_service()

    eventually(is_settled, "the node is back in service")
    node.await_rest()
    assert node.offered() == node.existing()


def interrupt_at(node, step, how):
    """Returns False if a change has no such step."""
    host = node.host
    layout = LARGE if "1g.10gb" in node.existing() else SMALL
    host.run(f"rm -f /run/steps /run/stopped; echo {step} >/run/stop-at")
    if step == "driver":
        host.sim("fault create-gi pause nth=2")
    apply = host.spawn(f"migctl apply {layout}")
    if step == "driver":
        host.sim("wait-paused 120")
    else:
        eventually(lambda: host.exists("/run/stopped") or apply.poll() is not None, f"step {step} is reached")
    was_reached = step == "driver" or host.exists("/run/stopped")
    if was_reached:
        print(f"{how} at step {step}:", host.out("tail -n 1 /run/steps", check=False))
        assert not node.is_false()
        interrupt(node, how)
    host.run("rm -f /run/stop-at")
    settle(node)
    return was_reached


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("how", SOME_STEPS)
@on(["local", "dynamic", "remote"], always=["22.05-dynamic", "24.11-local"])
def test_no_interruption_leaves_the_node_in_service_with_wrong_gres(slurm, version, kind, how):
    node = slurm(version, kind)
    for command in ("scontrol", "systemctl"):
        node.host.write(f"/usr/local/bin/{command}", WRAPPER, mode=0o755)
    if os.environ.get("MIGD_EVERY_CASE"):
        steps = itertools.chain(["driver"], itertools.count(1))
        assert len(list(itertools.takewhile(lambda step: interrupt_at(node, step, how), steps))) > 6
    else:
        assert all(interrupt_at(node, step, how) for step in SOME_STEPS[how])
    assert node.srun(next(iter(node.existing())))
