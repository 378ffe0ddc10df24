"""Living beside a driver upgrade, the rest of the GPU Operator's pods, DRA, tenants and leases."""

import time

import pytest

from cluster_node import CONTAINERS, DEPLOY, PAUSED, PLUGIN, STATE, create_daemon_set
from control_plane import NAMESPACE
from testhost import eventually

FOR_DRIVER = "paused-for-driver-upgrade"
UPGRADE_STATE = "nvidia.com/gpu-driver-upgrade-state"


@pytest.mark.parametrize(
    ("key", "during", "after"),
    [(DEPLOY + "device-plugin", FOR_DRIVER, "true"), (UPGRADE_STATE, "pod-deletion-required", "validation-required")],
)
def test_a_waiting_request_does_not_start_when_a_driver_upgrade_frees_the_gpus(node, machine, key, during, after):
    machine.sim("busy 0")
    machine.start()
    node.ask("all-3g.40gb")
    node.await_reason("GpuBusy")
    node.label({key: during})
    machine.sim("idle 0")
    node.await_reason("DriverUpgrade", during)
    assert (node.state(), machine.count("changes")) == ("pending", 0)
    node.label({key: after})
    node.await_success("all-3g.40gb")


def test_a_driver_upgrade_that_begins_during_the_job_gets_the_paused_label(node, machine):
    machine.start()
    machine.hold_next_change("all-3g.40gb")
    node.label({DEPLOY + "device-plugin": f"{PAUSED}_{FOR_DRIVER}"})
    machine.sim("release")
    node.await_success("all-3g.40gb")
    assert node.labels()[DEPLOY + "device-plugin"] == FOR_DRIVER


@pytest.mark.node(labels={DEPLOY + key: "true" for key in ("dcgm-dra", "dcgm-exporter-dra", "dra-driver")})
def test_every_pod_that_follows_a_paused_label_makes_way(node, machine, request):
    followers = {
        "nvidia-device-plugin-mps-control-daemon": "device-plugin",
        "nvidia-dcgm-dra": "dcgm-dra",
        "nvidia-dcgm-exporter-dra": "dcgm-exporter-dra",
        "nvidia-dra-driver-kubelet-plugin": "dra-driver",
    }
    request.addfinalizer(lambda: node.plane.kubectl("-n", NAMESPACE, "delete", "daemonset", *followers))
    for app, label in followers.items():
        create_daemon_set(node.plane, app, label)
        machine.run_on_gpu(node.await_pod(app), "0")
    machine.start()
    node.ask("all-3g.40gb")
    node.await_success("all-3g.40gb")
    assert not node.events("GpuBusy") and node.labels()[DEPLOY + "dra-driver"] == "true"


def claim(node, name, driver):
    """A ResourceClaim with one device of a driver, as a pod names it."""
    claims, name = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims", f"{name}-{node.name}"
    devices = {"requests": [{"name": "one", "exactly": {"deviceClassName": "any"}}]}
    node.plane.call("POST", claims, {"metadata": {"name": name}, "spec": {"devices": devices}})
    results = [{"request": "one", "driver": driver, "pool": node.name, "device": "one"}]
    node.plane.call("PATCH", f"{claims}/{name}/status", {"status": {"allocation": {"devices": {"results": results}}}})
    return [{"name": "one", "resourceClaimName": name}]


@pytest.mark.node(labels={DEPLOY + key: "true" for key in ("dra-validator", "dra-driver")})
def test_only_a_workloads_gpu_claim_blocks_and_the_dra_driver_stops_last(node, machine, request):
    request.addfinalizer(lambda: node.plane.kubectl("delete", "daemonset", "validator", "driver"))
    admin = claim(node, "admin", "gpu.nvidia.com")
    create_daemon_set(node.plane, "validator", "dra-validator", "default", resourceClaims=admin)
    create_daemon_set(node.plane, "driver", "dra-driver", "default")
    validator, driver = node.make_stuck("validator"), node.await_pod("driver")
    node.add_pod("network", resourceClaims=claim(node, "nic", "nic.example.com"))
    training = node.add_pod("training", resourceClaims=claim(node, "gpu", "gpu.nvidia.com"))
    machine.start()
    node.ask("all-3g.40gb")
    message = node.await_reason("GpuBusy", "training")["message"]
    assert "network" not in message and "validator" not in message

    node.kubelets.end(training)
    eventually(lambda: "deletionTimestamp" in node.await_pod("validator")["metadata"], "the validator is told to stop")
    assert node.labels()[DEPLOY + "dra-driver"] == "true"
    node.kubelets.end(validator)
    node.await_success("all-3g.40gb")
    assert node.await_pod("driver")["metadata"]["uid"] != driver["metadata"]["uid"]


