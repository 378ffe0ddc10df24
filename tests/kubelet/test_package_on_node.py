"""The migd package on the node, the agent from its kustomization, and a plugin with the GPU Operator's labels."""

import itertools
import json
import os
import random
import threading
import time

import pytest
import yaml

from cluster_node import DEPLOY, PAUSED, PLUGIN, RECORD, STATE, is_closed, path_of
from control_plane import MANIFESTS, NAMESPACE
from real_node import HALF, LAYOUTS, LONG_RUN, SMALL, THIRD, WHOLE, allocatable, container, layout_file, resources_of
from testhost import eventually
from ways_in import assert_all_say, refusals


def write_site(plane, name, *, components=(), layouts=LAYOUTS):
    """A site's own kustomization, as in the manual."""
    site = plane.folder / name
    site.mkdir(exist_ok=True)
    (site / "config.yaml").write_text(layout_file(layouts))
    layouts = {"name": "migd-layouts", "namespace": NAMESPACE, "behavior": "replace", "files": ["config.yaml"]}
    quick = {"name": "MIGD_RETRY_INTERVAL", "value": "1s"}
    patch = [{"op": "add", "path": "/spec/template/spec/containers/0/env/-", "value": quick}]
    patch += [{"op": "add", "path": "/spec/template/spec/containers/0/readinessProbe/periodSeconds", "value": 1}]
    kustomization = {
        "resources": [os.path.relpath(MANIFESTS, site)],
        "components": [os.path.relpath(MANIFESTS / it, site) for it in components],
        "configMapGenerator": [layouts],
        "patches": [{"target": {"kind": "DaemonSet"}, "patch": json.dumps(patch)}],
    }
    (site / "kustomization.yaml").write_text(json.dumps(kustomization))
    return site


@pytest.fixture(scope="module")
def site(plane):
    return write_site(plane, "site")


@pytest.fixture(scope="module")
def shared_node(boot_node, plane, site):
    node = boot_node(package=True)
    # With no namespace, an apply names what it lacks and starts nothing. The manual's next step mends that.
    assert f'namespaces "{NAMESPACE}" not found' in plane.run("kubectl", "apply", "-k", site, check=False).stderr
    plane.kubectl("apply", "-f", MANIFESTS / "namespace.yaml")
    plane.kubectl("apply", "-k", site)
    node.add_plugin()
    return node


def kubelet_run(node):
    return node.host.show("kubelet.service", "InvocationID")


def add_bystanders(node):
    """Pods on GPU 0 that a restart of kubelet would end while the plugin is away."""
    node.submit("running", SMALL)
    node.submit("in-init", SMALL, initContainers=[container("download", "/pause")])
    node.submit("after-init", SMALL, initContainers=[container("check", "true", SMALL)])
    node.await_running("running")
    node.await_running("in-init", "initContainerStatuses")
    node.await_running("after-init")


def assert_bystanders_run(node):
    phases = [node.pod(name)["status"]["phase"] for name in ("running", "in-init", "after-init")]
    assert phases == ["Running", "Pending", "Running"]


def test_these_tests_see_a_pod_that_is_rejected_or_loses_its_device(shared_node):
    node = shared_node
    node.start_from("thirds")
    node.run("robbed", THIRD)
    node.submit("rejected", WHOLE, nodeName=node.name)
    node.host.sim("destroy 1")
    eventually(lambda: set(node.harmed()) >= {"robbed", "rejected"}, "both count as harmed")
    node.remove("robbed", "rejected")
    node.change_to("halves")


