"""Many agents against one API server: the limit, the halt and a dead node's slot."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster_node import DIGEST, PAUSED, REQUEST, TAINT, Node, is_closed
from control_plane import NAMESPACE
from gpu_machine import Machine
from testhost import DRIVER_ROOT, eventually

LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"


@pytest.fixture
def fleet(plane, kubelets, stage, tmp_path_factory, request):
    """`fleet(count, **variables)` adds running machines."""
    machines = []

    def add(count, taints=(), **variables):
        def start(place):
            node = Node(plane, kubelets, place.name, {"pool": "fleet"}, list(taints))
            machines.append(machine := Machine(node, place, stage.driver / DRIVER_ROOT[1:]))
            machine.start(**variables)
            return machine

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(start, [tmp_path_factory.mktemp("fleet") for _ in range(count)]))

    yield add
    for machine in machines:
        machine.close()
        machine.node.delete()
    plane.call("DELETE", LEASES)


def leases(plane, kind):
    found = plane.call("GET", f"{LEASES}?labelSelector=nvidia.com/migd.rollout={kind}")["items"]
    return sorted(it["spec"]["holderIdentity"] for it in found)


def label_all(plane, layout):
    plane.kubectl("label", "nodes", "-l", "pool=fleet", "--overwrite", f"{REQUEST}={layout}")


def reasons(machines):
    return sorted(machine.node.condition()["reason"] for machine in machines)


def most_at_once(machines):
    """The most nodes that were ever paused or cordoned together, in the API server's own order of writes."""
    for machine in machines:
        machine.node.history()
    versions = [it for machine in machines for it in machine.node.versions]
    out, most = set(), 0
    for node in sorted(versions, key=lambda it: int(it["metadata"]["resourceVersion"])):
        is_out = is_closed(node) or PAUSED in node["metadata"]["labels"].values()
        (out.add if is_out else out.discard)(node["metadata"]["name"])
        most = max(most, len(out))
    return most


@pytest.mark.long
@pytest.mark.parametrize("count", [8, pytest.param(20, marks=pytest.mark.every_case)])
def test_many_agents_keep_the_limit_and_halt_on_failures(plane, fleet, count):
    machines = fleet(count, MIGD_MAX_CHANGING="3", MIGD_MAX_FAILURES="2", MIGD_RETRY_INTERVAL="500ms")
    for machine in machines:
        machine.sim("delays create-gi=0.2")
    label_all(plane, "all-3g.40gb")
    for machine in machines:
        machine.node.await_success("all-3g.40gb")
    assert most_at_once(machines) == 3
    (digest,) = {machine.node.labels()[DIGEST] for machine in machines}

    for machine in machines:
        machine.sim("fault destroy-ci fail times=forever")
    label_all(plane, "all-7g.80gb")

    def halted():
        failed = leases(plane, "failure")
        others = [machine for machine in machines if machine.node.name not in failed]
        return set(reasons(others)) == {"RolloutHalted"} and (failed, others)

    failed, others = eventually(halted, "every node has failed or halted")
    # Those that had begun before the second failure may fail too.
    assert 2 <= len(failed) <= 4
    assert all(machine.node.pauses() == 1 and machine.node.labels()[DIGEST] == digest for machine in others)

    # The failed nodes stay broken, and the operator goes on as the message says.
    for machine in others:
        machine.sim("clear-faults")
    command = others[0].node.condition()["message"].split("`")[1].split()
    plane.run(*command)
    for machine in others:
        machine.node.await_success("all-7g.80gb")
    assert most_at_once(machines) == 3
    assert digest not in {machine.node.labels()[DIGEST] for machine in others}


def test_a_halt_holds_only_for_its_layout_and_ends_when_the_node_is_mended(plane, fleet):
    broken, other = fleet(2, MIGD_MAX_CHANGING="1", MIGD_MAX_FAILURES="1")
    broken.sim("fault create-gi fail times=forever")
    broken.node.ask("all-3g.40gb")
    broken.node.await_event("ApplyFailed")
    other.node.ask("all-7g.80gb")
    other.node.await_success("all-7g.80gb")
    other.node.ask("all-3g.40gb")
    other.node.await_reason("RolloutHalted", broken.node.name)
    broken.sim("clear-faults")
    other.node.await_success("all-3g.40gb")
    eventually(lambda: leases(plane, "failure") + leases(plane, "slot") == [], "no Lease is left")


