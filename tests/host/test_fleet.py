"""What comes after a change: device nodes, CDI and Slurm."""

import time

import pytest

from host_checks import REFRESH, changes_since
from testhost import DRIVER_ROOT

# Like nvidia-ctk, it writes down whichever nodes exist, and fails where there is no MIG device.
REFRESH_UNIT = f"""[Unit]
StartLimitIntervalSec=10
StartLimitBurst=2
[Service]
Type=oneshot
ExecStart=sh -c 'ls {DRIVER_ROOT}/dev/nvidia-caps >/run/cdi-nodes'
ExecStart=sh -c '! test -e /run/break-cdi && {DRIVER_ROOT}/usr/bin/nvidia-smi -L | grep -q MIG-'
ExecStart=note-event %n done
[Install]
WantedBy=multi-user.target
"""


def devices(status):
    for gpu in status["gpus"]:
        for instance in gpu["mig"]["instances"]:
            for compute in instance["compute"]:
                yield gpu, instance, compute


def needed_nodes(host):
    found = devices(host.migctl("status"))
    return {f"nvidia-cap{part['cap_minor']}" for _, instance, compute in found for part in (instance, compute)}


def cdi_host(hosts, gpus):
    host = hosts(gpus, driver_root=True)
    host.sim("caps")
    host.write(f"/etc/systemd/system/{REFRESH}", REFRESH_UNIT)
    host.run(["systemctl", "enable", REFRESH])
    host.stand_in("kubelet.service")
    return host


@pytest.mark.parametrize("gpus", ["2xA100-80GB", "2xH100-80GB"])
def test_nodes_then_cdi_then_clients_after_a_change_and_at_boot(hosts, gpus):
    host = cdi_host(hosts, gpus)

    def reboot_with_an_empty_dev():
        host.run(f"rm -r {DRIVER_ROOT}/dev/nvidia-caps")
        host.reboot()

    for act in (lambda: host.migctl("apply 3g,1g:2"), reboot_with_an_empty_dev):
        since = time.monotonic()
        act()
        last = host.events(since=since)[-2:]
        assert [event[:2] for event in last] == [(REFRESH, "done"), ("kubelet.service", "start")]
        assert host.changes()[-1]["ended"] < last[0].time
        assert len(needed_nodes(host)) == 12
        assert set(host.read("/run/cdi-nodes").split()) == needed_nodes(host)


def test_a_failed_refresh_is_an_error_only_where_there_are_instances(hosts):
    host = cdi_host(hosts, "2xH100-80GB")
    for empty in ("all-enabled", "all-disabled"):
        job = host.migctl(f"apply {empty}")
        assert job["result"] == "applied"
        assert any(REFRESH in warning for warning in job["warnings"])

    # By now the unit is past its start limit, which must not count against the job.
    assert host.migctl("apply all-3g")["warnings"] == []

    host.run("touch /run/break-cdi")
    job = host.migctl("apply all-2g", code=6)
    assert job["error"] is None and REFRESH in job["unit_errors"][0]
    assert host.active("kubelet.service")


def test_cdi_is_refreshed_after_a_rollback(hosts):
    host = cdi_host(hosts, "2xH100-80GB")
    host.migctl("apply all-3g")
    host.sim("fault create-gi fail nth=2")
    since = time.monotonic()
    host.migctl("apply all-2g", code=4)
    assert [event.what for event in host.events(since=since)] == ["stop", "done", "start"]
    assert needed_nodes(host) <= set(host.read("/run/cdi-nodes").split())


def test_slurmd_restarts_after_the_readback_and_the_result_has_the_counts(hosts):
    host = hosts("1xA100-80GB")
    host.stand_in("slurmd.service", service="KillMode=process")
    host.migctl("apply 1g.20gb:4")
    since = time.monotonic()
    job = host.migctl("apply 1g.20gb:2,3g.40gb")
    assert job["devices"] == {"1g.20gb": 2, "3g.40gb": 1}
    stop, start = host.events("slurmd.service", since)
    changes = changes_since(host, since)
    assert stop.time < changes[0]["started"] and changes[-1]["ended"] < start.time


def test_an_ordinary_user_gets_every_id_and_a_reboot_repeats_the_order(hosts):
    host = hosts("2xH100-80GB")
    host.migctl("apply 3g,2g,1g:2")

    def identities():
        found = devices(host.migctl("status", user="tester"))
        return [(gpu["address"], gi["id"], ci["id"], gi["placement"], ci["uuid"]) for gpu, gi, ci in found]

    def creations():
        return [(change["call"], change["gpu"], change["start"]) for change in host.changes()]

    before, first_order = identities(), creations()
    assert len({uuid for *_, uuid in before if uuid.startswith("MIG-")}) == 8
    host.reboot()
    assert identities() == before
    assert creations() == first_order * 2
