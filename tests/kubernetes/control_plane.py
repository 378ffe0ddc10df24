"""A real Kubernetes control plane on loopback: etcd, the API server, the DaemonSet controller and the scheduler."""

import json
import os
import secrets
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import requests

from testhost import PROJECT, eventually

MANIFESTS = PROJECT / "kubernetes"
CACHE = Path(os.environ.get("MIGD_TOOLS") or Path.home() / ".cache/migd-tools")
TOOLS = CACHE / "kubernetes/bin"
CHART = MANIFESTS / "chart"
NAMESPACE = "gpu-operator"
AGENT_USER = f"system:serviceaccount:{NAMESPACE}:mig-node-agent"
# The Node that has kubelet's credentials. The API server finds a real kubelet under this name.
KUBELET_NODE = "localhost"


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [it.getsockname()[1] for it in sockets]
    for it in sockets:
        it.close()
    return ports


class ControlPlane:
    def __init__(self, folder):
        self.folder = folder
        self.servers = []
        self.admin_token, self.kubelet_token = secrets.token_hex(), secrets.token_hex()
        self.ca_file = folder / "certs/apiserver.crt"
        self.etcd_port, self.peer_port, self.port = free_ports(3)
        self.local = threading.local()

    def start(self, real_kubelet=False):
        """Without a real kubelet, nothing may judge whether a Node is ready."""
        assert (TOOLS / "kube-apiserver").exists(), f"{TOOLS} is empty: run tests/kubernetes/fetch-servers"
        folder, etcd = self.folder, f"http://127.0.0.1:{self.etcd_port}"
        subprocess.run(["openssl", "genrsa", "-out", folder / "sa.key", "2048"], check=True, capture_output=True)
        (folder / "tokens.csv").write_text(
            f"{self.admin_token},admin,1,system:masters\n"
            f"{self.kubelet_token},system:node:{KUBELET_NODE},2,system:nodes\n"
        )
        rules = [{"level": "Metadata", "users": [AGENT_USER]}, {"level": "None"}]
        (folder / "audit.json").write_text(
            json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules})
        )
        self.serve(
            "etcd",
            f"--data-dir=etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} "
            f"--listen-peer-urls=http://127.0.0.1:{self.peer_port}",
        )
        self.serve_api(self.port, real_kubelet)
        (folder / "admin").write_text(self.kubeconfig(self.admin_token, self.port))
        common = "--kubeconfig=admin --leader-elect=false --secure-port=0 --kube-api-qps=500 --kube-api-burst=500"
        controllers = "daemonset,serviceaccount,garbagecollector,disruption"
        if real_kubelet:
            controllers += ",root-ca-cert-publisher,nodelifecycle,job,replicaset"
        self.serve("kube-controller-manager", f"{common} --controllers={controllers} --root-ca-file={self.ca_file}")
        self.serve("kube-scheduler", common)

    def serve_api(self, port, real_kubelet=False):
        """Starts an API server, of which a cluster may have several."""
        self.serve(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self.etcd_port} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
            f"--secure-port={port} "
            "--endpoint-reconciler-type=none --cert-dir=certs --service-cluster-ip-range=10.0.0.0/24 "
            "--service-account-key-file=sa.key --service-account-signing-key-file=sa.key "
            "--service-account-issuer=https://localhost --token-auth-file=tokens.csv --authorization-mode=Node,RBAC "
            "--enable-admission-plugins=NodeRestriction --kubelet-preferred-address-types=Hostname "
            f"--disable-admission-plugins={'' if real_kubelet else 'TaintNodesByCondition'} "
            "--allow-privileged --audit-policy-file=audit.json --audit-log-path=audit.log",
        )
        eventually(lambda: self.is_ready(port), f"the API server is ready; see {self.folder}")

    @contextmanager
    def second_api_server(self):
        """Gives the port of a new API server. Its cache of changes begins now."""
        (port,) = free_ports(1)
        self.serve_api(port)
        try:
            yield port
        finally:
            with self.servers.pop() as server:
                server.kill()

    def serve(self, program, flags):
        with open(self.folder / f"{program}.log", "a") as log:
            command = [TOOLS / program, *flags.split()]
            self.servers.append(subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log))

    def stop(self):
        for server in reversed(self.servers):
            server.kill()
            server.wait()

    def is_ready(self, port):
        assert all(server.poll() is None for server in self.servers), f"a server ended; see {self.folder}"
        with suppress(OSError):
            return self.request("GET", "/readyz", port=port).ok

    def kubeconfig(self, token, port, address="127.0.0.1"):
        ca = subprocess.check_output(["base64", "-w0", self.ca_file], text=True)
        cluster = {"server": f"https://{address}:{port}", "certificate-authority-data": ca}
        return json.dumps(
            {
                "apiVersion": "v1",
                "kind": "Config",
                "current-context": "test",
                "clusters": [{"name": "test", "cluster": cluster}],
                "users": [{"name": "test", "user": {"token": token}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            }
        )

    def run(self, program, *arguments, check=True):
        """Runs a client as the cluster's administrator."""
        environment = {"KUBECONFIG": str(self.folder / "admin"), "HOME": str(self.folder)}
        options = {"cwd": self.folder, "env": environment, "capture_output": True, "text": True, "timeout": 400}
        result = subprocess.run([TOOLS / program, *arguments], **options)
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def kubectl(self, *arguments):
        return self.run("kubectl", *arguments).stdout

    def helm(self, *arguments):
        return self.run("helm", "--namespace", NAMESPACE, *arguments).stdout

    def request(self, method, path, body=None, token=None, stream=False, port=None):
        if not hasattr(self.local, "session"):
            self.local.session = requests.Session()
            self.local.session.trust_env = False
        headers = {
            "Authorization": f"Bearer {token or self.admin_token}",
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
        }
        options = {"headers": headers, "verify": str(self.ca_file), "stream": stream, "timeout": None if stream else 60}
        url = f"https://127.0.0.1:{port or self.port}{path}"
        return self.local.session.request(method, url, json=body, **options)

    def call(self, method, path, body=None):
        response = self.request(method, path, body)
        assert response.ok, response.text
        return response.json()

    def watch(self, resource, handle):
        """Calls `handle` with each change from now on, on a thread that ends with the API server."""
        version = self.call("GET", f"/api/v1/{resource}")["metadata"]["resourceVersion"]

        def follow():
            with suppress(OSError):
                path = f"/api/v1/{resource}?watch=1&timeoutSeconds=86400&resourceVersion={version}"
                for event in map(json.loads, self.request("GET", path, stream=True).iter_lines(chunk_size=None)):
                    assert event["type"] != "ERROR", event
                    handle(event["type"], event["object"])

        threading.Thread(target=follow, daemon=True).start()

    def audited(self, node, stage):
        """The audit log's entries for the agent of a node."""
        lines = (self.folder / "audit.log").read_text().split("\n")[:-1]
        entries = [json.loads(line) for line in lines if f'node-name":["{node}"]' in line]
        return [it for it in entries if it["stage"] == stage]

    def agent_requests(self, node):
        """What the agent of a node has asked."""
        return [(it["verb"], it["requestURI"]) for it in self.audited(node, "RequestReceived")]


class Relay:
    """Passes connections on to a loopback port or a Unix socket, so that a test can cross or cut the network."""

    def __init__(self, target, listener):
        self.target, self.listener = target, listener
        self.connections = []
        self.is_cut = False
        self.refused = 0
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                if self.is_cut:
                    self.refused += 1
                    near.close()
                    continue
                far = self.connect()
                self.connections += [near, far]
                for ends in (near, far), (far, near):
                    if ends[0].family == socket.AF_INET:
                        ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self.copy, args=ends, daemon=True).start()

    def connect(self):
        if isinstance(self.target, int):
            return socket.create_connection(("127.0.0.1", self.target))
        far = socket.socket(socket.AF_UNIX)
        far.connect(str(self.target))
        return far

    @staticmethod
    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        self.is_cut = True
        while self.connections:
            with self.connections.pop() as connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self.is_cut = False

    def close(self):
        self.cut()
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