def test_a_slot_lasts_while_its_node_lives_and_a_new_node_does_not_queue(plane, fleet):
    limit = {"MIGD_MAX_CHANGING": "1", "MIGD_SLOT_TIMEOUT": "5s"}
    first, second = fleet(2, **limit)
    first.hold_next_change("all-3g.40gb")
    second.node.ask("all-3g.40gb")
    second.node.await_reason("WaitingForSlot")

    (new,) = fleet(1, taints=[TAINT], **limit)
    new.node.ask("all-3g.40gb")
    new.node.await_success("all-3g.40gb")

    renewals = set()
    eventually(
        lambda: renewals.add(str(plane.call("GET", LEASES)["items"])) or len(renewals) > 7, "the slot is renewed"
    )
    assert (leases(plane, "slot"), second.node.pauses()) == ([first.node.name], 0)

    first.stop_agent(signal.SIGKILL)
    second.node.await_success("all-3g.40gb")
    assert leases(plane, "failure") == [first.node.name]
    first.sim("release")
    first.start_agent(**limit)
    first.node.await_success("all-3g.40gb")
    eventually(lambda: leases(plane, "failure") == [], "the node withdraws its failure")


def test_a_node_that_was_taken_for_dead_withdraws_the_failure_when_it_succeeds(plane, fleet):
    first, second = fleet(2, MIGD_MAX_CHANGING="1", MIGD_SLOT_TIMEOUT="5s")
    first.hold_next_change("all-3g.40gb")
    first.agent.send_signal(signal.SIGSTOP)
    try:
        second.node.ask("all-3g.40gb")
        second.node.await_success("all-3g.40gb")
        assert leases(plane, "failure") == [first.node.name]
        first.sim("release")
    finally:
        first.agent.send_signal(signal.SIGCONT)
    first.node.await_success("all-3g.40gb")
    eventually(lambda: leases(plane, "failure") == [], "the node withdraws its failure")


def test_no_clock_decides_whether_a_slot_has_expired(plane, fleet):
    (machine,) = fleet(1, MIGD_MAX_CHANGING="1")
    name, beats = "mig-node-agent-slot-0", itertools.count()

    def renew(year):
        spec = {"renewTime": f"{year}-01-01T00:00:00.{next(beats):06}Z"}
        plane.call("PATCH", f"{LEASES}/{name}", {"spec": spec})

    spec = {"holderIdentity": "other", "leaseDurationSeconds": 4, "renewTime": "2001-01-01T00:00:00.999999Z"}
    plane.call(
        "POST", LEASES, {"metadata": {"name": name, "labels": {"nvidia.com/migd.rollout": "slot"}}, "spec": spec}
    )
    machine.node.ask("all-3g.40gb")
    eventually(lambda: renew(2001) or str(plane.agent_requests(machine.node.name)).count("/leases") >= 4, "it waits")
    assert (reasons([machine]), leases(plane, "failure")) == (["WaitingForSlot"], [])
    renew(2999)
    machine.node.await_success("all-3g.40gb")
    assert leases(plane, "failure") == ["other"]


def test_a_slot_and_a_failure_go_with_their_node(plane, fleet):
    (machine,) = fleet(1, MIGD_MAX_CHANGING="1")
    machine.sim("fault create-gi fail")
    machine.sim("fault create-ci pause")
    machine.node.ask("all-3g.40gb")
    machine.sim("wait-paused 60")
    machine.stop_agent(signal.SIGKILL)
    assert leases(plane, "slot") == leases(plane, "failure") == [machine.node.name]
    machine.node.delete()
    eventually(lambda: leases(plane, "failure") + leases(plane, "slot") == [], "no Lease is left")


def test_a_restarted_agent_frees_the_slot_that_it_held(plane, fleet):
    (machine,) = fleet(1, MIGD_MAX_CHANGING="1")
    machine.hold_next_change("all-3g.40gb")
    machine.stop_agent(signal.SIGKILL)
    machine.sim("release")
    machine.start_agent(MIGD_MAX_CHANGING="1")
    machine.node.await_success("all-3g.40gb")
    eventually(lambda: leases(plane, "slot") == [], "the slot is free")


def test_with_no_limit_all_change_at_once_and_no_lease_is_asked_for(plane, fleet):
    machines = fleet(3)
    for machine in machines:
        machine.hold_next_change("all-3g.40gb")
    assert most_at_once(machines) == 3
    assert not [it for machine in machines for it in plane.agent_requests(machine.node.name) if "leases" in it[1]]