def test_a_long_job_and_a_restart_of_the_agent_harm_no_bystander(node):
    node.start_from("halves")
    add_bystanders(node)
    kubelet, since, agent = kubelet_run(node), len(node.versions), node.agent_pod()
    node.hold_change("thirds")
    node.plane.call("DELETE", path_of(agent))
    # Longer than the 50 s after which a silent node is NotReady, or than the released agent stayed for a job.
    time.sleep(120 if LONG_RUN else 25)
    assert (node.labels()[DEPLOY + "device-plugin"], node.pods(PLUGIN), node.is_cordoned()) == (PAUSED, [], True)
    node.host.sim("release")
    node.await_success("thirds")

    versions = node.versions[since:]
    assert kubelet_run(node) == kubelet and all(map(node.is_ready, versions))
    assert all(is_closed(it) for it in versions if PAUSED in it["metadata"]["labels"].values())
    open_to_pods = [allocatable(it) for it in versions if not is_closed(it)]
    old, new = (resources_of(LAYOUTS[name]) for name in ("halves", "thirds"))
    # The plugin comes back to an open node, and registers its resources one by one.
    since_change = itertools.dropwhile(lambda it: it == old, open_to_pods)
    assert all(it.items() <= new.items() for it in since_change)
    assert_bystanders_run(node)


def test_an_allocated_device_is_busy_with_no_process_on_it(node):
    node.start_from("thirds")
    node.run("holder", THIRD)
    # kubelet does not report this one's device.
    node.submit("warming-up", None, initContainers=[container("warm", "use-device", THIRD)])
    node.await_running("warming-up", "initContainerStatuses")
    changes = len(node.host.changes())
    node.ask("halves")
    node.await_reason("GpuBusy", "pod default/holder")
    assert not node.is_cordoned()
    node.remove("holder")
    eventually(lambda: "holder" not in node.condition()["message"], "the agent sees that one has gone")
    node.await_reason("GpuBusy", "pod default/warming-up")
    assert len(node.host.changes()) == changes
    node.remove("warming-up")
    node.await_success("halves")


def test_a_dra_claim_on_a_gpu_blocks_and_one_on_another_device_does_not(node):
    node.start_from("thirds")
    node.add_dra_drivers("gpu.nvidia.com", "nic.example.com")
    node.submit_with_claim("gpu-claim", "gpu.nvidia.com")
    node.submit_with_claim("nic-claim", "nic.example.com")
    node.submit_with_claim("unprepared", "absent.example.com")
    node.await_running("gpu-claim")
    node.await_running("nic-claim")
    eventually(lambda: "startTime" in node.pod("unprepared")["status"], "kubelet admits the pod that has no driver")
    changes = len(node.host.changes())
    node.ask("halves")
    node.await_reason("GpuBusy", "pod default/gpu-claim, whose devices are not known because it has a DRA claim")
    assert "nic-claim" not in node.says() and "unprepared" not in node.says() and len(node.host.changes()) == changes
    driver = node.await_pod("dra")["metadata"]["uid"]
    node.remove("gpu-claim")
    node.await_success("halves")
    assert node.await_pod("dra")["metadata"]["uid"] != driver and node.pod("nic-claim")["status"]["phase"] == "Running"
    node.remove("nic-claim", "unprepared")
    node.plane.kubectl("-n", NAMESPACE, "delete", "daemonset", "dra")


def test_pods_created_around_a_change_all_run(node):
    node.start_from("halves")
    node.ask("thirds")
    node.submit("with-the-label", SMALL)
    node.submit("too-early", THIRD)
    eventually(lambda: node.labels()[DEPLOY + "device-plugin"] == PAUSED, "the plugin is paused")
    node.submit("in-the-pause", SMALL)
    eventually(lambda: node.state() == "success", "the state is success")
    node.submit("with-success", THIRD)
    for name in "with-the-label", "too-early", "in-the-pause", "with-success":
        node.await_running(name)
    node.await_success("thirds")


def test_a_pod_that_waits_through_a_rollback_is_admitted(node):
    node.start_from("thirds")
    node.host.sim("fault create-gi fail")
    node.hold_change("halves", call="destroy-gi")
    node.submit("waiting", SMALL)
    node.host.sim("release")
    node.await_reason("ApplyFailed")
    node.ask("thirds")
    node.await_running("waiting")
    node.await_success("thirds")


