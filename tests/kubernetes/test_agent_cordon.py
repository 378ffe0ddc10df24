"""Whose cordon it is, and the waits that end in lifting it."""

import signal
import subprocess
import time

import pytest

from cluster_node import CORDON, OWN_TAINT, PLUGIN, REQUEST, path_of
from control_plane import KUBELET_NODE
from testhost import BIN, PROJECT, eventually

OLD_DEVICES = {"nvidia.com/gpu": "2"}
NO_DEVICES = {"nvidia.com/gpu": "0"}
NEW_DEVICES = {"nvidia.com/gpu": "0", "nvidia.com/mig-3g.40gb": "4"}


def gpu_pod(node, name):
    """A pod that is bound to the node, and that no kubelet has admitted."""
    container = {"name": "main", "image": "none", "resources": {"limits": {"nvidia.com/gpu": 1}}}
    pod = {"metadata": {"name": name}, "spec": {"nodeName": node.name, "containers": [container]}}
    return node.plane.call("POST", "/api/v1/namespaces/default/pods", pod)


def test_an_administrators_drain_during_the_job_stays_through_the_next_change_too(node, machine):
    machine.start()
    machine.hold_next_change("all-3g.40gb")
    node.plane.kubectl("drain", node.name, "--ignore-daemonsets")
    machine.sim("release")
    node.await_reason("LayoutVerified")
    assert node.read()["spec"] == {"unschedulable": True}
    node.await_pod(PLUGIN)
    node.ask("all-7g.80gb")
    node.await_reason("LayoutVerified", "all-7g.80gb")
    assert node.read()["spec"] == {"unschedulable": True}
    assert CORDON not in node.read()["metadata"].get("annotations", {})


def test_a_taint_that_is_removed_during_the_job_comes_back(node, machine):
    machine.start()
    machine.hold_next_change("all-3g.40gb")
    node.plane.kubectl("taint", "node", node.name, OWN_TAINT["key"] + "-")
    eventually(lambda: node.taints() == [OWN_TAINT], "the agent taints the node again")
    machine.sim("release")
    node.await_success("all-3g.40gb")
    assert not any(it["spec"].get("unschedulable") for it in node.versions)


@pytest.mark.parametrize("taken_over", [False, True])
def test_an_earlier_releases_cordon_is_lifted_unless_it_was_taken_over(node, machine, taken_over):
    record = (PROJECT / "tests/fixtures/formats/v1/cordon-annotation.json").read_text()
    left = {"metadata": {"annotations": {CORDON: record}}, "spec": {"unschedulable": True}}
    node.plane.call("PATCH", f"{node.path}?fieldManager=mig-node-agent", left)
    if taken_over:
        node.plane.kubectl("uncordon", node.name)
        node.plane.kubectl("cordon", node.name)
    machine.start()
    eventually(lambda: CORDON not in node.read()["metadata"].get("annotations", {}), "the record goes")
    assert node.read()["spec"] == ({"unschedulable": True} if taken_over else {})


@pytest.mark.node(name=KUBELET_NODE)
def test_credentials_that_cannot_taint_cordon_the_node_and_lift_only_their_own_cordon(node, machine):
    machine.use_token(node.plane.kubelet_token)
    machine.start()
    machine.hold_next_change("all-3g.40gb")
    assert node.read()["spec"] == {"unschedulable": True}
    machine.sim("release")
    node.await_success("all-3g.40gb")
    node.plane.kubectl("cordon", node.name)
    node.ask("all-7g.80gb")
    node.await_reason("LayoutVerified", "all-7g.80gb")
    assert node.read()["spec"] == {"unschedulable": True}


def test_the_pause_waits_for_a_late_arrival_and_yields_to_it(node, machine):
    late = gpu_pod(node, "late")
    machine.start()
    node.ask("all-3g.40gb")
    node.await_reason("PausingClients")
    machine.await_polls(3)
    assert (node.is_cordoned(), node.pauses()) == (True, 0)
    node.plane.call("PATCH", path_of(late) + "/status", {"status": {"startTime": "2026-01-01T00:00:00Z"}})
    # With no socket to ask, a pod may hold any device of its resource.
    assert "MIGD_POD_RESOURCES_DIR" in node.await_reason("GpuBusy", "pod default/late")["message"]
    node.await_released()
    assert (node.pauses(), machine.count("changes")) == (0, 0)


