"""A Node as the cluster sees it, and the one part that the tests play: kubelet starting and ending its pods."""

import time
from collections import defaultdict
from itertools import groupby

from control_plane import MANIFESTS, NAMESPACE
from testhost import eventually

REQUEST = "nvidia.com/mig.config"
STATE = "nvidia.com/mig.config.state"
DEPLOY = "nvidia.com/gpu.deploy."
PAUSED = "paused-for-mig-change"
RECORD = "nvidia.com/migd.pause"
CORDON = "nvidia.com/migd.cordon"
BOOT = "nvidia.com/migd.boot"
OWN_TAINT = {"key": "nvidia.com/migd.draining", "effect": "NoSchedule"}
DIGEST = "nvidia.com/migd.digest"
TAINT = {"key": "startup-taint.cluster-autoscaler.kubernetes.io/mig", "effect": "NoSchedule"}
PLUGIN, EXPORTER, VALIDATOR = "nvidia-device-plugin-daemonset", "nvidia-dcgm-exporter", "nvidia-operator-validator"
OPERATOR_PODS = {PLUGIN: "device-plugin", EXPORTER: "dcgm-exporter", VALIDATOR: "operator-validator"}
CONTAINERS = [{"name": "main", "image": "none"}]


def create_daemon_set(plane, app, deploy_label, namespace=NAMESPACE, tolerations=(), **more):
    pod = {"nodeSelector": {DEPLOY + deploy_label: "true"}, "containers": CONTAINERS, "tolerations": list(tolerations)}
    spec = {
        "selector": {"matchLabels": {"app": app}},
        "template": {"metadata": {"labels": {"app": app}}, "spec": pod | more},
    }
    plane.call("POST", f"/apis/apps/v1/namespaces/{namespace}/daemonsets", {"metadata": {"name": app}, "spec": spec})


def deploy(plane):
    """The shipped manifests, and DaemonSets with the labels and selectors of the GPU Operator's."""
    plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
    plane.kubectl("apply", "--kustomize", MANIFESTS)
    for app, label in {**OPERATOR_PODS, "nvidia-mig-manager": "mig-manager"}.items():
        create_daemon_set(plane, app, label)
    create_daemon_set(plane, "third-party", "client", namespace="default")


def controller(plane, name):
    """An owner that makes a pod count as managed, and that does not replace it."""
    owner = plane.call("POST", "/api/v1/namespaces/default/configmaps", {"metadata": {"generateName": f"{name}-"}})
    reference = {key: owner["metadata"][key] for key in ("name", "uid")}
    return {"ownerReferences": [reference | {"apiVersion": "v1", "kind": "ConfigMap", "controller": True}]}


def app_of(pod):
    labels = pod["metadata"].get("labels", {})
    return labels.get("app") or labels.get("app.kubernetes.io/name")


def path_of(pod):
    return "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])


def is_closed(node):
    return node["spec"].get("unschedulable", False) or OWN_TAINT in node["spec"].get("taints", [])


class Kubelets:
    """Ends each pod that is asked to end, and keeps every version of every Node."""

    def __init__(self, plane):
        self.plane = plane
        self.processes = {}
        self.stuck = set()
        self.versions = defaultdict(list)
        plane.watch("pods", self.on_pod)
        plane.watch("nodes", lambda _, node: self.versions[node["metadata"]["name"]].append(node))

    def on_pod(self, change, pod):
        if change != "DELETED" and "deletionTimestamp" in pod["metadata"] and pod["metadata"]["uid"] not in self.stuck:
            self.end(pod)

    def end(self, pod):
        if process := self.processes.pop(pod["metadata"]["uid"], None):
            process.kill()
            process.wait()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}}
        self.plane.request("DELETE", path_of(pod), options)


