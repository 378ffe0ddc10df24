"""Waiting for the pods in the way, and evicting them: the cordon and the budgets stay the administrator's."""

import functools
import signal

import pytest

from cluster_node import OWN_TAINT, PLUGIN, path_of
from control_plane import KUBELET_NODE
from gpu_machine import OWN_PIDS
from testhost import eventually

BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"


def guard(node, pod):
    """Gives a running pod a budget that allows no disruption, and returns the budget's path."""
    ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    node.plane.call("PATCH", path_of(pod) + "/status", {"status": ready})
    spec = {"minAvailable": 1, "selector": {"matchLabels": pod["metadata"]["labels"]}}
    node.plane.call("POST", BUDGETS, {"metadata": {"name": node.name}, "spec": spec})
    path = f"{BUDGETS}/{node.name}"
    eventually(lambda: node.plane.call("GET", path)["status"]["currentHealthy"] == 1, "the budget counts the pod")
    return path


def test_a_node_that_an_administrator_drains_during_the_wait_stays_closed(node, machine):
    machine.run_on_gpu(node.add_pod("holder", is_managed=True), "0")
    machine.start(MIGD_DRAIN="wait")
    node.ask("all-3g.40gb")
    node.await_reason("Draining", "holder")
    assert node.taints() == [OWN_TAINT] and not node.read()["spec"].get("unschedulable")
    node.plane.kubectl("drain", node.name, "--ignore-daemonsets")
    node.await_reason("LayoutVerified")
    assert node.read()["spec"] == {"unschedulable": True}
    node.await_pod(PLUGIN)


@pytest.mark.node(name=KUBELET_NODE)
def test_credentials_that_cannot_taint_close_nothing(node, machine):
    machine.use_token(node.plane.kubelet_token)
    machine.sim("busy 0")
    machine.start(MIGD_DRAIN="wait")
    node.ask("all-3g.40gb")
    node.await_reason("GpuBusy", "may not taint the node")
    assert not node.is_cordoned()


def test_no_pod_is_evicted_in_vain_nor_one_that_kubectl_drain_refuses(node, machine, may_evict):
    plain, guarded = node.add_pod("plain", is_managed=True), node.add_pod("guarded", is_managed=True)
    bare = node.add_pod("bare")
    scratch = node.add_pod("scratch", is_managed=True, volumes=[{"name": "data", "emptyDir": {}}])
    for pod in plain, guarded, bare:
        machine.run_on_gpu(pod, "0")
    budget = guard(node, guarded)
    machine.start(MIGD_DRAIN="evict")
    node.ask("all-3g.40gb")
    node.await_reason("Draining", f"bare-{node.name} has gone, because no controller would replace it")
    machine.run_on_gpu(scratch, "1")
    node.kubelets.end(bare)
    node.await_reason("Draining", f"scratch-{node.name} has gone, because its emptyDir would be lost")
    node.kubelets.end(scratch)
    node.await_reason("Draining", f"guarded-{node.name} is not evicted yet (Cannot evict pod as it would violate")
    machine.await_polls(2)
    assert node.pods("plain") and not node.events("PodEvicted")
    node.plane.call("DELETE", budget)
    node.await_success("all-3g.40gb")
    assert len(node.events("PodEvicted")) == 2


def test_a_pod_that_has_just_gone_or_been_replaced_does_not_count_as_evicted(node, machine, may_evict):
    pods = [node.add_pod(app, is_managed=True) for app in ("gone", "replaced")]
    for pod in pods:
        machine.run_on_gpu(pod, "0")
    machine.start(MIGD_DRAIN="wait")
    node.ask("all-3g.40gb")
    node.await_reason("Draining")
    machine.stop_agent(signal.SIGKILL)

    # The agent lists the pods and then reads the GPUs. Meanwhile both pods go, ahead of their processes.
    before = len(node.plane.audited(node.name, "ResponseComplete"))
    machine.sim("fault init pause")
    machine.start_agent(MIGD_DRAIN="evict")
    machine.sim("wait-paused 60")

    def answers(address):
        entries = node.plane.audited(node.name, "ResponseComplete")[before:]
        return sorted(it["responseStatus"]["code"] for it in entries if address in it["requestURI"])

    eventually(lambda: answers("/pods?"), "the agent has listed the pods")
    processes = [node.kubelets.processes.pop(pod["metadata"]["uid"]) for pod in pods]
    for pod in pods:
        node.kubelets.end(pod)
    successor = node.add_pod("replaced", is_managed=True)
    machine.sim("release")
    eventually(lambda: len(answers("/eviction")) >= 2, "the agent asks to evict both")
    for process in processes:
        process.kill()
        process.wait()
    node.await_success("all-3g.40gb")
    assert answers("/eviction") == [404, 409]
    assert "has just changed" in str(node.events("Draining")) and not node.events("PodEvicted")
    assert [pod["metadata"] for pod in node.pods("replaced")] == [successor["metadata"]]


@pytest.mark.slow
def test_only_a_missing_permission_is_blamed_on_the_manifests(node, machine, plane, request):
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/eviction"]}
    check = {"expression": "false", "message": "not today", "reason": "Forbidden"}
    specs = {
        "validatingadmissionpolicies": {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]},
        "validatingadmissionpolicybindings": {"policyName": "no-eviction", "validationActions": ["Deny"]},
    }
    for kind, spec in specs.items():
        path = f"/apis/admissionregistration.k8s.io/v1/{kind}"
        plane.call("POST", path, {"metadata": {"name": "no-eviction"}, "spec": spec})
        request.addfinalizer(functools.partial(plane.call, "DELETE", f"{path}/no-eviction"))
    pod = node.add_pod("holder", is_managed=True)
    machine.run_on_gpu(pod, "0")
    machine.start(MIGD_DRAIN="evict")
    node.ask("all-3g.40gb")
    node.await_reason("Draining", "install it with kubernetes/evict")
    eviction = path_of(pod) + "/eviction?dryRun=All", {"metadata": {"name": pod["metadata"]["name"]}}
    eventually(lambda: plane.request("POST", *eviction).status_code == 403, "the policy is in force")
    request.getfixturevalue("may_evict")
    assert "kubernetes/evict" not in node.await_reason("Draining", "not today")["message"]


def test_a_reboot_waits_for_the_drain_of_pods_that_have_no_gpu(node, machine, may_evict):
    machine.sim("passthrough all")
    budget = guard(node, node.add_pod("database", is_managed=True))
    machine.start(OWN_PIDS, WITH_REBOOT="true", MIGD_DRAIN="evict", MIGD_CORDON_DELAY="1s")
    node.ask("all-3g.40gb")
    assert "which the reboot would end" in node.await_reason("Draining", "is not evicted yet")["message"]
    assert (node.states(), node.taints()) == (["pending"], [OWN_TAINT])
    node.await_pod(PLUGIN)
    node.plane.call("DELETE", budget)
    eventually(lambda: "rebooting" in node.states(), "the agent lets the daemon reboot")
    assert not node.pods("database")
