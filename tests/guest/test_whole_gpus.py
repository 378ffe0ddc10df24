"""Leases of whole GPUs on a real kernel: who can open them, mishaps in their change of mode, and their usage."""

import json
import time

import pytest

from host_checks import at_rest, failed_units
from testhost import DEADLINE, eventually

OWNER, OTHER = "tester", "other"
LAB = """mig-configs:
  lab:
    - {devices: [0], mig-enabled: true, on-demand: true}
    - {devices: [1], mig-enabled: false, on-demand: true}
"""
# Prints the index of each GPU whose node it can open, and fails if anything but a device filter refuses one.
OPENABLE = """index=0; for minor in $1; do
    case $(sh -c ": </dev/nvidia$minor" 2>&1) in '') echo $index;; *'not permitted') ;; *) exit 1;; esac
    index=$((index + 1))
done"""


@pytest.fixture(scope="module")
def guest(guests):
    guest = guests("H100-80GB,T4")
    guest.write("/etc/migd/layouts.d/lab.yaml", LAB)
    guest.boot()
    guest.run(f"useradd -m {OTHER}")
    guest.migctl("apply lab")
    return guest


def gpus(guest):
    return guest.migctl("status")["gpus"]


def openable(guest, user, launcher=""):
    minors = " ".join(str(gpu["minor"]) for gpu in gpus(guest))
    return guest.out([*launcher.split(), "sh", "-c", OPENABLE, "sh", minors], user=user).split()


def await_no_leases(guest):
    eventually(lambda: not guest.migctl("leases")["leases"], "every lease has ended")


def use_of(guest, user):
    """The leases that a user has had, and their GPU-seconds."""
    (line,) = [it for it in guest.migctl("usage")["users"] if it["user"] == user]
    return line["leases"], line["gpu_hours"] * 3600


def await_stored_use(guest):
    eventually(lambda: not json.loads(guest.read("/run/migd/ledger.json"))["charges"], "the use is on the disk")


def test_a_pools_whole_gpu_opens_only_to_the_owner_of_its_lease(guest):
    # With MIG on, every user of an instance needs the GPU's node, and it gives no device by itself.
    assert openable(guest, OTHER) == ["0"]
    assert openable(guest, OWNER, "migctl run gpu --gpu 0 --") == ["0"]
    await_no_leases(guest)
    assert not gpus(guest)[0]["mig"]["enabled"]
    assert openable(guest, OWNER) == []

    guest.migctl("acquire gpu:2 --name both", user=OWNER)
    assert (openable(guest, OWNER), openable(guest, OTHER)) == (["0", "1"], [])
    guest.migctl("release both", user=OWNER)
    await_no_leases(guest)
    assert openable(guest, OWNER) == []


def kill_daemon_and_caller(guest):
    guest.run("systemctl kill --signal=KILL migd.service caller.service")
    guest.sim("release")


def cut_power(guest):
    guest.power_cut()
    guest.boot()


@pytest.mark.parametrize("mishap", [kill_daemon_and_caller, cut_power])
@pytest.mark.parametrize("first,cut", [("1g", "gpu"), ("gpu", "1g")])
def test_a_mishap_in_a_leases_change_of_mode_leaks_nothing(guest, first, cut, mishap):
    guest.run(f"migctl run {first} --gpu 0 -- true", user=OWNER)
    await_no_leases(guest)
    kept = guest.migctl("acquire gpu --gpu 1 --name kept", user=OTHER)
    await_stored_use(guest)
    used = use_of(guest, OWNER)
    guest.sim("fault set-mode pause after=true")
    guest.run(f"systemd-run --collect --unit caller --uid {OWNER} migctl acquire {cut} --gpu 0 --name cut")
    guest.sim(f"wait-paused {DEADLINE}")

    mishap(guest)

    def only_kept_is_left():
        leases = guest.migctl("leases", code=None).get("leases", [])
        return [(it["id"], it["state"]) for it in leases] == [(kept["id"], "active")]

    eventually(only_kept_is_left, "only the lease that was granted is left")
    assert (at_rest(guest)["state"], failed_units(guest), guest.instances()[0]) == ("ready", [], [])
    assert guest.out("ls /run/migd/leases").split() == ["kept.env"]
    assert use_of(guest, OWNER) == used
    shared = ["0"] if gpus(guest)[0]["mig"]["enabled"] else []
    assert (openable(guest, OWNER), openable(guest, OTHER)) == (shared, [*shared, "1"])
    for profile in "7g", "gpu":
        guest.run(f"migctl run {profile} --gpu 0 --wait 5m -- true", user=OWNER)
    guest.migctl("release kept", user=OTHER)
    await_no_leases(guest)


def test_usage_adds_up_across_a_reboot_and_a_power_cut(guest):
    guest.run("useradd -m counted")
    began = time.monotonic()
    guest.migctl("acquire gpu:2 --name long", user="counted")
    # Longer than the lease can have lasted in the next boot, by the first look there.
    time.sleep(60)
    _, before = use_of(guest, "counted")
    assert before >= 2 * 60

    guest.reboot()

    _, so_far = use_of(guest, "counted")
    assert so_far >= before
    time.sleep(10)
    guest.migctl("release long", user="counted")
    await_no_leases(guest)
    leases, seconds = use_of(guest, "counted")
    assert leases == 1 and so_far + 2 * 10 <= seconds <= 2 * (time.monotonic() - began)

    await_stored_use(guest)
    cut_power(guest)

    assert use_of(guest, "counted") == (leases, seconds)