def test_a_layout_may_be_asked_for_as_soon_as_it_is_in_the_config_map(node, site):
    node.start_from("thirds")
    since = len(node.versions)
    node.plane.kubectl("apply", "-k", write_site(node.plane, "edited", layouts=LAYOUTS | {"new": LAYOUTS["thirds"]}))
    node.change_to("new")
    assert "failed" not in [it["metadata"]["labels"][STATE] for it in node.versions[since:]]
    node.change_to("thirds")
    node.plane.kubectl("apply", "-k", site)


def test_a_drain_that_waits_keeps_new_pods_off(node):
    node.start_from("thirds")
    node.set_agent(MIGD_DRAIN="wait")
    node.run("holder", THIRD)
    node.ask("halves")
    node.await_reason("Draining", "pod default/holder on GPU 1")
    node.submit("next", THIRD)
    eventually(lambda: "untolerated taint" in str(node.pod("next")["status"]), "the scheduler turns the pod away")
    assert (node.pod("holder")["status"]["phase"], node.labels()[DEPLOY + "device-plugin"]) == ("Running", "true")
    node.remove("holder")
    node.await_success("halves")
    node.set_agent(MIGD_DRAIN="none")


def test_an_eviction_takes_only_blocking_pods_and_keeps_their_budget(node, site):
    node.start_from("halves")
    with node.new_agent():
        node.plane.kubectl("apply", "-k", write_site(node.plane, "evicting", components=["evict"]))
    budget = {
        "metadata": {"name": "keep"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}},
    }
    budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
    node.plane.call("POST", budgets, budget)
    node.submit("bystander", SMALL)
    node.submit("plain", HALF, is_managed=True)
    node.submit("guarded", HALF, labels={"app": "guarded"}, is_managed=True)
    for name in "bystander", "plain", "guarded":
        node.await_running(name)

    node.ask("thirds")
    node.await_reason("Draining", "pod default/guarded is not evicted yet (Cannot evict pod as it would violate")
    assert not any("deletionTimestamp" in node.pod(name)["metadata"] for name in ("plain", "guarded"))
    node.plane.call("DELETE", f"{budgets}/keep")
    node.await_success("thirds")
    assert node.workloads() == ["bystander"] and len(node.events("PodEvicted")) == 2
    assert "migd_agent_evictions_total 2\n" in node.agent_page("/metrics")
    with node.new_agent():
        node.plane.kubectl("apply", "-k", site)
    node.plane.kubectl("delete", "-f", MANIFESTS / "evict/rbac.yaml")


def test_a_change_on_the_host_is_refused_while_the_agent_would_undo_it(node, ansible):
    node.start_from("thirds")
    said = refusals(node.host, ansible, 1, {"3g.40gb": 2}, "remove 2g --gpu 1")
    assert_all_say(said, "would undo", f"kubectl label node {node.name} nvidia.com/mig.config=")
    assert node.host.migctl("reapply")["result"] == "unchanged"


def unlabel(node):
    node.ask(None)
    eventually(lambda: node.state() is None, "the request is gone")
    eventually(lambda: not node.host.exists("/run/migd/followed-label.json"), "the daemon knows that")


