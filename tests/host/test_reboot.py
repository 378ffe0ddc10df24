"""The reboot fallback, on passthrough GPUs that take a mode change only at a reboot."""

import time

import pytest

from host_checks import (
    GATE,
    HALVES,
    HOLD_CLIENTS,
    KUBELET,
    allow,
    apply_with_reboot,
    assert_clients_waited,
    assert_no_reboot,
    changes_since,
    failed_units,
    gpu_user,
    history,
    kill_daemon,
    message,
    restart_daemon,
    saved_layout,
    state,
    status,
    steps,
)
from testhost import Host, eventually

GUARD = "/var/lib/migd/reboot-guard.json"
REBOOTING = "MESSAGE_ID=8f3c5a0e6d1b4f27a9c4e2b7d0a61c05"


def assert_parked(host, reason, arguments="all-disabled"):
    """The job ends `reboot-required`, with the old instances, choice and clients back."""
    old, layout = host.placements(), saved_layout(host)
    job = host.migctl(f"apply {arguments}", code=5)
    assert job["result"] == "reboot-required" and reason in message(job)
    assert (host.placements(), saved_layout(host), state(host)) == (old, layout, "reboot-required")
    assert host.active(KUBELET)
    assert_no_reboot(host)


@pytest.fixture
def vm(gpu_host):
    """GPU 0 has two instances, and cannot leave MIG mode without a reboot."""
    host = gpu_host("A100-80GB,T4", layout="all-3g.40gb")
    host.sim("passthrough 0")
    return host


@pytest.mark.parametrize("reset", ["unsupported", "ignored"])
def test_enabling_and_disabling_each_finish_after_exactly_one_reboot(gpu_host, reset):
    host = gpu_host()
    host.sim(f"passthrough all reset={reset}")
    for reboots, (layout, instances) in enumerate([("all-3g.40gb", HALVES), ("all-disabled", [])], 1):
        began = time.monotonic()
        apply_with_reboot(host, layout)
        assert host.instances() == [instances] * 2
        assert [gpu["enabled"] for gpu in host.machine()["gpus"]] == [bool(instances)] * 2
        assert (state(host), saved_layout(host), failed_units(host)) == ("ready", layout, [])
        assert steps(host, began) == [(KUBELET, "stop"), (KUBELET, "start")]
        assert_clients_waited(host, began)
        assert_no_reboot(host, reboots)
        assert len(host.journal(REBOOTING)) == reboots
        assert history(host)[-2]["result"] == "rebooting"


def test_a_reset_that_works_spares_the_reboot_and_the_other_gpus(gpu_host):
    host = gpu_host()
    host.sim("passthrough 1 reset=works")
    host.migctl("apply all-3g.40gb")
    assert [change["gpu"] for change in host.changes() if change["call"] == "reset"] == [1]
    assert host.instances() == [HALVES, HALVES]
    assert_no_reboot(host)


def test_a_target_that_a_reboot_did_not_help_never_gets_another_and_two_cannot_take_turns(gpu_host):
    host = gpu_host()
    host.sim("passthrough all reboot-helps=false")
    apply_with_reboot(host, "all-3g.40gb")
    assert (state(host), saved_layout(host), failed_units(host)) == ("failed", None, [GATE])
    assert host.active(KUBELET)
    assert restart_daemon(host)["state"] == "failed"
    assert "reset-failed" in message(host.migctl("apply all-3g.40gb", code=4))
    assert_no_reboot(host, 1)

    apply_with_reboot(host, "all-1g.10gb")
    for layout in ("all-3g.40gb", "all-1g.10gb", "all-3g.40gb --gpu 0,1"):
        host.migctl(f"apply {layout} --reboot=always", code=4)
    assert state(host) == "failed"
    assert_no_reboot(host, 2)

    host.sim("passthrough all reboot-helps=true")
    host.migctl("reset-failed")
    apply_with_reboot(host, "all-3g.40gb")
    assert (host.instances(), state(host)) == ([HALVES, HALVES], "ready")