def test_a_plugin_that_does_not_come_back_fails_the_request_until_it_does(node, machine):
    node.advertise(OLD_DEVICES)
    machine.start(MIGD_PLUGIN_TIMEOUT="1s", MIGD_CORDON_DELAY="100ms", MIGD_PLUGIN_SELECTOR="none")
    node.ask("all-3g.40gb")
    node.await_reason("DevicesNotAdvertised")
    node.await_released()
    node.run_as_kubelet(node.await_pod(PLUGIN))
    machine.await_polls(2)
    assert node.states() == ["pending", "failed"]
    node.advertise(NEW_DEVICES)
    node.await_success("all-3g.40gb")


def test_the_taint_goes_with_the_old_devices_and_success_waits_for_the_new(node, machine):
    node.advertise(OLD_DEVICES)
    settings = {"MIGD_CORDON_DELAY": "100ms", "MIGD_PLUGIN_SELECTOR": "none"}
    machine.start(**settings)
    node.ask("all-3g.40gb")
    node.await_reason("WaitingForPlugin")
    machine.await_polls(2)
    assert (node.taints(), node.pods(PLUGIN)) == ([OWN_TAINT], [])
    node.advertise(NO_DEVICES)
    node.await_pod(PLUGIN)
    machine.stop_agent(signal.SIGKILL)
    time.sleep(1)  # A pod's start is told in whole seconds, and this one must count as later than the change.
    node.run_as_kubelet(node.await_pod(PLUGIN))
    node.advertise(NEW_DEVICES)

    # The agent reads the Node and then the GPUs. Meanwhile kubelet posts a status from while the plugin was away.
    machine.sim("fault init pause")
    machine.start_agent(**settings)
    machine.sim("wait-paused 60")
    node.advertise(dict.fromkeys(NEW_DEVICES, "0"))
    machine.sim("release")
    machine.await_polls(2)
    assert node.states() == ["pending"] and node.is_cordoned()
    node.advertise(NEW_DEVICES)
    node.await_success("all-3g.40gb")


def test_a_drain_ends_with_its_timeout_or_with_the_agent(node, machine):
    machine.sim("busy 0 pid=4000123")
    machine.start(MIGD_DRAIN="evict")
    node.ask("all-3g.40gb")
    node.await_reason("Draining", "nothing is evicted, because another blocker")
    assert machine.stop_agent() == 0
    assert not node.is_cordoned()

    machine.start_agent(MIGD_DRAIN="wait", MIGD_DRAIN_TIMEOUT="100ms", MIGD_RETRY_INTERVAL="2s")
    node.await_reason("DrainTimedOut", "PID 4000123")
    assert not node.is_cordoned() and node.pauses() == 0


def test_uninstall_clears_the_node_of_a_dead_agent(node, machine):
    machine.start()
    machine.hold_next_change("all-3g.40gb")
    machine.stop_agent(signal.SIGKILL)
    # The node is dead, so its pod never goes. No DaemonSet lies in `default`, and the other tests keep theirs.
    pod = node.add_pod("agent")
    node.plane.call("PATCH", path_of(pod), {"metadata": {"labels": {"app.kubernetes.io/name": "mig-node-agent"}}})
    node.plane.call(
        "PATCH", f"{node.path}/status", {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
    )
    command = [BIN / "mig-node-agent", "uninstall", "--namespace", "default"]
    subprocess.run(command, env={"KUBECONFIG": node.plane.folder / "admin"}, check=True, timeout=60)
    node.await_released()
    assert (node.observed(), node.condition()) == ((None, None, None), {})
    assert node.labels() == node.history()[0] | {REQUEST: "all-3g.40gb"}