def test_a_change_on_the_host_is_refused_by_a_pod_with_no_process_whether_or_not_kubelet_runs(node, ansible):
    node.start_from("thirds")
    node.run("holder", THIRD)
    unlabel(node)
    host, kubelet = node.host, kubelet_run(node)
    (blocker,) = host.migctl("plan 3g:2 --gpu 1")["blockers"]
    assert (blocker["kind"], blocker["holder"], blocker["gpu"]) == ("pod", "pod default/holder", 1)
    (row,) = [it for it in host.migctl("top")["instances"] if it["allocated_to"]]
    assert row["allocated_to"][0]["holder"] == "pod default/holder" and "pod default/holder" in host.out(
        "migctl status"
    )
    assert "pod default/holder" in host.out("migctl doctor", check=False) and "default/holder" not in host.out(
        "migctl report"
    )
    said = refusals(host, ansible, 1, {"3g.40gb": 2}, f"remove {row['uuids'][0]}")
    assert_all_say(said, "pod default/holder on GPU 1", "kubectl drain")
    assert kubelet_run(node) == kubelet

    # The pod outlives kubelet, and then only kubelet's checkpoint knows its device.
    node.give_pod_cgroup("holder")
    uid = node.pod("holder")["metadata"]["uid"]
    host.run("systemctl kill --kill-whom=main --signal=STOP kubelet")
    try:
        assert "kubelet cannot be asked" in host.migctl("apply 3g:2 --gpu 1", code=3)["error"]["message"]
    finally:
        host.run("systemctl kill --kill-whom=main --signal=CONT kubelet")
    host.run("systemctl stop kubelet")
    try:
        assert host.migctl("apply 3g:2 --gpu 1", code=3)["blockers"][0]["holder"] == f"pod {uid}"
    finally:
        host.run("systemctl start kubelet")
    eventually(
        lambda: host.migctl("plan 3g:2 --gpu 1")["blockers"][0]["holder"] == "pod default/holder", "kubelet is back"
    )

    waiting = host.spawn("migctl apply 3g:2 --gpu 1 --wait-idle 5m")
    eventually(lambda: (host.migctl("status", code=None)["job"] or {}).get("phase") == "wait-idle", "the job waits")
    node.remove("holder")
    assert waiting.wait(120) == 0
    eventually(lambda: node.allocatable() == resources_of(LAYOUTS["halves"]), "the node offers the new devices")


def test_a_change_of_another_gpu_never_restarts_kubelet_under_a_pod_nor_leaves_dead_devices_advertised(node, ansible):
    node.start_from("thirds")
    node.run("bystander", SMALL)
    unlabel(node)
    kubelet = kubelet_run(node)
    said = refusals(node.host, ansible, 1, {"3g.40gb": 2}, "remove 2g --gpu 1", without="drop-in")
    assert_all_say(said, "pod default/bystander on GPU 0", "would restart kubelet.service")
    assert "would hand out" in node.host.migctl("apply all-on-demand --gpu 1", code=3)["error"]["message"]

    node.host.write("/etc/migd/layouts.d/site.yaml", layout_file({"日本語": LAYOUTS["halves"]}))
    node.host.migctl("apply --no-manage-clients 日本語")
    node.await_reason("LayoutVerified", "layout 日本語")
    assert node.allocatable() == resources_of(LAYOUTS["halves"])
    assert node.labels()["nvidia.com/migd.layout"] and kubelet_run(node) == kubelet
    node.host.run("rm /etc/migd/layouts.d/site.yaml")


def test_a_leased_instance_is_not_awaited_and_is_reported_once_a_plugin_offers_it(node):
    node.start_from("halves")
    layouts = yaml.safe_load(layout_file({"pool": [{"1g.10gb": 7}, {"3g.40gb": 1}]}))
    layouts["mig-configs"]["pool"][1]["on-demand"] = True
    node.host.write("/etc/migd/layouts.d/pool.yaml", yaml.safe_dump(layouts))
    node.set_agent(MIGD_POOLS_HIDDEN="true")  # This plugin sees them all the same.
    node.change_to("pool")
    uuid = node.host.migctl("acquire 2g --name infer")["uuid"]
    # Coming back from another reason, the agent judges afresh what the node advertises.
    node.ask("absent")
    node.await_reason("InvalidLayout")
    node.change_to("pool")

    node.plane.call("DELETE", path_of(node.await_pod(PLUGIN)))
    eventually(lambda: THIRD in node.allocatable(), "the new plugin advertises the leased instance")
    node.await_reason("LeaseAdvertised", uuid)
    node.host.migctl("release infer")
    node.await_success("pool")
    assert node.allocatable() == {SMALL: 7, HALF: 1}
    node.change_to("halves")
    node.host.run("rm /etc/migd/layouts.d/pool.yaml")