def dra_driver(gates):
    variables = [{"name": "FEATURE_GATES", "value": gates}]
    return [CONTAINERS[0] | {"name": "gpus", "env": variables, "securityContext": {"privileged": True}}]


def test_a_dra_driver_with_dynamic_mig_is_reported_and_not_fought(node, machine):
    node.add_pod("static", containers=dra_driver("DynamicMIG=false,MPSSupport=true"))
    dynamic = node.add_pod("dynamic", containers=dra_driver("MPSSupport=true,DynamicMIG=true"))
    machine.start()
    node.ask("all-3g.40gb")
    eventually(lambda: node.state() == "failed", "the request fails")
    assert "static" not in node.await_reason("ConflictingDraDriver", dynamic["metadata"]["name"])["message"]
    assert machine.count("changes") == 0
    node.kubelets.end(dynamic)
    node.await_success("all-3g.40gb")


def test_a_tenants_labels_neither_halt_the_agent_nor_get_its_pod_deleted(node, machine):
    apps = ["nvidia-mig-manager", "nvidia-operator-validator", "nvidia-device-plugin-daemonset", "site-plugin"]
    pods = [node.add_pod(app) for app in apps]
    pods.append(node.add_pod("dra", containers=[dra_driver("DynamicMIG=true")[0] | {"securityContext": {}}]))
    machine.start(MIGD_PLUGIN_SELECTOR="app=site-plugin")
    node.ask("all-3g.40gb")
    node.await_success("all-3g.40gb")
    left = [pod["metadata"] for pod in node.all_pods()]
    assert all(pod["metadata"] in left for pod in pods)


def test_leases_are_no_drift_cost_no_request_and_block_a_change_that_ends_their_pool(node, machine):
    machine.start()
    node.ask("all-on-demand")
    node.await_reason("InvalidLayout", "has a pool on GPU 0, 1")
    assert machine.stop_agent() == 0 and machine.count("changes") == 0
    machine.start_agent(MIGD_POOLS_HIDDEN="true")
    node.await_success("all-on-demand")
    assert "private = false" in machine.migctl("acquire", "3g").stderr
    (machine.root / "etc/migd/config.d").mkdir(exist_ok=True)
    (machine.root / "etc/migd/config.d/leases.toml").write_text("[leases]\nprivate = false\n")
    machine.migctl("acquire", "3g", "--name", "kept").check_returncode()
    asked = node.plane.agent_requests(node.name)
    for _ in range(3):
        machine.migctl("acquire", "1g", "--name", "brief").check_returncode()
        machine.migctl("release", "brief").check_returncode()
    assert [verb for verb, _ in node.plane.agent_requests(node.name)[len(asked) :] if verb != "watch"] == []

    node.ask("all-7g.80gb")
    node.await_reason("GpuBusy", "kept")
    assert (node.pauses(), node.observed()) == (1, ("ready", "enabled", "all-on-demand"))
    machine.migctl("release", "kept").check_returncode()
    node.await_success("all-7g.80gb")


def test_a_lease_restarts_no_plugin_that_only_seems_older_than_the_job(node, machine):
    def await_pass():
        node.label({STATE: "failed"})
        eventually(lambda: node.state() == "success", "the agent puts the label right")

    machine.start(MIGD_POOLS_HIDDEN="true")
    before_job = time.time()
    node.ask("all-on-demand")
    node.await_success("all-on-demand")
    # The API cuts a start to the second, which can put it before the job's last change.
    node.run_as_kubelet(node.await_pod(PLUGIN), since=before_job)
    await_pass()
    (machine.root / "etc/migd/config.d").mkdir(exist_ok=True)
    (machine.root / "etc/migd/config.d/leases.toml").write_text("[leases]\nprivate = false\n")
    machine.migctl("acquire", "1g", "--name", "new").check_returncode()
    await_pass()
    assert node.pauses() == 1