class NodeView:
    """Reads and labels a Node. `versions` is filled by a watch."""

    def __init__(self, plane, name, versions):
        self.plane, self.name, self.versions = plane, name, versions
        self.path = f"/api/v1/nodes/{name}"

    def read(self):
        return self.plane.call("GET", self.path)

    def labels(self):
        return self.read()["metadata"]["labels"]

    def label(self, labels):
        self.plane.call("PATCH", self.path, {"metadata": {"labels": labels}})

    def ask(self, layout):
        self.label({REQUEST: layout})

    def state(self):
        return self.labels().get(STATE)

    def observed(self):
        labels = self.labels()
        return tuple(labels.get(f"nvidia.com/migd.{key}") for key in ("state", "mode", "layout"))

    def taints(self):
        return self.read()["spec"].get("taints", [])

    def condition(self):
        return next((it for it in self.read()["status"].get("conditions", []) if it["type"] == "MigLayoutReady"), {})

    def await_reason(self, reason, saying=""):
        def found():
            condition = self.condition()
            return condition.get("reason") == reason and saying in condition.get("message", "") and condition

        return eventually(found, f"the condition says {reason} {saying}")

    def await_success(self, layout):
        assert self.await_reason("LayoutVerified", f"layout {layout}")["status"] == "True"
        assert self.state() == "success"
        self.assert_resumed()
        assert not self.is_cordoned()

    def is_cordoned(self):
        node = self.read()
        return is_closed(node) or CORDON in node["metadata"].get("annotations", {})

    def await_released(self):
        eventually(lambda: not self.is_cordoned(), "the cordon is lifted")
        self.assert_resumed()

    def assert_resumed(self):
        metadata = self.read()["metadata"]
        assert PAUSED not in metadata["labels"].values()
        assert RECORD not in metadata.get("annotations", {})

    def history(self):
        """The labels of every version of the Node so far."""
        newest, versions = self.read()["metadata"]["resourceVersion"], self.versions
        eventually(lambda: any(it["metadata"]["resourceVersion"] == newest for it in versions), "the watch catches up")
        return [version["metadata"]["labels"] for version in versions]

    def states(self):
        return [state for state, _ in groupby(labels.get(STATE) for labels in self.history()) if state]

    def pauses(self):
        return sum(value == PAUSED for value, _ in groupby(it[DEPLOY + "device-plugin"] for it in self.history()))

    def events(self, reason):
        selector = f"involvedObject.name={self.name},reason={reason}"
        return self.plane.call("GET", f"/api/v1/namespaces/default/events?fieldSelector={selector}")["items"]

    def await_event(self, reason):
        return eventually(lambda: self.events(reason), f"an Event {reason}")[0]

    def all_pods(self):
        return self.plane.call("GET", f"/api/v1/pods?fieldSelector=spec.nodeName={self.name}")["items"]

    def pods(self, app):
        return [pod for pod in self.all_pods() if app_of(pod) == app]

    def await_pod(self, app):
        return eventually(lambda: self.pods(app), f"a pod {app} is on the node")[0]


class Node(NodeView):
    """A Node that no kubelet stands behind."""

    def __init__(self, plane, kubelets, name, labels, taints):
        super().__init__(plane, name, kubelets.versions[name])
        self.kubelets = kubelets
        deployed = {DEPLOY + label: "true" for label in OPERATOR_PODS.values()}
        node = {
            "metadata": {"name": name, "labels": {"nvidia.com/gpu.present": "true", **deployed, **labels}},
            "spec": {"taints": taints},
            "status": {"allocatable": {"cpu": "8", "memory": "8Gi", "pods": "100"}},
        }
        plane.call("POST", "/api/v1/nodes", node)
        self.agent_pod = self.await_pod("mig-node-agent")
        if not taints:
            for app in OPERATOR_PODS:
                self.await_pod(app)

    def delete(self):
        self.plane.request("DELETE", self.path)
        for pod in self.all_pods():
            self.kubelets.end(pod)

    def token(self):
        """What kubelet would give the pod of the shipped DaemonSet."""
        pod = {"apiVersion": "v1", "kind": "Pod", "name": self.agent_pod["metadata"]["name"]}
        path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/mig-node-agent/token"
        return self.plane.call("POST", path, {"spec": {"boundObjectRef": pod}})["status"]["token"]

    def add_pod(self, app, namespace="default", containers=CONTAINERS, is_managed=False, **more):
        metadata = {"name": f"{app}-{self.name}", "labels": {"app": app}}
        metadata |= controller(self.plane, app) if is_managed else {}
        pod = {"metadata": metadata, "spec": {"nodeName": self.name, "containers": containers, **more}}
        return self.plane.call("POST", f"/api/v1/namespaces/{namespace}/pods", pod)

    def run_as_kubelet(self, pod, since=None):
        """Reports the pod's container as started, by default now."""
        started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(since))
        container = {**CONTAINERS[0], "imageID": "", "ready": True, "restartCount": 0}
        status = {"containerStatuses": [container | {"state": {"running": {"startedAt": started}}}]}
        self.plane.call("PATCH", path_of(pod) + "/status", {"status": status})

    def advertise(self, devices):
        """Reports these counts as allocatable, as kubelet does for a device plugin."""
        self.plane.call("PATCH", f"{self.path}/status", {"status": {"allocatable": devices}})

    def make_stuck(self, app):
        pod = self.await_pod(app)
        self.kubelets.stuck.add(pod["metadata"]["uid"])
        return pod
