"""A control plane and a node with a real kubelet for each module. Its tests share them, and leave no workload."""

import pytest

import node_layer
from control_plane import ControlPlane
from real_node import RealNode

LIVE = []


@pytest.fixture(scope="session")
def layer(stage):
    return node_layer.build(stage)


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("control-plane"))
    try:
        plane.start(real_kubelet=True)
        yield plane
    finally:
        plane.stop()


@pytest.fixture(scope="module")
def boot_node(plane, layer, module_hosts, tmp_path_factory):
    """`boot_node(package)` gives a ready Node with two H100s."""

    def boot(package):
        host = module_hosts("2xH100", migd=package, boot=False)
        LIVE.append(RealNode(plane, host, layer, tmp_path_factory.mktemp("relays")))
        return LIVE[-1]

    yield boot
    while LIVE:
        LIVE.pop().close()


@pytest.fixture
def node(shared_node):
    """The module's node. The test fails if any workload was harmed while it ran."""
    since = len(shared_node.pod_versions)
    yield shared_node
    harmed = shared_node.harmed(since)
    shared_node.host.sim("clear-faults", "release")
    shared_node.remove(*shared_node.workloads())
    assert harmed == {}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += [("containers", node.logs()) for node in LIVE]
    return report
