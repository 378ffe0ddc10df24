"""The start-up taint, labels that stay true, and living beside the GPU Operator."""

from pathlib import Path

import pytest
import yaml

from cluster_node import BOOT, DEPLOY, OWN_TAINT, PLUGIN, REQUEST, STATE, TAINT, VALIDATOR, create_daemon_set, is_closed
from control_plane import KUBELET_NODE, MANIFESTS
from testhost import eventually

THIS_BOOT = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
OTHER_TAINT = {"key": "example.com/other", "effect": "PreferNoSchedule"}


@pytest.mark.node(labels={REQUEST: "all-3g.40gb"}, taints=[OTHER_TAINT, TAINT])
def test_the_taint_goes_only_once_the_layout_is_verified(node, machine):
    machine.sim("fault create-gi fail")
    machine.sim("fault create-ci pause")
    machine.start()
    machine.sim("wait-paused 60")
    assert node.events("ApplyFailed") and node.condition()["status"] == "False"
    assert (node.taints(), node.pods(PLUGIN)) == ([OTHER_TAINT, TAINT, OWN_TAINT], [])
    machine.sim("release")
    node.await_event("TaintRemoved")
    node.await_success("all-3g.40gb")
    assert node.taints() == [OTHER_TAINT]
    node.await_pod(PLUGIN)


@pytest.mark.node(taints=[TAINT])
def test_a_layout_chosen_on_the_host_lifts_the_taint_too(node, machine):
    machine.start()
    node.await_reason("NoLayout")
    assert node.taints() == [TAINT]
    assert machine.migctl("apply", "all-7g.80gb").returncode == 0
    node.await_event("TaintRemoved")
    assert (node.taints(), node.state(), node.observed()) == ([], None, ("ready", "enabled", "all-7g.80gb"))


@pytest.mark.node(name=KUBELET_NODE, labels={REQUEST: "all-3g.40gb"}, taints=[TAINT])
def test_kubelets_credentials_do_all_but_the_taint_and_say_so(node, machine):
    machine.use_token(node.plane.kubelet_token)
    machine.start()
    assert "kubelet's credentials, which cannot change taints" in node.await_event("TaintForbidden")["message"]
    node.await_success("all-3g.40gb")
    assert node.taints() == [TAINT]


@pytest.mark.node(labels={REQUEST: "all-3g.40gb", DEPLOY + "driver": "true"}, taints=[TAINT])
def test_the_taint_does_not_hold_back_a_driver_container(node, machine):
    overlay = MANIFESTS / "driver-container"
    values = yaml.safe_load((overlay / "operator-values.yaml").read_text())
    rendered = yaml.safe_load_all(node.plane.kubectl("kustomize", overlay))
    settings = next(it["data"]["config.toml"] for it in rendered if "config.toml" in it.get("data", {}))
    machine.configure(settings.replace('"/host/', f'"{machine.root}/host/'))
    machine.start()
    node.await_reason("WaitingForDriver")
    assert (node.state(), node.taints(), node.observed()) == ("pending", [TAINT], ("unmanaged", None, None))

    for app, chart in ("nfd-worker", values["node-feature-discovery"]["worker"]), ("driver", values["daemonsets"]):
        create_daemon_set(node.plane, app, "driver", tolerations=chart["tolerations"])
        node.await_pod(app)
    (machine.root / "host/run/nvidia").mkdir(parents=True)
    machine.driver_root = machine.driver_root.rename(machine.root / "host/run/nvidia/driver")
    node.await_event("TaintRemoved")
    assert machine.instances() == [["3g.40gb"] * 2] * 2
    assert "failed" not in node.states()


