"""A node with no package, the Helm chart, and a device plugin that runs outside the GPU Operator."""

import json
import threading

import pytest

from cluster_node import PAUSED
from control_plane import CHART, NAMESPACE
from real_node import HALF, LAYOUTS, SMALL, THIRD, WHOLE, layout_file, resources_of
from testhost import eventually

OUTSIDE = {"namespace": "kube-system", "labels": {"app": "site-plugin"}, "selector": {}}


def install(plane, **values):
    usual = {"variant": "in-pod", "layouts": layout_file(), "pluginSelector": "app=site-plugin"}
    usual |= {"env": {"MIGD_RETRY_INTERVAL": "1s"}}
    (plane.folder / "values.json").write_text(json.dumps(usual | values))
    plane.helm("upgrade", "--install", "--create-namespace", "migd", CHART, "--values", "values.json")


@pytest.fixture(scope="module")
def shared_node(boot_node, plane):
    node = boot_node(package=False)
    install(plane, pluginSelector="")
    return node


@pytest.fixture
def served(node):
    """The node, with the plugin and an agent that knows it."""
    if not node.allocatable():
        node.add_plugin(**OUTSIDE)
    install(node.plane)
    return node


def test_with_no_plugin_nothing_waits_and_a_plugin_outside_the_operator_is_restarted(node):
    node.ask("halves")
    node.await_reason("LayoutVerified")
    assert not node.events("WaitingForPlugin") and not node.is_cordoned()

    node.add_plugin(**OUTSIDE)
    node.run("bystander", SMALL)
    changes = len(node.host.changes())
    node.ask("thirds")
    node.await_reason("UnknownPlugin", "MIGD_PLUGIN_SELECTOR")
    assert len(node.host.changes()) == changes
    install(node.plane)
    node.await_success("thirds")
    node.run("new", THIRD)


def test_migctl_reaches_the_daemon_in_the_pod(served):
    served.start_from("thirds")
    pod = served.agent_pod()["metadata"]["name"]
    assert "thirds" in served.plane.kubectl("-n", NAMESPACE, "exec", pod, "-c", "migd", "--", "migctl", "status")


def test_after_a_reboot_no_gpu_is_offered_before_a_late_agent_and_none_is_taken_from_a_pod(served):
    node = served
    node.start_from("thirds")
    # kubelet cannot start the agent's pod while this volume is a file.
    node.host.run("cd /var/lib/migd && mv etc etc.away && touch etc && sync")
    node.host.power_cut()
    node.boot()
    refusals = "journalctl -b -u kubelet --grep 'may not be offered'"
    eventually(lambda: node.host.run(refusals, check=False).returncode == 0, "kubelet may not offer the whole GPUs")
    node.submit("early", WHOLE)
    eventually(lambda: "Insufficient nvidia.com/gpu" in str(node.pod("early")["status"]), "the pod gets no GPU")
    assert node.is_ready(node.read())

    # kubelet gives a pod that names its node a device straight from the plugin, whatever the Node offers.
    node.run("direct", WHOLE, nodeName=node.name)
    node.host.run("cd /var/lib/migd && rm etc && mv etc.away etc")
    node.await_reason("GpuBusy", "pod default/direct")
    assert (node.state(), sorted(map(bool, node.host.instances()))) == ("pending", [False, True])
    assert "nodeName" not in node.pod("early")["spec"]

    # The saved layout comes back even with no request.
    node.ask(None)
    node.remove("direct")
    node.await_reason("LayoutVerified", "layout thirds")
    assert "nodeName" not in node.pod("early")["spec"]
    node.remove("early")
    assert node.allocatable() == resources_of(LAYOUTS["thirds"])


def test_the_variant_for_a_package_says_that_the_node_has_none(served):
    served.start_from("thirds")
    install(served.plane, variant="host")
    served.await_reason("DaemonUnreachable")
    assert served.state() == "pending"
    eventually(lambda: "503" in str(served.pod_events(NAMESPACE, "Unhealthy")), "the readiness probe fails")
    assert not served.is_ready(served.await_pod("mig-node-agent"))


def test_the_variant_for_a_driver_container_waits_for_it(served):
    install(served.plane, variant="driver-container")
    served.await_reason("WaitingForDriver")
    served.ask("halves")
    for path in "/var/lib/nvml-sim", "/usr":
        served.host.run(f"mkdir -p /run/nvidia/driver{path} && mount --bind {path} /run/nvidia/driver{path}")
    served.await_success("halves")
    served.run("new", HALF)


def test_uninstalling_during_a_job_leaves_nothing_paused_or_cordoned(served):
    node = served
    node.start_from("halves")
    node.hold_change("thirds")
    uninstall = threading.Thread(target=node.plane.helm, args=["uninstall", "migd"])
    uninstall.start()
    eventually(lambda: "deletionTimestamp" in node.await_pod("mig-node-agent")["metadata"], "the agent is told to stop")
    node.host.sim("release")
    uninstall.join()

    assert node.plane.helm("list", "--short") == ""
    assert not node.is_cordoned() and node.allocatable() == resources_of(LAYOUTS["thirds"])
    assert not [key for key, value in node.labels().items() if value == PAUSED or "migd" in key or "state" in key]
    assert node.condition() == {}
    kinds = "leases,clusterroles,clusterrolebindings,roles,serviceaccounts,validatingadmissionpolicies,jobs"
    assert "mig" not in node.plane.kubectl("-n", NAMESPACE, "get", kinds, "-o", "name").replace("migrat", "")
