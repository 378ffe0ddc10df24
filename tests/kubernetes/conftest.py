"""One control plane for all tests, with the shipped manifests applied, and a Node of its own for each test."""

import itertools

import pytest

from cluster_node import Kubelets, Node, deploy
from control_plane import MANIFESTS, ControlPlane
from gpu_machine import Machine
from testhost import DRIVER_ROOT

NODE_NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("control-plane"))
    try:
        plane.start()
        deploy(plane)
        yield plane
    finally:
        plane.stop()


@pytest.fixture(scope="session")
def kubelets(plane):
    return Kubelets(plane)


@pytest.fixture
def node(request, plane, kubelets):
    """`@pytest.mark.node(name=, labels=, taints=)` says how it registers."""
    marker = request.node.get_closest_marker("node")
    defaults = {"name": f"gpu-{next(NODE_NUMBERS)}", "labels": {}, "taints": []}
    node = Node(plane, kubelets, **(defaults | (marker.kwargs if marker else {})))
    yield node
    node.delete()


@pytest.fixture
def machine(node, stage, tmp_path_factory):
    # A test's own folder has too long a name for a socket.
    machine = Machine(node, tmp_path_factory.mktemp("node"), stage.driver / DRIVER_ROOT[1:])
    yield machine
    machine.close()


@pytest.fixture
def may_evict(plane):
    plane.kubectl("apply", "-f", MANIFESTS / "evict/rbac.yaml")
    yield
    plane.kubectl("delete", "-f", MANIFESTS / "evict/rbac.yaml")


def pytest_configure(config):
    config.addinivalue_line("markers", "node(name, labels, taints): how the test's Node registers")