def test_a_configured_layout_that_never_works_cannot_make_a_boot_loop(gpu_host):
    host = gpu_host("A100-80GB")
    host.sim("passthrough all reboot-helps=false")
    host.configure('layout = "all-3g.40gb"')
    host.run("systemctl reboot", check=False)
    eventually(lambda: host.reboots() >= 2, "migd has rebooted the host")
    host.wait_boot()
    assert state(host) == "failed" and host.active(KUBELET)
    host.reboot()
    assert state(host) == "failed"
    assert_no_reboot(host, 3)


def test_a_guard_that_is_corrupt_or_cannot_be_written_forbids_the_reboot(vm):
    vm.write(GUARD, '{"version": 1, "spe')
    job = vm.migctl("apply all-disabled", code=5)
    assert job["result"] == "reboot-required" and GUARD in message(job)
    assert_no_reboot(vm)

    vm.run("migctl cancel && migctl reset-failed")
    # Nothing can be renamed onto a mount point.
    vm.run(f"mount --bind {GUARD} {GUARD} && systemctl restart migd.service")
    assert_parked(vm, GUARD)


def test_a_parked_job_is_finished_by_a_reboot_and_not_by_a_restart(vm):
    vm.configure('reboot = "never"')
    assert_parked(vm, "never")
    began = time.monotonic()
    kill_daemon(vm)
    assert restart_daemon(vm)["state"] == "reboot-required"
    assert (changes_since(vm, began), vm.events(since=began)) == ([], [])

    vm.reboot()
    assert (vm.placements()[0], saved_layout(vm), state(vm)) == (None, "all-disabled", "ready")
    assert_no_reboot(vm, 1)


def test_cancel_withdraws_a_parked_job_and_its_pending_mode(vm):
    assert_parked(vm, "skip-reset", "all-disabled --skip-reset")
    assert vm.machine()["counters"]["resets"] == 0
    vm.migctl("cancel")
    assert state(vm) == "ready"
    vm.reboot()
    assert (vm.instances()[0], saved_layout(vm), state(vm)) == (HALVES, "all-3g.40gb", "ready")


def test_running_work_holds_the_reboot_unless_it_is_always(vm):
    pid = gpu_user(vm, "training.service", "1")
    assert_parked(vm, f"PID {pid} ")
    vm.run("systemctl disable --now training.service")

    vm.run("cp /usr/bin/sleep /usr/local/bin/slurmstepd && systemd-run -u step -p Type=exec slurmstepd 1d")
    assert_parked(vm, "slurmstepd")
    vm.run("systemctl stop step.service")

    uid = "0b5e3a52_7c1d_4f6e_9a10_3d2c1b0a9f8e"
    vm.run(f"systemd-run --slice=kubepods-pod{uid}.slice -p Type=exec sleep 1d")
    assert_parked(vm, f"pod {uid.replace('_', '-')}")

    apply_with_reboot(vm, "all-disabled --reboot=always")
    assert (vm.placements()[0], state(vm)) == (None, "ready")


def test_a_container_or_another_users_login_holds_the_reboot_and_the_callers_login_does_not(vm: Host) -> None:
    scope = f"docker-{'ab' * 32}"
    vm.run(f"systemd-run -u {scope} -p Type=exec sleep 1d")
    assert_parked(vm, "container abababababab")
    vm.run(f"systemctl stop {scope}.service")

    login = "systemd-run -p PAMName=login --uid=tester"
    vm.run(f"{login} sleep 1d")
    eventually(lambda: vm.out("pgrep -u tester -x sleep", check=False), "tester has logged in")
    assert_parked(vm, "from a login of uid 1000")

    allow(vm, "apply", "reboot")
    old = vm.boot_id()
    vm.run(f"{login} migctl apply all-disabled", check=False)
    vm.wait_boot(old)
    assert (vm.placements()[0], state(vm)) == (None, "ready")