def test_the_labels_follow_a_manual_change(node, machine):
    machine.configure(f'driver-root = "{machine.driver_root}"\n[drift]\ninterval = "1s"')
    machine.start()
    assert node.observed() == ("unmanaged", "disabled", None)
    machine.sim("mode 0 on")
    # With no layout to keep, the daemon reads the GPUs only when asked.
    machine.migctl("status")
    eventually(lambda: node.observed() == ("unmanaged", "mixed", None), "the mode label follows")

    node.ask("all-7g.80gb")
    node.await_success("all-7g.80gb")
    node.ask(None)
    eventually(lambda: node.state() is None, "the state label goes with the request")
    assert machine.instances() == [["7g.80gb"]] * 2
    machine.sim("destroy 1")
    node.await_reason("HostNotReady", "drifted")
    assert node.observed() == ("drifted", "enabled", None)


@pytest.mark.node(labels={REQUEST: "all-7g.80gb"})
def test_the_request_wins_over_the_host_and_outlives_the_agent(node, machine):
    machine.start()
    node.await_success("all-7g.80gb")
    assert machine.migctl("apply", "all-3g.40gb").returncode == 0
    eventually(lambda: node.pauses() == 2, "the agent changes it back")
    node.await_success("all-7g.80gb")

    node.label({STATE: "failed", "nvidia.com/migd.mode": None})
    eventually(lambda: node.state() == "success" and node.observed()[1] == "enabled", "the labels are put right")
    assert machine.stop_agent() == 0
    assert machine.instances() == [["7g.80gb"]] * 2


@pytest.mark.node(labels={REQUEST: "all-disabled", DEPLOY + "mig-manager": "true"})
def test_the_operators_mig_manager_is_reported_and_not_fought(node, machine):
    machine.sim("create all 7g.80gb")
    manager = node.await_pod("nvidia-mig-manager")
    machine.start()
    assert manager["metadata"]["name"] in node.await_event("ConflictingManager")["message"]
    assert (node.state(), node.pauses(), machine.count("changes")) == (None, 0, 0)
    node.label({DEPLOY + "mig-manager": "false", REQUEST: "all-3g.40gb"})
    node.await_success("all-3g.40gb")


def test_the_operators_default_label_wipes_nothing(node, machine):
    machine.sim("create all 7g.80gb")
    machine.start()
    node.plane.call(
        "PATCH", f"{node.path}?fieldManager=gpu-operator", {"metadata": {"labels": {REQUEST: "all-disabled"}}}
    )
    node.await_reason("OperatorDefault")
    assert (node.pauses(), machine.count("changes")) == (0, 0)
    node.ask("all-3g.40gb")
    node.await_success("all-3g.40gb")


@pytest.mark.node(labels={REQUEST: "all-3g.40gb"}, taints=[TAINT])
def test_a_pod_without_privilege_is_told_so(node, machine):
    machine.sim("set permission=read-only")
    machine.start(MIGD_RETRY_INTERVAL="1m")
    node.await_reason("ApplyFailed", "must be privileged")
    node.assert_resumed()
    assert node.taints() == [TAINT]


@pytest.mark.parametrize("asked, reason", [("all-3g.40gb", "LayoutVerified"), ("a-typo", "InvalidLayout")])
def test_pods_that_started_before_the_boot_job_are_restarted_once(node, machine, asked, reason):
    """As on Talos, the daemon restores the layout itself and nothing holds kubelet back."""
    machine.install_gpus("2xH100")
    machine.start()
    node.ask("all-3g.40gb")
    node.await_success("all-3g.40gb")
    plugin, validator = node.await_pod(PLUGIN), node.await_pod(VALIDATOR)
    machine.stop_agent()
    machine.daemon.terminate()
    machine.daemon.wait()

    machine.sim("reboot")
    (machine.root / "run/migd/booted").unlink()
    node.run_as_kubelet(plugin)
    node.plane.call("PATCH", node.path, {"metadata": {"annotations": {BOOT: "an-earlier-boot"}}})
    node.ask(asked)
    machine.start(MIGD_GUARD_BOOT="true")
    for app, old in [(PLUGIN, plugin), (VALIDATOR, validator)]:
        uid = old["metadata"]["uid"]
        eventually(lambda app=app, uid=uid: node.await_pod(app)["metadata"]["uid"] != uid, f"{app} is new")
    node.await_reason(reason)
    node.await_released()
    assert node.pauses() == 2
    assert is_closed(next(it for it in node.versions if it["metadata"].get("annotations", {}).get(BOOT) == THIS_BOOT))