def test_kubelet_keeps_its_boot_gate_when_no_client_is_stopped(node):
    node.host.configure("[clients]\nstop = []")
    after = node.host.show("kubelet.service", "After").split()
    node.host.configure("")
    assert "mig-ready.service" in after


def test_seeded_changes_harm_no_pod_while_pods_arrive_and_the_agent_is_killed(node):
    node.start_from("halves")
    node.set_agent(MIGD_DRAIN="wait")
    node.host.sim("delays create-gi=0.3 destroy-gi=0.3")
    seed = int(os.environ.get("MIGD_SEED", 1))
    since, done, kills = len(node.pod_versions), threading.Event(), 0

    def submit_pods(dice):
        for number in itertools.count():
            if done.wait(dice.uniform(0.2, 1.5)):
                return
            pods = node.plane.call("GET", "/api/v1/namespaces/default/pods")["items"]
            waiting = sorted((it for it in pods if "nodeName" not in it["spec"]), key=lambda it: it["metadata"]["name"])
            for pod in waiting[:-5] + [it for it in pods if it["status"]["phase"] == "Succeeded"]:
                node.plane.request("DELETE", path_of(pod))
            node.submit(f"job-{number:05}", dice.choice([SMALL, SMALL, HALF, THIRD]), seconds=dice.randint(1, 8))

    submitter = threading.Thread(target=submit_pods, args=[random.Random(seed)])
    submitter.start()
    try:
        dice, layout = random.Random(seed), "halves"
        for _ in range(30 if LONG_RUN else 3):
            layout = dice.choice([name for name in LAYOUTS if name != layout])
            node.ask(layout)
            # A kill some time into one of the change's stages.
            stage = dice.choice(["Draining", "PausingClients", "Applying", "WaitingForPlugin"])
            ends = f"LayoutVerified the GPUs hold layout {layout}"
            eventually(
                lambda ends=ends, stage=stage: stage in node.says() or ends in node.says(), f"{stage} or success"
            )
            time.sleep(dice.uniform(0, 2))
            node.kill_agent()
            kills += 1
            node.await_success(layout)
            assert node.harmed(since) == {}
            time.sleep(dice.uniform(0, 4))
    finally:
        done.set()
        submitter.join()
    ran = {it["metadata"]["name"] for it in node.pod_versions[since:] if it["status"]["phase"] == "Succeeded"}
    ran = [name for name in ran if name.startswith("job-")]
    print(f"seed {seed}: {kills} changes and kills, {len(ran)} pods ran to their end")
    assert len(ran) >= kills
    node.host.sim("delays none")
    node.set_agent(MIGD_DRAIN="none")


def test_deleting_the_kustomization_during_a_job_leaves_nothing_paused(node, site):
    node.start_from("halves")
    node.hold_change("thirds")
    refused = node.plane.run("kubectl", "delete", "-k", site, check=False)
    assert f"Node {node.name} is in the middle of a MIG change" in refused.stderr
    eventually(lambda: "deletionTimestamp" in node.await_pod("mig-node-agent")["metadata"], "the agent is told to stop")
    node.host.sim("release")
    eventually(lambda: not node.pods("mig-node-agent"), "the agent has stopped")
    node.await_success("thirds")
    assert RECORD not in node.read()["metadata"].get("annotations", {})

    eventually(
        lambda: node.plane.run("kubectl", "delete", "--ignore-not-found", "-k", site, check=False).returncode == 0,
        "the rest goes",
    )
    assert "mig-node-agent" not in node.plane.kubectl("get", "clusterroles,serviceaccounts", "-A", "-o", "name")
    assert node.pods(PLUGIN), "the operator's namespace stays"
    node.plane.kubectl("apply", "-k", site)
