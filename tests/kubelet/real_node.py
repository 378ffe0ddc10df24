"""A Node with a real kubelet and containerd, on a test host, and every pod that it has ever had."""

import os
import re
import socket
from collections import Counter, defaultdict
from contextlib import contextmanager

import yaml

from cluster_node import DEPLOY, PLUGIN, NodeView, controller, path_of
from control_plane import KUBELET_NODE, NAMESPACE, Relay, free_ports
from testhost import SCRIPT, checked, eventually

SMALL, HALF, THIRD, WHOLE = "mig-1g.10gb", "mig-3g.40gb", "mig-2g.20gb", "gpu"
# The first two share GPU 0.
LAYOUTS = {
    "halves": [{"1g.10gb": 7}, {"3g.40gb": 2}],
    "thirds": [{"1g.10gb": 7}, {"2g.20gb": 3}],
    "mixed": [{"1g.10gb": 4, "3g.40gb": 1}, {"3g.40gb": 1, "2g.20gb": 2}],
    "small": [{"1g.10gb": 7}, {"1g.10gb": 3, "3g.40gb": 1}],
}
# A long run makes every change that the manual reports. Otherwise there are a few.
LONG_RUN = bool(os.environ.get("MIGD_LONG_RUN"))


def layout_file(layouts=LAYOUTS):
    def entries(gpus):
        return [{"devices": [index], "mig-enabled": True, "mig-devices": it} for index, it in enumerate(gpus)]

    return yaml.safe_dump({"version": "v1", "mig-configs": {name: entries(gpus) for name, gpus in layouts.items()}})


def resources_of(gpus):
    return {f"mig-{profile}": count for profile, count in sum(map(Counter, gpus), Counter()).items()}


def allocatable(node):
    found = node["status"].get("allocatable", {}).items()
    return {name.removeprefix("nvidia.com/"): int(count) for name, count in found if "nvidia" in name and count != "0"}


def container(name, command, resource=None, mounts=("/usr", "/var/lib/nvml-sim")):
    """Runs one of the node's programs, beside the simulated driver."""
    return {
        "name": name,
        "image": "busybox:1",
        "command": command.split(),
        "env": [{"name": "PATH", "value": "/usr/bin:/bin"}],
        "resources": {"limits": {f"nvidia.com/{resource}": 1} if resource else {}},
        "volumeMounts": [{"name": re.sub(r"[^a-z]", "", path), "mountPath": path} for path in mounts],
    }


def pod_spec(*containers, **more):
    mounts = {it["name"]: it["mountPath"] for each in containers for it in each["volumeMounts"]}
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in mounts.items()]
    common = {"terminationGracePeriodSeconds": 5, "automountServiceAccountToken": False}
    return {"containers": list(containers), "volumes": volumes, **common, **more}