def test_wiped_gpus_get_their_saved_layout_back_while_the_request_cannot_be_met(node, machine):
    machine.install_gpus("2xH100")
    machine.start(MIGD_RESTORE="true")
    node.ask("all-3g.40gb")
    node.await_success("all-3g.40gb")
    node.ask("a-typo")
    node.await_reason("InvalidLayout")
    machine.daemon.terminate()
    machine.daemon.wait()
    machine.sim("reboot")
    (machine.root / "run/migd/booted").unlink()
    machine.start_daemon("--no-restore")
    eventually(lambda: node.pauses() == 2, "the agent restores the layout under a pause")
    node.await_reason("InvalidLayout")
    node.await_released()
    assert (machine.instances(), node.events("ApplyFailed")) == ([["3g.40gb"] * 2] * 2, [])


@pytest.mark.node(labels={REQUEST: "all-3g.40gb"})
def test_no_gpu_is_offered_in_a_new_boot_before_the_layout_is_back(node, machine):
    def report(gpus):
        status = {"allocatable": {"nvidia.com/gpu": gpus}}
        return node.plane.request("PATCH", f"{node.path}/status?dryRun=All", {"status": status})

    def publish(driver="gpu.nvidia.com", on=node.name):
        pool = {"name": on, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": driver, "nodeName": on, "pool": pool, "devices": [{"name": "gpu-0"}]}
        path = "/apis/resource.k8s.io/v1/resourceslices?dryRun=All"
        return node.plane.request("POST", path, {"metadata": {"name": on}, "spec": spec})

    def is_withheld():
        return all(f"kubectl annotate node {node.name} {BOOT}-" in it.text for it in (report("2"), publish()))

    machine.install_gpus("2xH100")
    machine.start()
    node.await_success("all-3g.40gb")
    machine.stop_agent()
    machine.daemon.terminate()
    machine.daemon.wait()
    machine.sim("reboot")
    (machine.root / "run/migd/booted").unlink()
    node.plane.call("PATCH", node.path, {"metadata": {"annotations": {BOOT: "an-earlier-boot"}}})
    node.plane.call("PATCH", f"{node.path}/status", {"status": {"nodeInfo": {"bootID": THIS_BOOT}}})
    eventually(is_withheld, "the policies refuse the GPUs")
    assert report("0").ok and publish("nic.example.com").ok and publish(on="another-node").ok

    machine.start_agent(MIGD_GUARD_BOOT="true", MIGD_RESTORE="true")
    node.await_reason("DaemonUnreachable")
    assert is_withheld()
    machine.sim("busy 0")
    machine.start_daemon("--no-restore")
    node.await_reason("GpuBusy", "the node offers no GPU")
    assert is_withheld()
    machine.sim("fault create-gi fail times=forever")
    machine.sim("idle 0")
    node.await_event("ApplyFailed")
    assert is_withheld()
    machine.sim("clear-faults")
    node.await_success("all-3g.40gb")
    assert node.read()["metadata"]["annotations"][BOOT] == THIS_BOOT
    eventually(lambda: report("2").ok and publish().ok, "the GPUs may be offered")


@pytest.mark.node(taints=[TAINT])
def test_all_disabled_is_verified_on_a_node_without_mig(node, machine):
    machine.install_gpus("T4")
    machine.start(WITH_REBOOT="")
    node.ask("all-disabled")
    node.await_success("all-disabled")
    node.await_event("TaintRemoved")


def test_a_lost_gpu_is_not_blamed_on_the_layout(node, machine):
    machine.sim("gpu 1 lost=true")
    machine.start()
    node.ask("all-3g.40gb")
    node.await_reason("GpuLost", "GPU 1")
    machine.sim("gpu 1 lost=false")
    node.await_success("all-3g.40gb")
