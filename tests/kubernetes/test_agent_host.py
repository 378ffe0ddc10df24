"""The agent as a host unit: the system bus, real reboots, and the units that a job stops."""

import os
import socket

import pytest

from cluster_node import DEPLOY, PAUSED, STATE
from control_plane import Relay
from testhost import SCRIPT, checked, eventually

HALVES = [["3g.40gb"] * 2] * 2
# The relay ends early in a shutdown, as a pod's network may.
RELAY_UNITS = {
    "api.socket": "[Socket]\nListenStream=127.0.0.1:6443\nNoDelay=yes\n",
    "api.service": "[Service]\nExecStart=/lib/systemd/systemd-socket-proxyd /api/socket\n",
}


@pytest.fixture
def host(node, hosts, tmp_path_factory):
    """A test host has a private network, so the API server is relayed through a Unix socket."""
    folder = tmp_path_factory.mktemp("api")
    relay = Relay(node.plane.port, socket.create_server(str(folder / "socket"), family=socket.AF_UNIX))
    host = hosts(boot=False)
    for name, text in RELAY_UNITS.items():
        host.write(f"/etc/systemd/system/{name}", text)
    host.write("/etc/systemd/system/sockets.target.d/api.conf", "[Unit]\nWants=api.socket\n")
    host.write("/etc/migd/kubeconfig", node.plane.kubeconfig(node.token(), 6443), mode=0o600)
    layers = {"TESTHOST_LAYERS": ":".join(map(str, host.layers))}
    checked([SCRIPT, "boot", host.name, f"--bind={folder}:/api"], env=os.environ | layers)
    host.powered = True
    host.wait_boot()
    yield host
    relay.close()


def start_agent(node, host, **settings):
    settings = {"NODE_NAME": node.name, "WITH_REBOOT": "true", "MIGD_RETRY_INTERVAL": "1s", **settings}
    host.write("/etc/migd/node-agent.env", "".join(f"{key}={value}\n" for key, value in settings.items()))
    host.run("systemctl enable --now mig-node-agent.service")
    node.await_reason("NoLayout")


def test_a_silent_reset_gives_one_reboot_and_success(node, host):
    host.sim("passthrough all reset=ignored")
    host.stand_in("kubelet.service")
    start_agent(node, host)
    node.ask("all-3g.40gb")
    node.await_success("all-3g.40gb")
    assert node.states() == ["pending", "rebooting", "success"]
    assert all(it[DEPLOY + "device-plugin"] == PAUSED for it in node.history() if it.get(STATE) == "rebooting")
    assert (host.reboots(), host.instances()) == (1, HALVES)
    eventually(lambda: host.active("kubelet.service"), "kubelet runs")


def test_a_pod_that_a_drain_would_remove_holds_even_a_reboot_that_is_always_allowed(node, host):
    host.sim("passthrough all reset=ignored")
    host.configure('reboot = "always"')
    start_agent(node, host)
    pod = node.add_pod("etl")
    node.ask("all-3g.40gb")
    node.await_reason("RebootRequired", saying=f"pod default/{pod['metadata']['name']}")
    assert host.reboots() == 0
    node.kubelets.end(pod)
    node.await_success("all-3g.40gb")
    assert host.reboots() == 1


def test_no_pod_is_evicted_for_a_reboot_that_the_host_would_hold(node, host, may_evict):
    host.sim("passthrough all reset=ignored")
    host.run("systemd-run --unit=backup systemd-inhibit --what=shutdown --who=backup sleep 1d")
    host.run("systemd-run --unit=shell --slice=user-1000.slice --uid=1000 sleep 1d")
    eventually(lambda: "backup" in host.out("systemd-inhibit --list"), "the inhibitor is held")
    start_agent(node, host, MIGD_DRAIN="evict", MIGD_CORDON_DELAY="100ms")
    node.add_pod("etl", is_managed=True)
    node.ask("all-3g.40gb")
    for unit, cause in ("shell", "from a login of uid 1000"), ("backup", "shutdown is inhibited"):
        assert "nothing is evicted" in node.await_reason("Draining", cause)["message"]
        assert node.pods("etl")
        host.run(f"systemctl stop {unit}")
    node.await_success("all-3g.40gb")
    assert (len(node.events("PodEvicted")), host.reboots()) == (1, 1)


def test_a_reboot_that_does_not_help_fails_and_is_not_repeated(node, host):
    host.sim("passthrough all reset=ignored reboot-helps=false")
    start_agent(node, host)
    node.ask("all-3g.40gb")
    eventually(lambda: node.states().count("failed") == 2, "a second attempt fails too")
    assert node.states()[:5] == ["pending", "rebooting", "failed", "pending", "failed"]
    assert all(PAUSED not in it.values() for it in node.history() if it.get(STATE) == "failed")
    assert host.reboots() == 1


def test_a_reboot_that_never_comes_ends_the_pause(node, host):
    host.sim("passthrough all reset=ignored")
    host.write("/etc/systemd/system/reboot.target", "[Unit]\nDescription=A reboot that does nothing\n")
    start_agent(node, host, MIGD_REBOOT_TIMEOUT="1s")
    node.ask("all-3g.40gb")
    node.await_reason("RebootTimedOut")
    node.assert_resumed()
    assert (node.states(), host.reboots()) == (["pending", "rebooting", "failed"], 0)


def test_a_job_stops_the_other_clients_and_leaves_kubelet_running(node, host):
    for unit in "kubelet.service", "dcgm.service":
        host.stand_in(unit)
    start_agent(node, host)
    node.ask("all-3g.40gb")
    node.await_success("all-3g.40gb")
    assert [event.what for event in host.events("kubelet.service")] == ["start"]
    assert [event.what for event in host.events("dcgm.service")] == ["start", "stop", "start"]
