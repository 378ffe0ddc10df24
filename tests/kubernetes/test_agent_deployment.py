"""Manifests, credentials, settings, and what an idle agent costs."""

import subprocess

import pytest

from cluster_node import REQUEST, VALIDATOR, Node, path_of
from control_plane import AGENT_USER, MANIFESTS, NAMESPACE
from testhost import BIN, eventually


@pytest.mark.parametrize("overlay", ["in-pod", "driver-container"])
def test_the_api_server_accepts_each_overlay(plane, overlay):
    applied = plane.kubectl("apply", "--dry-run=server", "--output=yaml", "--kustomize", MANIFESTS / overlay)
    version = subprocess.check_output([BIN / "mig-node-agent", "--version"], text=True).split()[-1]
    assert applied.count(f" image: migd:{version}\n") == 2


def test_the_service_account_reaches_only_its_own_node(node, plane, kubelets, request):
    other = Node(plane, kubelets, "neighbour", {}, [])
    request.addfinalizer(other.delete)
    token, relabel = node.token(), {"metadata": {"labels": {REQUEST: "all-disabled"}}}

    def code(method, path, body=None):
        return plane.request(method, f"{path}?dryRun=All", body, token).status_code

    eventually(lambda: code("PATCH", other.path, relabel) == 403, "the admission policy is in force")
    assert code("PATCH", node.path, relabel) == 200
    assert code("DELETE", path_of(other.agent_pod)) == 403
    assert code("DELETE", path_of(node.add_pod("training"))) == 403
    assert code("DELETE", path_of(node.agent_pod)) == 403
    assert code("DELETE", path_of(node.await_pod(VALIDATOR))) == 200
    assert code("DELETE", path_of(other.await_pod(VALIDATOR))) == 403
    assert code("POST", path_of(node.agent_pod) + "/eviction", {"metadata": node.agent_pod["metadata"]}) == 403
    leases = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"
    assert code("POST", leases, {"metadata": {"name": "mig-node-agent-slot-0"}}) == 201
    assert code("POST", leases, {"metadata": {"name": "the-operators-election"}}) == 403
    assert code("DELETE", node.path) == 403
    assert code("GET", f"/api/v1/namespaces/{NAMESPACE}/secrets") == 403


def test_the_service_account_may_use_openshifts_privileged_constraint(plane):
    asked = {"group": "security.openshift.io", "resource": "securitycontextconstraints", "name": "privileged"}
    review = {"spec": {"user": AGENT_USER, "resourceAttributes": asked | {"verb": "use", "namespace": NAMESPACE}}}
    assert plane.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"]["allowed"]


@pytest.mark.node(labels={REQUEST: "all-7g.80gb"})
def test_in_cluster_credentials_and_the_shipped_layouts(node, machine):
    account = machine.root / "secrets/kubernetes.io/serviceaccount"
    account.mkdir(parents=True)
    for name, text in {"token": node.token(), "ca.crt": node.plane.ca_file.read_text(), "namespace": NAMESPACE}.items():
        (account / name).write_text(text)
    mount = 'mount -t tmpfs tmpfs /var/run && cp -r "$0/secrets" /var/run && exec "$1"'
    machine.start(
        wrapper=["unshare", "--mount", "sh", "-c", mount, machine.root],
        KUBECONFIG="",
        KUBERNETES_SERVICE_HOST="127.0.0.1",
        KUBERNETES_SERVICE_PORT=str(node.plane.port),
        CONFIG_FILE=str(MANIFESTS / "base/layouts.yaml"),
    )
    node.await_success("all-7g.80gb")


@pytest.mark.node(labels={REQUEST: "all-disabled"})
def test_rejected_credentials_are_read_again(node, machine):
    machine.use_token("expired")
    machine.start_daemon()
    machine.start_agent()
    eventually(lambda: machine.relay.connections, "the agent tries the old token")
    machine.use_token(node.token())
    node.await_success("all-disabled")


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({}, "--node-name"),
        ({"NODE_NAME": "a"}, "set KUBECONFIG"),
        ({"NODE_NAME": "a", "KUBECONFIG": "/absent/kubeconfig"}, "/absent/kubeconfig"),
        ({"NODE_NAME": "a", "WITH_REBOOT": "perhaps"}, "perhaps"),
        ({"NODE_NAME": "a", "MIGD_RETRY_INTERVAL": "0s"}, "from 100ms to 1h"),
        ({"NODE_NAME": "a", "MIGD_DRAIN": "true"}, "none, wait, evict"),
        ({"NODE_NAME": "a", "MIGD_MAX_CHANGING": "10%"}, "--max-changing"),
        ({"NODE_NAME": "a", "MIGD_PLUGIN_SELECTOR": "app!=plugin"}, "such as app=my-plugin"),
        ({"NODE_NAME": "a", "MIGD_LISTEN": "9402"}, "--listen"),
    ],
)
def test_a_bad_setting_is_named(environment, cause):
    result = subprocess.run([BIN / "mig-node-agent"], env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2 and cause in result.stderr


@pytest.mark.node(labels={REQUEST: "all-7g.80gb"})
def test_a_settled_agent_holds_one_watch_and_asks_nothing(node, machine):
    machine.start()
    node.await_success("all-7g.80gb")
    machine.stop_agent()
    before, sessions = len(node.plane.agent_requests(node.name)), machine.count("sessions")
    machine.start_agent()
    eventually(lambda: machine.count("sessions") >= sessions + 2, "the agent reads the status and the plan")

    # Heartbeats and other programs' labels must wake nothing. The wait is several retry intervals.
    for beat in range(3):
        node.label({"example.com/beat": str(beat)})
        with pytest.raises(subprocess.TimeoutExpired):
            machine.agent.wait(0.5)
    asked = node.plane.agent_requests(node.name)[before:]
    assert sorted(verb for verb, _ in asked) == ["get", "list", "list", "watch"]
    assert all(node.name in address for _, address in asked)
    assert all("resourceVersion=0" in address for verb, address in asked if verb == "list")
    assert machine.count("sessions") == sessions + 2


def test_a_second_daemon_refuses_to_start(machine):
    machine.start()
    # The package's daemon serves the bus and not the socket, so only the lock tells it of the other.
    second = subprocess.run(
        [BIN / "migd", "--root", machine.root, "--simulate", "H100"],
        capture_output=True,
        text=True,
        timeout=60,
        env={"DBUS_SYSTEM_BUS_ADDRESS": f"unix:path={machine.root}/bus"},
    )
    assert second.returncode == 1 and "another migd is already running" in second.stderr