def test_a_guard_that_is_in_memory_forbids_the_reboot(vm: Host) -> None:
    # As after an initramfs, the folder that holds the overlay's changes is no longer mounted.
    overlay = (
        "mount -t tmpfs none /mnt && mkdir /mnt/lower /mnt/upper /mnt/work"
        " && mount -t overlay -o lowerdir=/mnt/lower,upperdir=/mnt/upper,workdir=/mnt/work none /var/lib/migd"
        " && umount -l /mnt"
    )
    assert "reboot" not in [finding["check"] for finding in vm.migctl("doctor", code=None)["findings"]]
    for mount in "mount -t tmpfs none /var/lib/migd", "mount -t ramfs none /var/lib/migd", overlay:
        vm.run(f"{mount} && systemctl restart migd.service")
        assert_parked(vm, "/var/lib/migd is in memory", "all-disabled --reboot=always")
        assert "reboot" in [finding["check"] for finding in vm.migctl("doctor", code=None)["findings"]]
        vm.run("migctl cancel && umount /var/lib/migd")


def test_an_inhibitor_holds_the_reboot_even_if_it_is_roots(vm):
    vm.run("systemd-run systemd-inhibit --what=shutdown --who=backup --why=copying sleep 1d")
    eventually(lambda: "backup" in vm.out("systemd-inhibit --list"), "the lock is taken")
    assert_parked(vm, "backup", "all-disabled --reboot=always")


def test_a_gpu_that_is_merely_in_use_never_causes_a_reboot(gpu_host):
    host = gpu_host()
    # No list shows this holder, so only the driver's refusal tells of it.
    host.sim("busy 1 kind=monitor")
    for passthrough in ("off", "reset=works"):
        host.sim(f"passthrough all {passthrough}")
        job = host.migctl("apply all-3g.40gb", code=5)
        assert job["result"] == "reboot-required" and "cannot see what holds" in message(job)
        host.migctl("cancel")
        assert [(gpu["enabled"], gpu["pending"]) for gpu in host.machine()["gpus"]] == [(False, False)] * 2
        assert status(host)["state"] == "unmanaged" and host.active(KUBELET)
        assert_no_reboot(host)


def test_instances_that_read_back_wrong_are_rolled_back_where_no_reboot_is_allowed(gpu_host):
    host = gpu_host("H100-80GB", settings='reboot = "never"', layout="all-enabled")
    host.sim("fault create-gi ignore times=forever")
    assert host.migctl("apply all-3g.40gb", code=4)["error"]["kind"] == "Mismatch"
    assert (host.placements(), state(host)) == ([[]], "ready")
    assert_no_reboot(host)


def test_hold_clients_releases_them_after_migds_own_reboot(vm):
    vm.configure(HOLD_CLIENTS)
    began = time.monotonic()
    apply_with_reboot(vm, "all-disabled")
    assert (state(vm), failed_units(vm)) == ("ready", [])
    assert_clients_waited(vm, began)


def test_while_a_delay_lock_holds_the_shutdown_a_restarted_daemon_keeps_the_job(vm):
    vm.write("/etc/systemd/logind.conf.d/patient.conf", "[Login]\nInhibitDelayMaxSec=1h\n")
    vm.run("systemctl restart systemd-logind.service")
    vm.run("systemd-run -u flush systemd-inhibit --what=shutdown --mode=delay --who=flusher sleep 1d")
    eventually(lambda: "flusher" in vm.out("systemd-inhibit --list"), "the lock is taken")
    old = vm.boot_id()
    assert vm.migctl("apply all-disabled", code=5)["result"] == "rebooting"

    kill_daemon(vm)
    assert vm.migctl("apply all-1g", code=3)["error"]["kind"] == "Busy"
    assert not vm.active(KUBELET)

    vm.run("systemctl stop flush.service", check=False)
    vm.wait_boot(old)
    assert (vm.placements()[0], state(vm), vm.reboots()) == (None, "ready", 1)
    assert vm.active(KUBELET)