class RealNode(NodeView):
    def __init__(self, plane, host, layer, folder, status_seconds=3):
        """Allocatable lags behind the plugin by up to `status_seconds`. kubelet's default is 10."""
        super().__init__(plane, KUBELET_NODE, [])
        self.host, self.folder = host, folder
        self.pod_versions = []
        plane.watch("nodes", lambda _, node: self.versions.append(node))
        plane.watch("pods", lambda _, pod: self.pod_versions.append(pod))

        (port,) = free_ports(1)
        self.relays = [
            Relay(plane.port, socket.create_server(str(folder / "api-server"), family=socket.AF_UNIX)),
            Relay(folder / "kubelet", socket.create_server(("127.0.0.1", port))),
        ]
        labels = f"nvidia.com/gpu.present=true,{DEPLOY}device-plugin=true"
        flags = f"--hostname-override={self.name} --node-ip=10.0.0.1 --port={port} --node-labels={labels}"
        flags += f" --node-status-update-frequency={status_seconds}s"
        host.write("/etc/default/kubelet", f"PORT={port}\nFLAGS={flags}\n")
        host.write("/etc/kubernetes/kubelet.conf", plane.kubeconfig(plane.kubelet_token, 443, "10.0.0.1"))
        host.write("/etc/resolv.conf", "")
        host.layers.insert(0, layer)
        self.boot()

    def boot(self):
        # An overlay cannot lie on the host's own overlay.
        binds = [f"--bind={self.folder}:/relays"]
        for name in "containerd", "kubelet":
            (self.host.folder / name).mkdir(exist_ok=True)
            binds.append(f"--bind={self.host.folder / name}:/var/lib/{name}")
        layers = {"TESTHOST_LAYERS": ":".join(map(str, self.host.layers))}
        checked([SCRIPT, "boot", self.host.name, "--system-call-filter=@keyring", *binds], env=os.environ | layers)
        self.host.powered = True
        self.host.wait_boot()
        eventually(lambda: self.versions and self.is_ready(self.versions[-1]), "the Node is ready")

    def close(self):
        for relay in self.relays:
            relay.close()

    @staticmethod
    def is_ready(thing):
        return any(it["type"] == "Ready" and it["status"] == "True" for it in thing["status"].get("conditions", []))

    def allocatable(self):
        return allocatable(self.read())

    def says(self):
        return "{reason} {message}".format_map(defaultdict(str, self.condition()))

    def change_to(self, layout):
        self.ask(layout)
        self.await_success(layout)

    def start_from(self, layout):
        """Brings the shared node to a layout, with an agent that is up."""
        self.agent_pod()
        self.ask(layout)
        # With no request before, the condition may say this layout already.
        eventually(lambda: self.state() == "success", "the agent has met a request")
        self.await_success(layout)

    def await_success(self, layout):
        """Also checks that the very version of the Node that first said so advertised the layout."""
        super().await_success(layout)
        self.history()
        said = [it["metadata"]["labels"].get("nvidia.com/mig.config.state") == "success" for it in self.versions]
        first = len(said) - said[::-1].index(False)
        if layout in LAYOUTS:
            assert allocatable(self.versions[first]) == resources_of(LAYOUTS[layout])

    # Pods

    def add_plugin(self, namespace=NAMESPACE, labels=None, selector=None):
        """By default, with the pod label and node selector that the GPU Operator gives it."""
        labels = labels or {"app": PLUGIN}
        mounts = ("/usr", "/var/lib/nvml-sim", "/var/lib/kubelet/device-plugins")
        plugin = container("plugin", "device-plugin", mounts=mounts)
        plugin["env"] += [{"name": "MIG_STRATEGY", "value": "mixed"}]
        plugin["env"] += [{"name": "DEVICE_DISCOVERY_STRATEGY", "value": "nvml"}]
        spec = pod_spec(plugin, nodeSelector={DEPLOY + "device-plugin": "true"} if selector is None else selector)
        self.add_daemon_set(PLUGIN, spec, labels, namespace)
        eventually(self.allocatable, "the plugin advertises devices")

    def add_daemon_set(self, name, spec, labels, namespace=NAMESPACE):
        template = {"metadata": {"labels": labels}, "spec": spec}
        daemon_set = {"metadata": {"name": name}, "spec": {"selector": {"matchLabels": labels}, "template": template}}
        self.plane.call("POST", f"/apis/apps/v1/namespaces/{namespace}/daemonsets", daemon_set)

    def add_dra_drivers(self, *drivers):
        """One pod that serves these DRA drivers, with the node selector that the GPU Operator gives NVIDIA's."""
        gpus = container(
            "gpus", f"dra-driver {' '.join(drivers)}", mounts=("/usr", "/var/lib/kubelet/plugins_registry")
        )
        self.label({DEPLOY + "dra-driver": "true"})
        self.add_daemon_set("dra", pod_spec(gpus, nodeSelector={DEPLOY + "dra-driver": "true"}), {"app": "dra"})
        # kubelet tries a pod whose driver it lacks again only a minute later.
        eventually(
            lambda: self.pod_log("dra").count("registered") == len(drivers), "kubelet has registered the drivers"
        )

    def submit_with_claim(self, name, driver):
        """Offers one device of a DRA driver, and hands the scheduler a pod that claims it."""
        api, named = "/apis/resource.k8s.io/v1", {"metadata": {"name": name}}
        selector = {"cel": {"expression": f"device.driver == '{driver}'"}}
        self.plane.call("POST", f"{api}/deviceclasses", named | {"spec": {"selectors": [selector]}})
        pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
        offer = {"driver": driver, "nodeName": self.name, "pool": pool, "devices": [{"name": name}]}
        self.plane.call("POST", f"{api}/resourceslices", named | {"spec": offer})
        devices = {"requests": [{"name": "one", "exactly": {"deviceClassName": name}}]}
        self.plane.call("POST", f"{api}/namespaces/default/resourceclaims", named | {"spec": {"devices": devices}})
        work = container("work", "/pause") | {"resources": {"claims": [{"name": "one"}]}}
        spec = pod_spec(work, resourceClaims=[{"name": "one", "resourceClaimName": name}])
        self.plane.call("POST", "/api/v1/namespaces/default/pods", named | {"spec": spec})

    def submit(self, name, resource, seconds="", labels=None, is_managed=False, **more):
        """Hands the scheduler a pod that fails if it loses its device."""
        work = container("work", f"use-device {seconds}" if resource else "/pause", resource)
        pod = {"metadata": {"name": name, "labels": labels}, "spec": pod_spec(work, restartPolicy="Never", **more)}
        pod["metadata"] |= controller(self.plane, name) if is_managed else {}
        self.plane.call("POST", "/api/v1/namespaces/default/pods", pod)

    def run(self, name, resource, **options):
        self.submit(name, resource, **options)
        self.await_running(name)

    def pod(self, name):
        response = self.plane.request("GET", f"/api/v1/namespaces/default/pods/{name}")
        return response.json() if response.ok else None

    def await_running(self, name, containers="containerStatuses"):
        def runs():
            status = self.pod(name)["status"]
            assert status["phase"] != "Failed", status
            return any("running" in it["state"] for it in status.get(containers, []))

        eventually(runs, f"pod {name} runs")

    def give_pod_cgroup(self, name):
        """Puts a pod where kubelet would, which it cannot on a test host. migd knows a pod by its cgroup."""
        pod = self.pod(name)
        folder = f"/sys/fs/cgroup/kubepods/pod{pod['metadata']['uid']}"
        self.host.run(f"mkdir -p {folder} && echo {self.pid_of(pod)} >{folder}/cgroup.procs")

    def pid_of(self, pod):
        task = pod["status"]["containerStatuses"][0]["containerID"].split("/")[-1]
        return next(line.split()[1] for line in self.host.out("ctr -n k8s.io task list").splitlines() if task in line)

    def remove(self, *names):
        for name in names:
            self.plane.request("DELETE", f"/api/v1/namespaces/default/pods/{name}")
        eventually(lambda: not any(map(self.pod, names)), f"{names} are gone")

    def workloads(self):
        return [it["metadata"]["name"] for it in self.plane.call("GET", "/api/v1/namespaces/default/pods")["items"]]

    def pod_log(self, app):
        return self.plane.run("kubectl", "-n", NAMESPACE, "logs", "-l", f"app={app}", check=False).stdout

    def pod_events(self, namespace, reason):
        return self.plane.call("GET", f"/api/v1/namespaces/{namespace}/events?fieldSelector=reason={reason}")["items"]

    def harmed(self, since=0):
        """The workloads that failed admission, lost their device or restarted, each with its status."""
        found = {}
        for pod in self.pod_versions[since:]:
            metadata, status = pod["metadata"], pod["status"]
            containers = status.get("containerStatuses", []) + status.get("initContainerStatuses", [])
            restarted = any(it["restartCount"] for it in containers)
            failed = status["phase"] == "Failed" and ("deletionTimestamp" not in metadata or "lost" in str(status))
            if metadata["namespace"] == "default" and (failed or restarted):
                found[metadata["name"]] = status.get("message") or containers
        return found

    # The agent

    def agent_pod(self):
        def ready():
            pods = self.pods("mig-node-agent")
            return len(pods) == 1 and self.is_ready(pods[0]) and "deletionTimestamp" not in pods[0]["metadata"] and pods

        return eventually(ready, "the agent's pod is ready")[0]

    def agent_page(self, path):
        """One of the agent's HTTP pages, fetched on the node."""
        return self.host.run(f"busybox wget -qO- http://{self.agent_pod()['status']['podIP']}:9402{path}").stdout

    def kill_agent(self):
        """SIGKILLs the agent. Its pod goes too, because kubelet would restart it later each time."""
        pod = self.await_pod("mig-node-agent")
        for status in pod["status"].get("containerStatuses", []):
            task = status.get("containerID", "none").split("/")[-1]
            self.host.run(f"ctr -n k8s.io task kill --signal KILL {task}", check=False)
        self.plane.request("DELETE", path_of(pod), {"gracePeriodSeconds": 1})

    @contextmanager
    def new_agent(self):
        """Waits for the pod that the block's change to the DaemonSet brings."""
        old = self.agent_pod()["metadata"]["uid"]
        yield
        eventually(lambda: self.agent_pod()["metadata"]["uid"] != old, "the agent's pod is replaced")

    def set_agent(self, **variables):
        words = [f"{name}={value}" for name, value in variables.items()]
        with self.new_agent():
            self.plane.kubectl("-n", NAMESPACE, "set", "env", "daemonset/mig-node-agent", "--containers=agent", *words)

    def hold_change(self, layout, call="create-gi"):
        """Asks for a layout, and returns while the driver is in the middle of it."""
        self.host.sim(f"fault {call} pause")
        self.ask(layout)
        self.host.sim("wait-paused 100")

    def logs(self):
        """The end of what each container outside `default` has logged, for a failed test."""
        files = sorted(self.host.disk.glob("var/log/pods/*/*/*.log"), key=os.path.getmtime)
        tails = [(it.parts[-3], it.read_text(errors="replace").splitlines()[-40:]) for it in files]
        return "\n".join(f"{pod}: {line}" for pod, lines in tails if not pod.startswith("default_") for line in lines)
