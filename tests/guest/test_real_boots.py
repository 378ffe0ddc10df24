"""Reboots, module loads and power cuts on a real kernel."""

import re

import pytest

from host_checks import (
    GATE,
    HALVES,
    KUBELET,
    apply_with_reboot,
    assert_clients_waited,
    assert_no_reboot,
    at_rest,
    failed_units,
    history,
    paused_apply,
    saved_layout,
    state,
    status,
    steps,
)
from testhost import eventually

GPUS = "A100-80GB,H100-80GB"
LATE = "/etc/driver-is-late"
CHAT = "chat.service"
CHAT_FILE = "/run/migd/instances/chat.env"
SERVE = """mig-configs:
  serve:
    - devices: [1]
      mig-enabled: true
      mig-instances:
        - {profile: 3g, start: 4, name: chat, units: [chat]}
        - {profile: 2g, name: spare}
"""


@pytest.fixture(scope="module")
def booted(guests):
    guest = guests(GPUS)
    guest.stand_in(KUBELET)
    guest.stand_in(CHAT, command="sh -c 'exec simctl run 1 at=4 3</dev/nvidia0'", start=False)
    guest.write("/etc/migd/layouts.d/serve.yaml", SERVE)
    # The wait for a late driver has to outlast the test's own steps on a busy machine.
    guest.configure('[boot]\ndriver-timeout = "10m"')
    guest.boot()
    return guest


@pytest.fixture
def guest(booted):
    """The file's guest, with new GPUs and no saved layout."""
    booted.run(f"rm -f {LATE} && modprobe nvidia && migctl forget")
    booted.run(f"rmmod nvidia && simctl init {GPUS} && modprobe nvidia")
    assert at_rest(booted)["state"] == "unmanaged"
    return booted


def assert_booted_with(guest, layout, placements):
    """The layout was whole before the client's one start, and each instance has the nodes that the module names."""
    assert (saved_layout(guest), guest.placements()) == (layout, placements)
    assert (state(guest), failed_units(guest)) == ("ready", [])
    (start,) = guest.events(KUBELET)
    assert start.what == "start" and start.time > guest.changes()[-1]["ended"]
    assert_nodes_open(guest, sum(len(gpu) for gpu in placements))


def assert_nodes_open(guest, instances):
    files = guest.out("find /proc/driver/nvidia/capabilities -name access -exec cat {} +")
    minors = re.findall(r"DeviceFileMinor: (\d+)", files)
    assert len(minors) == 2 * instances
    guest.run(" && ".join(f": </dev/nvidia-caps/nvidia-cap{minor}" for minor in minors), user="tester")


def jobs_after(guest, job):
    return [(it["kind"], it["result"]) for it in history(guest) if it["id"] > job["id"]]


def test_an_apply_stops_the_client_and_the_layout_is_back_before_it_after_a_reboot(guest):
    began, reboots = guest.now(), guest.reboots()
    job = guest.migctl("apply all-3g.40gb")
    assert guest.instances() == [HALVES, HALVES]
    assert_clients_waited(guest, began)
    assert_nodes_open(guest, 4)
    placements = guest.placements()

    guest.reboot()

    assert_booted_with(guest, "all-3g.40gb", placements)
    assert [change["gpu"] for change in guest.changes() if change["call"] == "set-mode"] == [1]
    assert [kind for kind, _ in jobs_after(guest, job)] == ["boot"]
    assert_no_reboot(guest, reboots + 1)


def test_a_service_loses_its_file_with_the_module_and_is_back_on_its_instance_after_a_reload(guest):
    def device_of_service():
        environment = guest.read(f"/proc/{guest.show(CHAT, 'MainPID')}/environ")
        return re.search("CUDA_VISIBLE_DEVICES=([^\0]+)", environment)[1]

    def device_of_name():
        (name,) = [it for it in status(guest)["names"] if it["name"] == "chat"]
        return name["devices"][0]["uuids"][0]

    def caps_major():
        return re.search(r"(\d+) nvidia-caps", guest.read("/proc/devices"))[1]

    guest.run(f"systemctl enable {CHAT}")
    job = guest.migctl("apply serve")
    placements, major = guest.placements(), caps_major()
    assert device_of_service() == device_of_name()
    assert "in use" in guest.run("rmmod nvidia", check=False).stderr

    guest.run(f"systemctl stop {CHAT} && rmmod nvidia")
    eventually(lambda: not guest.exists(CHAT_FILE), "the name's file has gone with the driver")
    assert guest.run(f"systemctl start {CHAT}", check=False).returncode and not guest.active(CHAT)

    # Another module takes the major number, so the old nodes now lead to it.
    guest.run("modprobe uio && modprobe nvidia")
    guest.run("migctl wait --serving --timeout 10m")

    assert (guest.placements(), state(guest)) == (placements, "ready")
    assert device_of_service() == device_of_name()
    assert caps_major() != major
    assert_nodes_open(guest, 2)
    assert [kind for kind, _ in jobs_after(guest, job)] == ["boot"]
    guest.run(f"systemctl disable --now {CHAT} && migctl forget")


def test_a_mode_change_that_needs_a_reboot_is_finished_after_exactly_one(guest):
    reboots = guest.reboots()
    guest.sim("passthrough 0")

    apply_with_reboot(guest, "all-3g.40gb")

    assert guest.instances() == [HALVES, HALVES]
    assert_booted_with(guest, "all-3g.40gb", guest.placements())
    assert history(guest)[-2]["result"] == "rebooting"
    assert_no_reboot(guest, reboots + 1)


def test_a_module_that_loads_late_gets_exactly_one_boot_job(guest):
    job = guest.migctl("apply all-3g.40gb")
    placements = guest.placements()
    guest.write(LATE, "")
    guest.reboot(wait=False)
    eventually(lambda: status(guest).get("job"), "the boot job waits")
    assert (guest.show(GATE, "ActiveState"), guest.events(KUBELET)) == ("activating", [])

    guest.run("modprobe nvidia")
    guest.wait_boot()

    assert_booted_with(guest, "all-3g.40gb", placements)
    at_rest(guest)
    assert [kind for kind, _ in jobs_after(guest, job)] == ["boot"]
    assert steps(guest, 0) == [(KUBELET, "start")]


def cut_power(guest):
    """Boots again, and checks that the cut has lost what nobody had synced."""
    guest.run("echo unsynced >/var/tmp/canary")
    guest.power_cut()
    guest.boot()
    assert guest.out("cat /var/tmp/canary; rm -f /var/tmp/canary", check=False) == ""


def test_a_power_cut_within_an_apply_brings_back_the_old_layout_and_one_at_its_reply_the_new(guest):
    job = guest.migctl("apply all-3g.40gb")
    old = guest.placements()
    paused_apply(guest, "all-2g.20gb", "create-gi pause nth=2 after=true")
    assert guest.placements() != old

    cut_power(guest)

    assert_booted_with(guest, "all-3g.40gb", old)
    assert jobs_after(guest, job)[0] == ("apply", "interrupted")

    guest.migctl("apply all-2g.20gb")
    cut_power(guest)

    assert guest.instances() == [["2g.20gb"] * 3] * 2
    assert_booted_with(guest, "all-2g.20gb", guest.placements())
