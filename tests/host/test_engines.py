"""Container engines wait for the layout, and are never in the way of a driver that one of them brings."""

import time

import pytest

from host_checks import HALVES, HOLD_CLIENTS, KUBELET, announced_state, failed_units, state, steps
from testhost import DRIVER_ROOT, eventually

DOCKER, CONTAINERD = "docker.service", "containerd.service"
LAYOUT = 'layout = "all-3g.40gb"\n'


def test_engines_start_after_the_layout_run_on_through_a_job_and_are_not_held(gpu_host):
    host = gpu_host(settings=LAYOUT + HOLD_CLIENTS, boot=False)
    host.stand_in(CONTAINERD)
    host.stand_in(DOCKER, unit=f"After={CONTAINERD}\nWants={CONTAINERD}")
    host.boot()
    assert (host.instances(), failed_units(host)) == ([HALVES] * 2, [])
    assert host.events(CONTAINERD)[0].time > host.changes()[-1]["ended"]
    began = time.monotonic()
    host.migctl("apply all-7g")
    assert {unit for unit, _ in steps(host, began)} == {KUBELET}

    host.sim("fault create-gi fail times=forever")
    host.reboot()
    assert (state(host), host.active(KUBELET), host.active(DOCKER)) == ("failed", False, True)


@pytest.mark.parametrize("under_run", [True, False])
def test_a_driver_that_an_engine_brings_still_arrives(gpu_host, under_run):
    # For a driver under /run the engine does not wait. Otherwise it waits until the boot job gives up.
    settings = f'{LAYOUT}{HOLD_CLIENTS}\ndriver-timeout = "{"1h" if under_run else "1s"}"'
    host = gpu_host("2xA100-80GB driver=absent", settings=settings, driver_root=under_run, boot=False)
    service = f"ExecStartPost={host.simctl} set driver=loaded"
    if under_run:
        host.write("/etc/migd/config.d/driver.toml", 'driver-root = "/run/nvidia/driver"\n')
        service += f"\nExecStartPost=sh -c 'mkdir -p /run/nvidia && ln -s {DRIVER_ROOT} /run/nvidia/driver'"
    host.stand_in(DOCKER, service=service)

    host.boot()

    eventually(lambda: announced_state(host) == "ready" and host.active(KUBELET), "the layout and kubelet are there")
    assert host.instances() == [HALVES] * 2 and host.events(KUBELET)[0].time > host.changes()[-1]["ended"]
