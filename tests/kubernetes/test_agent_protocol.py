"""The MIG manager's label protocol, and reconciling."""

import pytest

from cluster_node import DEPLOY, EXPORTER, PAUSED, PLUGIN, REQUEST, STATE, VALIDATOR
from control_plane import NAMESPACE
from gpu_machine import RETRY_SECONDS
from testhost import PROJECT, eventually

HALVES = [["3g.40gb"] * 2] * 2
WHOLE = [["7g.80gb"]] * 2


def layout_file(profile, count):
    entry = f"{{devices: all, mig-enabled: true, mig-devices: {{{profile}: {count}}}}}"
    return f"version: v1\nmig-configs:\n  site: [{entry}]\n"


@pytest.mark.node(labels={DEPLOY + "dcgm": "false", DEPLOY + "nvsm": "held-by-hand", DEPLOY + "client": "true"})
def test_a_change_pauses_the_operators_pods_and_validates_again(node, machine):
    machine.run_on_gpu(node.await_pod(EXPORTER), "0")
    check, validator = node.add_pod("nvidia-cuda-validator", NAMESPACE), node.await_pod(VALIDATOR)
    third_party = node.make_stuck("third-party")
    machine.start()

    node.ask("all-3g.40gb")
    eventually(lambda: not node.pods(PLUGIN) + node.pods(EXPORTER), "the operator's pods leave")
    assert (node.state(), node.labels()[DEPLOY + "client"], machine.count("changes")) == ("pending", PAUSED, 0)
    node.kubelets.end(third_party)

    node.await_success("all-3g.40gb")
    assert machine.instances() == HALVES
    assert node.states() == ["pending", "success"]
    assert node.observed() == ("ready", "enabled", "all-3g.40gb")
    assert [node.labels()[DEPLOY + key] for key in ("dcgm", "nvsm", "client")] == ["false", "held-by-hand", "true"]
    deleted = {check["metadata"]["uid"], validator["metadata"]["uid"]}
    eventually(lambda: not deleted & {pod["metadata"]["uid"] for pod in node.all_pods()}, "the validators are deleted")
    node.await_pod(PLUGIN)
    for reason in "PausingClients", "Applying", "LayoutVerified":
        assert node.await_event(reason)["type"] == "Normal"

    node.ask("all-disabled")
    node.await_success("all-disabled")
    assert node.observed() == ("ready", "disabled", "all-disabled")


@pytest.mark.node(labels={REQUEST: "all-3g.40gb"})
def test_a_layout_that_is_there_is_saved_and_pauses_nothing(node, machine):
    machine.sim("create all 3g.40gb,3g.40gb")
    machine.sim("busy 0 at=0")
    validator = node.await_pod(VALIDATOR)
    machine.start()
    node.await_success("all-3g.40gb")
    assert (node.pauses(), machine.count("changes"), node.pods(VALIDATOR)) == (0, 0, [validator])
    assert node.observed() == ("ready", "enabled", "all-3g.40gb")
    assert DEPLOY + "client" not in node.labels()


@pytest.mark.node(labels={REQUEST: "all-disabled", DEPLOY + "dcgm": PAUSED, STATE: "pending"})
def test_pods_that_the_mig_manager_left_paused_come_back(node, machine):
    machine.start()
    node.await_success("all-disabled")
    assert node.labels()[DEPLOY + "dcgm"] == "true"


def test_an_invalid_request_fails_and_pauses_nothing(node, machine):
    file = machine.root / "config.yaml"
    node.ask("site")
    machine.start(CONFIG_FILE=str(file))
    node.await_reason("InvalidLayout", f"cannot read {file}")
    for text, cause in [
        (layout_file("3g.40gb", 3), "3g.40gb"),
        ("version: v1\nmig-configs: [", f"{file}:2:"),
        (layout_file("3g.40gb", 2).replace("site", "sight"), "sight"),
    ]:
        file.write_text(text)
        node.await_reason("InvalidLayout", cause)
    assert (node.states(), node.pauses(), machine.count("changes")) == (["failed"], 0, 0)
    assert node.await_event("InvalidLayout")["type"] == "Warning"


def test_a_broken_file_fails_no_node_whose_layout_does_not_come_from_it(node, machine):
    file = machine.root / "config.yaml"
    file.write_text(layout_file("3g.40gb", 2))
    node.ask("all-7g.80gb")
    machine.start(CONFIG_FILE=str(file))
    node.await_success("all-7g.80gb")
    sessions = machine.count("sessions")
    file.write_text("version: v1\nmig-configs: [")
    eventually(lambda: machine.count("sessions") >= sessions + 2, "the agent plans again")
    assert node.states() == ["pending", "success"]
    # The file may define this one.
    node.ask("all-3g.40gb")
    node.await_reason("InvalidLayout", f"{file}:2:")


