"""Every way out of a change resumes what it paused."""

import functools
import signal
import ssl
from http.client import HTTPSConnection

import pytest

from cluster_node import DEPLOY, PAUSED, PLUGIN, RECORD, VALIDATOR, path_of
from control_plane import AGENT_USER
from gpu_machine import OWN_PIDS
from testhost import eventually


def test_a_pod_that_will_not_stop_is_named(node, machine):
    plugin = node.make_stuck(PLUGIN)
    machine.start(MIGD_POD_TIMEOUT="500ms", MIGD_RETRY_INTERVAL="1m")
    node.ask("all-3g.40gb")
    node.await_reason("PodsDidNotStop", plugin["metadata"]["name"])
    node.assert_resumed()
    assert (node.state(), machine.count("changes")) == ("failed", 0)


def test_a_crash_during_the_pause_is_undone_even_with_the_request_gone(node, machine):
    node.make_stuck(PLUGIN)
    machine.start()
    node.ask("all-3g.40gb")
    node.await_reason("PausingClients")
    machine.stop_agent(signal.SIGKILL)
    node.label({DEPLOY + "dcgm-exporter": "false"})
    node.ask(None)
    machine.start_agent()
    node.await_reason("NoLayout")
    node.assert_resumed()
    assert [node.labels()[DEPLOY + key] for key in ("device-plugin", "dcgm-exporter")] == ["true", "false"]


def test_a_crash_during_the_job_keeps_the_pause_until_it_ends(node, machine):
    validator = node.await_pod(VALIDATOR)
    machine.start()
    machine.hold_next_change("all-3g.40gb")
    machine.stop_agent(signal.SIGKILL)
    machine.start_agent()
    node.await_reason("Applying", "migd runs a job")
    assert node.labels()[DEPLOY + "device-plugin"] == PAUSED
    machine.sim("release")
    node.await_success("all-3g.40gb")
    assert node.pauses() == 1
    assert [job["result"] for job in machine.history() if job["kind"] == "apply"] == ["applied"]
    eventually(lambda: validator["metadata"]["uid"] not in str(node.pods(VALIDATOR)), "the validator is deleted")


def test_a_policy_that_forbids_deleting_the_validator_does_not_keep_the_node_paused(node, machine, plane, request):
    validator = node.await_pod(VALIDATOR)
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["DELETE"], "resources": ["pods"]}
    check = {"expression": f"oldObject.metadata.uid != '{validator['metadata']['uid']}'", "message": "it stays"}
    specs = {
        "validatingadmissionpolicies": {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]},
        "validatingadmissionpolicybindings": {"policyName": "keep", "validationActions": ["Deny"]},
    }
    for kind, spec in specs.items():
        path = f"/apis/admissionregistration.k8s.io/v1/{kind}"
        plane.call("POST", path, {"metadata": {"name": "keep"}, "spec": spec})
        request.addfinalizer(functools.partial(plane.call, "DELETE", f"{path}/keep"))

    def deletion():
        return plane.request("DELETE", f"{path_of(validator)}?dryRun=All").status_code

    eventually(lambda: deletion() == 422, "the policy is in force")
    machine.start()
    node.ask("all-3g.40gb")
    node.await_success("all-3g.40gb")
    assert "it stays" in str(node.await_event("ValidationSkipped"))


def test_an_api_error_during_the_job_does_not_resume_the_plugin(node, machine):
    machine.start()
    machine.hold_next_change("all-3g.40gb")
    machine.stop_agent(signal.SIGKILL)
    # The agent may not list Leases there.
    machine.start_agent(MIGD_MAX_CHANGING="1", MIGD_NAMESPACE="default")
    eventually(lambda: str(node.plane.agent_requests(node.name)).count("/leases") >= 3, "the agent tries again")
    assert node.labels()[DEPLOY + "device-plugin"] == PAUSED
    machine.sim("release")
    node.await_reason("ApiError", "Leases")
    node.await_released()


def test_a_watch_that_has_expired_lists_again_and_ends_no_pause(node, machine, plane):
    plugin = node.make_stuck(PLUGIN)
    machine.start()
    node.ask("all-3g.40gb")

    def asked(verb, resource, since=0):
        return [it for how, it in plane.agent_requests(node.name)[since:] if how == verb and f"/{resource}?" in it]

    eventually(lambda: asked("watch", "pods"), "it waits")
    # The agent comes back to an API server that has started since, and knows nothing of the versions that it has seen.
    machine.agent.send_signal(signal.SIGSTOP)
    machine.relay.cut()
    node.label({"example.com/beat": "1"})
    with plane.second_api_server() as machine.relay.target:
        before = len(plane.agent_requests(node.name))
        machine.relay.mend()
        machine.agent.send_signal(signal.SIGCONT)
        for resource in "nodes", "pods":
            eventually(lambda it=resource: len(asked("watch", it, before)) == 2, f"it watches the {resource} anew")
            refused = plane.request("GET", asked("watch", resource, before)[0], port=machine.relay.target)
            assert refused.json()["object"]["code"] == 410
        node.kubelets.end(plugin)
        node.await_success("all-3g.40gb")
        assert node.pauses() == 1 and not node.events("ApiError")
        node.ask("a-typo")
        node.await_reason("InvalidLayout")


