"""Leases for services, across reboots."""

import re

from pool_host import PROGRAMS, USERS
from testhost import PROJECT, eventually

SERVE = """#!/usr/bin/python3 -IS
import os, signal, socket
ready = f"READY=1\\nSTATUS={os.environ['CUDA_VISIBLE_DEVICES']}".encode()
socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(ready, os.environ["NOTIFY_SOCKET"])
signal.pause()
"""


def test_a_notify_service_runs_under_its_own_user_and_comes_back_after_a_reboot(pool):
    site = pool(layers=[PROGRAMS])
    host = site.host
    host.write("/opt/serve", SERVE, mode=0o755)
    accounts = {"infer.service": f"User={USERS[0]}", "batch.service": "DynamicUser=yes"}
    for unit, account in accounts.items():
        host.stand_in(unit, command="migctl run 2g --wait 1m -- /opt/serve", service=f"Type=notify\n{account}")

    def assert_served():
        leases = {lease["pid"]: lease for lease in site.leases()}
        held = [leases.pop(int(host.show(unit, "MainPID"))) for unit in accounts]
        assert [lease["user"] for lease in held] == [USERS[0], "batch"] and not leases
        assert [lease["uuid"] for lease in held] == [host.show(unit, "StatusText") for unit in accounts]
        assert all(host.active(unit) and host.show(unit, "NRestarts") == "0" for unit in accounts)
        assert site.openable(USERS[0]) == site.nodes_of(held[0]["uuid"])

    assert_served()
    # The dynamic users' socket gives no more rights than the bus, and is closed to everyone else.
    dynamic = "systemd-run -qP -p DynamicUser=yes migctl"
    assert "not authorized" in host.run(f"{dynamic} apply all-disabled", check=False).stderr
    assert "is not yours" in host.run(f"{dynamic} release 1", check=False).stderr
    host.migctl("--address /run/migd/dynamic-users.sock leases", code=7, user=USERS[1])
    site.reboot()
    assert_served()

    # A driver reload takes their devices, so they are restarted.
    def pids():
        return {int(host.show(unit, "MainPID")) for unit in accounts if host.active(unit)}

    old = pids()
    site.reload_driver()
    eventually(lambda: len(pids() - old) == 2 and site.states() == ["active"] * 2, "both have new leases")
    assert_served()
    host.run(["systemctl", "stop", *accounts])
    site.assert_empty()


def test_the_manuals_unit_takes_a_named_lease_and_reads_its_variables(pool):
    site = pool("H100-80GB")
    host = site.host
    manual = "".join(page.read_text() for page in PROJECT.glob("docs/*/*.md"))
    (unit,) = re.findall(r"```ini\n([^`]*ExecStartPre=migctl acquire[^`]*EnvironmentFile=[^`]*)```", manual)
    host.write("/opt/infer/serve", SERVE, mode=0o755)
    host.write("/etc/systemd/system/infer.service", f"{unit}[Service]\nType=notify\nUser={USERS[0]}\n")

    for verb in "start", "restart":
        host.run(f"systemctl {verb} infer")
        (lease,) = site.leases()
        assert (lease["user"], lease["uuid"]) == (USERS[0], host.show("infer", "StatusText"))