def test_an_edited_config_map_is_applied(node, machine):
    volume = machine.root / "layouts"

    def project(version, text):
        # As kubelet updates a volume: the file's own link never changes.
        (volume / version).mkdir(parents=True)
        (volume / version / "config.yaml").write_text(text)
        (volume / "..data_tmp").symlink_to(version)
        (volume / "..data_tmp").rename(volume / "..data")

    project("..1", layout_file("3g.40gb", 2))
    (volume / "config.yaml").symlink_to("..data/config.yaml")
    node.ask("site")
    machine.start(CONFIG_FILE=str(volume / "config.yaml"))
    node.await_success("site")
    project("..2", layout_file("7g.80gb", 1))
    eventually(lambda: machine.instances() == WHOLE, "the edit is applied")
    node.await_success("site")


def test_an_edited_host_layout_is_applied(node, machine):
    file = machine.root / "etc/migd/layouts.d/site.yaml"
    file.write_text(layout_file("3g.40gb", 2))
    node.ask("site")
    machine.start(CONFIG_FILE="")
    node.await_success("site")
    file.write_text(layout_file("7g.80gb", 1))
    eventually(lambda: machine.instances() == WHOLE, "the edit is applied")
    node.await_success("site")


def test_a_production_config_map_is_applied(node, machine):
    machine.install_gpus("8xA100-80GB")
    node.ask("research")
    machine.start(CONFIG_FILE=str(PROJECT / "tests/fixtures/dgx-configmap.yaml"))
    node.await_success("research")
    assert machine.instances()[5] == ["2g.20gb"] * 3


def test_a_busy_gpu_names_its_pod_and_is_retried_without_asking_the_api_server(node, machine):
    training = node.add_pod("training")
    machine.run_on_gpu(training, "1")
    machine.run_on_gpu(node.await_pod(EXPORTER), "0")
    machine.start()
    node.ask("all-3g.40gb")
    message = node.await_event("GpuBusy")["message"]
    assert f"pod default/training-{node.name} on GPU 1" in message and EXPORTER not in message

    machine.await_polls(1)
    asked = node.plane.agent_requests(node.name)
    machine.await_polls(3)
    assert node.plane.agent_requests(node.name) == asked
    assert (node.state(), node.pauses(), machine.count("changes")) == ("pending", 0, 0)

    node.kubelets.end(training)
    node.await_success("all-3g.40gb")
    assert (machine.instances(), len(node.events("GpuBusy"))) == (HALVES, 1)


def test_a_workload_that_arrives_during_the_pause_ends_it(node, machine):
    plugin = node.make_stuck(PLUGIN)
    machine.start()
    node.ask("all-3g.40gb")
    node.await_reason("PausingClients")
    machine.sim("busy 0 pid=4000123")
    node.kubelets.end(plugin)
    node.await_reason("GpuBusy", "PID 4000123")
    node.assert_resumed()
    machine.sim("idle 0")
    node.await_success("all-3g.40gb")
    assert node.states() == ["pending", "success"]


def test_a_rollback_backs_off(node, machine):
    machine.sim("fault create-gi fail times=forever")
    machine.start()
    node.ask("all-3g.40gb")
    for delay in "600ms", "1s 200ms":
        node.await_reason("ApplyFailed", f"next attempt in {delay}")
    machine.sim("clear-faults")
    node.await_success("all-3g.40gb")
    assert node.states() == ["pending", "failed", "pending", "failed", "pending", "success"]
    assert all(PAUSED not in labels.values() for labels in node.history() if labels.get(STATE) == "failed")
    first, second, _ = machine.history()[-3:]
    assert (second["started_usec"] - first["started_usec"]) / 1e6 >= 2 * RETRY_SECONDS


def test_a_label_changed_during_a_job_wins_afterwards(node, machine):
    machine.start()
    machine.hold_next_change("all-3g.40gb")
    node.ask("all-7g.80gb")
    machine.sim("release")
    node.await_success("all-7g.80gb")
    assert (machine.instances(), node.states(), node.pauses()) == (WHOLE, ["pending", "success"], 1)


def test_a_request_withdrawn_while_pods_stop_changes_nothing(node, machine):
    node.make_stuck(PLUGIN)
    machine.start()
    node.ask("all-3g.40gb")
    node.await_reason("PausingClients")
    node.ask(None)
    node.await_reason("NoLayout")
    node.assert_resumed()
    assert (node.state(), machine.count("changes")) == (None, 0)


def test_a_host_side_apply_that_the_operators_pods_block_prints_the_label_command(node, machine):
    machine.run_on_gpu(node.await_pod(EXPORTER), "0", command="dcgm-exporter")
    machine.start()
    refused = machine.migctl("apply", "all-3g.40gb")
    assert refused.returncode == 3
    assert "kubectl label node" in refused.stderr and f"{REQUEST}=" in refused.stderr