def test_neither_a_broken_watch_nor_a_full_api_server_ends_the_pause(node, machine, plane, request):
    plugin = node.make_stuck(PLUGIN)
    machine.start()
    node.ask("all-3g.40gb")

    def watches():
        return sum(verb == "watch" and "/pods" in address for verb, address in plane.agent_requests(node.name))

    eventually(watches, "it waits")
    machine.relay.cut()
    machine.relay.mend()
    eventually(lambda: watches() == 2, "it watches again")
    machine.stop_agent(signal.SIGKILL)

    # This level serves one request at a time, and answers any other with 429 and Retry-After.
    limited = {"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}}
    subject = {"kind": "User", "user": {"name": AGENT_USER}}
    rule = {
        "verbs": ["*"],
        "apiGroups": [""],
        "resources": ["pods", "events"],
        "clusterScope": True,
        "namespaces": ["*"],
    }
    flow = {"matchingPrecedence": 2, "priorityLevelConfiguration": {"name": "full"}}
    specs = {
        "prioritylevelconfigurations": {"type": "Limited", "limited": limited},
        "flowschemas": flow | {"rules": [{"subjects": [subject], "resourceRules": [rule]}]},
    }
    for kind, spec in specs.items():
        path = f"/apis/flowcontrol.apiserver.k8s.io/v1/{kind}"
        plane.call("POST", path, {"metadata": {"name": "full"}, "spec": spec})
        request.addfinalizer(functools.partial(plane.request, "DELETE", f"{path}/full"))
    token = node.token()
    unfinished = []

    def is_full():
        """Takes the one seat with an Event whose text never comes."""
        connection = HTTPSConnection("127.0.0.1", plane.port, context=ssl.create_default_context(cafile=plane.ca_file))
        unfinished.append(connection)
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json", "Content-Length": "2"}
        connection.request("POST", "/api/v1/namespaces/default/events", headers=headers)
        return plane.request("GET", "/api/v1/pods?limit=1", token=token).status_code == 429

    eventually(is_full, "the level is full")

    before = len(plane.agent_requests(node.name))
    machine.start_agent()
    eventually(lambda: str(plane.agent_requests(node.name)[before:]).count("/pods") >= 2, "the agent asks again")
    plane.call("DELETE", f"{path}/full")
    for connection in unfinished:
        connection.close()
    node.kubelets.end(plugin)
    node.await_success("all-3g.40gb")
    assert node.pauses() == 1 and not node.events("ApiError")


def test_sigterm_during_the_pause_resumes_the_pods(node, machine):
    node.make_stuck(PLUGIN)
    machine.start()
    node.ask("all-3g.40gb")
    node.await_reason("PausingClients")
    assert machine.stop_agent() == 0
    node.assert_resumed()
    assert (node.condition()["reason"], machine.count("changes")) == ("AgentStopped", 0)


def test_sigterm_during_the_job_waits_for_it(node, machine):
    machine.start()
    machine.hold_next_change("all-3g.40gb")
    machine.agent.terminate()
    machine.sim("release")
    assert machine.agent.wait(60) == 0
    node.await_success("all-3g.40gb")


def test_a_daemon_killed_during_the_job_recovers_and_the_request_is_met(node, machine):
    machine.start()
    machine.hold_next_change("all-3g.40gb")
    machine.daemon.kill()
    machine.daemon.wait()
    machine.sim("release")
    machine.start_daemon()
    node.await_success("all-3g.40gb")
    assert machine.instances() == [["3g.40gb"] * 2] * 2


def test_an_unreadable_record_and_no_daemon_still_resume_the_pods(node, machine):
    metadata = {"annotations": {RECORD: "{"}, "labels": {DEPLOY + "device-plugin": PAUSED}}
    node.plane.call("PATCH", node.path, {"metadata": metadata})
    machine.start_agent()
    assert node.await_reason("DaemonUnreachable")["status"] == "Unknown"
    node.assert_resumed()
    assert node.observed() == ("unknown", None, None)
    machine.start_daemon()
    node.await_reason("NoLayout")


@pytest.mark.parametrize("with_reboot", ["false", "true"])
def test_a_reboot_that_cannot_happen_fails(node, machine, with_reboot):
    machine.sim("passthrough all")
    machine.start(OWN_PIDS, WITH_REBOOT=with_reboot, MIGD_RETRY_INTERVAL="1m")
    node.ask("all-3g.40gb")
    message = node.await_reason("RebootRequired")["message"]
    node.assert_resumed()
    assert (node.state(), node.observed()[:2]) == ("failed", ("reboot-required", "disabled"))
    assert ("WITH_REBOOT=true" in message) == (with_reboot == "false")

    node.ask("all-disabled")
    node.await_success("all-disabled")
    assert not any(gpu["pending"] for gpu in machine.show()["gpus"])
    assert node.observed()[0] == "ready"


def test_an_api_outage_changes_no_gpu(node, machine):
    machine.sim("busy 0")
    machine.start()
    node.ask("all-3g.40gb")
    node.await_event("GpuBusy")
    machine.relay.cut()
    machine.sim("idle 0")
    node.ask("all-7g.80gb")
    eventually(lambda: machine.relay.refused >= 6, "the agent tries the API server again and again")
    assert machine.count("changes") == 0
    machine.relay.mend()
    node.await_success("all-7g.80gb")
    assert machine.count("destroys") == 0


def test_an_api_outage_during_the_job_delays_only_the_restore(node, machine):
    machine.start()
    machine.hold_next_change("all-3g.40gb")
    machine.relay.cut()
    machine.sim("release")
    assert machine.migctl("wait").returncode == 0
    eventually(lambda: machine.relay.refused >= 3, "the agent tries the API server again and again")
    machine.relay.mend()
    node.await_success("all-3g.40gb")
    assert node.states() == ["pending", "success"]


def test_instances_that_silently_stay_away_are_offered_a_reboot_too(node, machine):
    machine.sim("fault create-gi ignore times=forever")
    machine.start(OWN_PIDS, WITH_REBOOT="true", MIGD_RETRY_INTERVAL="1m")
    node.ask("all-3g.40gb")
    node.await_reason("ApplyFailed", "no service manager")
    node.assert_resumed()
    assert node.states() == ["pending", "rebooting", "failed"]
