"""The digest label, the probes and the metrics."""

import json
import socket
import subprocess

import pytest
import requests

from cluster_node import DIGEST
from control_plane import free_ports
from testhost import checked, eventually

SITE = "version: v1\nmig-configs:\n  site: [{devices: all, mig-enabled: true, mig-devices: {%s}}]\n"


@pytest.fixture
def pages():
    """Fetches a page of an agent that was started with `pages.variables`."""
    (port,) = free_ports(1)
    session = requests.Session()
    session.trust_env = False

    def fetch(path):
        try:
            response = session.get(f"http://127.0.0.1:{port}{path}", timeout=30)
        except requests.ConnectionError:
            return None, ""
        return response.status_code, response.text

    fetch.port, fetch.variables = port, {"MIGD_LISTEN": f"127.0.0.1:{port}"}
    return fetch


def test_the_digest_follows_the_layouts_own_entries_once_they_are_applied(node, machine):
    file = machine.root / "config.yaml"
    file.write_text(SITE % "3g.40gb: 2")
    node.ask("site")
    machine.start(CONFIG_FILE=str(file))
    node.await_success("site")
    first = node.labels()[DIGEST]

    machine.sim("busy 0 at=0")
    file.write_text(SITE % "7g.80gb: 1")
    node.await_reason("GpuBusy")
    assert {labels.get(DIGEST) for labels in node.history()} == {None, first}
    machine.sim("idle 0")
    eventually(lambda: node.labels()[DIGEST] != first, "the digest follows the edit")
    node.await_success("site")

    file.write_text("# A comment\n" + SITE % '"3g.40gb": 2' + "  other: [{devices: all, mig-enabled: false}]\n")
    eventually(lambda: node.labels()[DIGEST] == first, "the same entries give the same digest")
    node.ask(None)
    eventually(lambda: DIGEST not in node.labels(), "the digest goes with the request")


def test_readiness_fails_while_the_daemon_or_the_api_server_is_away(node, machine, pages):
    machine.start_agent(**pages.variables)
    eventually(lambda: "cannot reach the migd daemon" in pages("/readyz")[1], "the probe names the daemon")
    assert (pages("/readyz")[0], pages("/livez")[0], pages("/other")[0]) == (503, 200, 404)
    machine.start_daemon()
    eventually(lambda: pages("/readyz")[0] == 200, "the agent is ready")
    machine.relay.cut()
    eventually(lambda: pages("/readyz")[0] == 503, "an idle agent notices the outage")
    assert pages("/livez")[0] == 200
    machine.relay.mend()
    eventually(lambda: pages("/readyz")[0] == 200, "the agent is ready again")


def test_readiness_names_a_certificate_that_the_agent_cannot_accept(machine, pages, tmp_path):
    own = "req -x509 -newkey rsa:2048 -nodes -subj /CN=api -addext subjectAltName=IP:127.0.0.1 -keyout key -out crt"
    checked(["openssl", *own.split(), "-addext", "basicConstraints=CA:TRUE"], cwd=tmp_path)
    (port,) = free_ports(1)
    machine.spawn(f"openssl s_server -quiet -www -accept 127.0.0.1:{port} -key key -cert crt".split(), cwd=tmp_path)
    config = json.loads((machine.root / "kubeconfig").read_text())
    config["clusters"][0]["cluster"] = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": f"{tmp_path}/crt",
    }
    (machine.root / "kubeconfig").write_text(json.dumps(config))
    machine.start_agent(**pages.variables)
    eventually(lambda: "CA:TRUE" in pages("/readyz")[1], "the probe names the certificate")
    assert pages("/readyz")[0] == 503


def test_the_metrics_follow_a_change(node, machine, pages):
    machine.start(**pages.variables)
    with socket.create_connection(("127.0.0.1", pages.port)):  # A client that says nothing holds up no other.
        machine.hold_next_change("all-3g.40gb")
        during = pages("/metrics")[1].splitlines()
    assert {"migd_agent_paused 1", "migd_agent_cordoned 1", "migd_agent_ready 1"} <= set(during)
    machine.sim("release")
    eventually(lambda: '{reason="LayoutVerified",state="success"} 1' in pages("/metrics")[1], "the change has ended")
    after = pages("/metrics")[1]
    assert {"migd_agent_cordoned 0", 'migd_agent_jobs_total{result="success"} 1'} <= set(after.splitlines())
    subprocess.run(["promtool", "check", "metrics"], input=after, text=True, check=True)
