"""The daemon against a driver that behaves as NVIDIA's sources and public reports say."""

import time

import pytest

from host_checks import (
    HALVES,
    KUBELET,
    SEVENTHS,
    announced_state,
    apply_with_reboot,
    assert_clients_waited,
    assert_no_reboot,
    message,
    saved_layout,
    show_kernel_files,
    state,
    untouched,
)
from testhost import ANNOUNCE_MODULE, DRIVER_ROOT, eventually

# The simulator swaps minors in pairs.
NODE_OF_GPU_0 = "/dev/nvidia1"
EVERY_SECOND = '[drift]\ninterval = "1s"'


def with_modules(gpu_host, gpus, **options):
    host = gpu_host(gpus, boot=False, **options)
    show_kernel_files(host)
    host.boot()
    return host


def modes(host):
    return [(gpu["enabled"], gpu["pending"]) for gpu in host.machine()["gpus"]]


def counter(host, name):
    return host.machine()["counters"][name]


def finding(host, check):
    (found,) = [it for it in host.migctl("doctor", code=None)["findings"] if it["check"] == check]
    return found


def holder(host, unit, command, where):
    """A service, under the name of one of NVIDIA's programs, that is on GPU 0 and has its node open."""
    host.run(f"touch {NODE_OF_GPU_0} && cp /usr/bin/sleep /usr/local/bin/{command}")
    host.stand_in(unit, command=f"sh -c 'exec {host.simctl} run 0 {where} -- {command} 1d 7<{NODE_OF_GPU_0}'")
    pid = int(host.show(unit, "MainPID"))
    eventually(lambda: host.read(f"/proc/{pid}/comm").strip() == command[:15], f"{unit} holds the GPU")
    return pid


def test_a_gpu_that_a_module_holds_gets_its_mode_by_one_reboot(gpu_host):
    host = with_modules(gpu_host, "A100-80GB nvidia-drm=true")
    apply_with_reboot(host, "all-3g.40gb")
    assert (host.instances(), state(host), saved_layout(host)) == ([HALVES], "ready", "all-3g.40gb")
    assert_no_reboot(host, reboots=1)


@pytest.mark.parametrize("arguments", ["--reboot=never", "--reboot=never --mode-only --skip-reset"])
def test_the_mode_of_a_gpu_that_a_module_holds_is_left_pending_for_the_operators_reboot(gpu_host, arguments):
    host = with_modules(gpu_host, "A100-80GB nvidia-drm=true")
    job = host.migctl(f"apply all-3g.40gb {arguments}", code=5)
    assert (job["result"], modes(host)) == ("reboot-required", [(False, True)]) and "nvidia_drm" in message(job)
    assert_no_reboot(host)
    host.reboot()
    assert (modes(host), state(host)) == ([(True, True)], "ready")


def test_a_poller_is_waited_out_and_causes_a_reboot_only_under_always(gpu_host):
    host = with_modules(gpu_host, "A100-80GB")
    host.sim("fault set-mode held")
    host.migctl("apply all-enabled")

    host.sim("fault set-mode held times=forever", "fault reset held times=forever")
    assert host.migctl("apply all-disabled", code=5)["result"] == "reboot-required"
    assert_no_reboot(host)
    apply_with_reboot(host, "all-disabled --reboot=always")
    assert (modes(host), state(host)) == ([(False, False)], "ready")


def test_a_pending_mode_is_cancelled_although_the_driver_says_in_use(gpu_host):
    host = gpu_host("A100-80GB", layout="all-3g.40gb")
    host.sim("gpu 0 pending=false", "busy 0 at=0")
    host.migctl("apply all-3g.40gb")
    assert (modes(host), host.instances()) == ([(True, True)], [HALVES])


@pytest.mark.parametrize(("daemon", "kind"), [("persistenced", "persistenced"), ("fabricmanager", "fabric-manager")])
def test_a_reset_reaches_the_daemons_of_a_driver_root(gpu_host, daemon, kind):
    host = gpu_host("A100-80GB", driver_root=True, settings='reboot = "never"')
    host.sim("passthrough 0 reset=works", f"busy 0 kind={kind}")
    host.write(f"{DRIVER_ROOT}/run/nvidia-{daemon}/socket", "")
    host.migctl("apply all-3g.40gb")
    assert (host.instances(), counter(host, "resets")) == ([HALVES], 1)


def test_an_unmanaged_host_leaves_a_confidential_gpu_its_one_client(gpu_host):
    host = gpu_host("H100-80GB", settings=EVERY_SECOND)
    host.sim("gpu 0 confidential=on persistence=false")
    host.run("systemctl restart migd.service")
    host.run(["python3", "-c", ANNOUNCE_MODULE])
    time.sleep(3)
    assert (counter(host, "sessions"), host.machine()["gpus"][0]["confidential"]) == (0, "on")


def test_timed_reads_of_a_cold_gpu_are_spaced_out_and_doctor_names_ubuntus_flag(gpu_host):
    host = gpu_host("H100-80GB", settings=EVERY_SECOND, layout="all-enabled")
    host.sim("gpu 0 persistence=false", "delays cold-gpu=1")
    before = counter(host, "sessions")
    time.sleep(8)
    assert counter(host, "sessions") - before <= 1
    assert "--no-persistence-mode" in str(finding(host, "persistence"))


def test_after_a_module_load_persistenced_comes_first(gpu_host):
    host = gpu_host("H100-80GB", layout="all-3g.40gb")
    hold = "ExecStartPre=sh -c 'until test -e /run/go; do sleep 0.05; done'"
    host.stand_in("nvidia-persistenced.service", service=hold, start=False)
    host.sim("reload")
    before = counter(host, "sessions")
    host.run("systemctl start --no-block nvidia-persistenced.service")
    host.run(["python3", "-c", ANNOUNCE_MODULE])
    time.sleep(3)
    assert counter(host, "sessions") == before
    host.run("touch /run/go")
    eventually(lambda: host.instances() == [HALVES], "the layout is back")


def test_a_mismatched_driver_is_not_polled(gpu_host):
    host = gpu_host("H100-80GB", layout="all-3g.40gb")
    host.sim("reload", "set driver=mismatch")
    host.run(["python3", "-c", ANNOUNCE_MODULE])
    eventually(lambda: announced_state(host) == "no-driver", "the daemon has met the mismatch")
    time.sleep(1)
    before = counter(host, "mismatches")
    time.sleep(11)
    assert counter(host, "mismatches") == before

    host.sim("set driver=loaded")
    host.run(["python3", "-c", ANNOUNCE_MODULE])
    eventually(lambda: host.instances() == [HALVES], "the layout is back")


def test_a_device_that_a_stopping_client_destroys_does_not_lose_the_gpu(gpu_host):
    host = gpu_host("H100-80GB", layout="all-3g.40gb")
    host.stand_in("slurmd.service", service="ExecStop=simctl destroy 0 at=0")
    host.migctl("apply all-1g.10gb")
    assert host.instances() == [SEVENTHS]


@pytest.mark.parametrize("version", ["470.256.02", "535.54.03"])
def test_every_job_is_seen_on_drivers_with_another_process_list(gpu_host, version):
    host = gpu_host(f"A100-80GB version={version}", layout="all-3g.40gb")
    host.sim("busy 0 at=0 pid=4000001", "busy 0 at=4 pid=4000002")
    with untouched(host):
        blockers = host.migctl("apply all-1g.10gb", code=3)["blockers"]
    assert [(it["pid"], it["instance"]) for it in blockers] == [(4000001, "3g.40gb at 0"), (4000002, "3g.40gb at 4")]


def test_every_listed_layout_applies_on_an_integrated_gpu_and_on_two_slices(gpu_host):
    for board in ("Thor", "RTX-PRO-4500"):
        host = gpu_host(board)
        names = [layout["name"] for layout in host.migctl("layouts")["layouts"]]
        assert len(names) >= 9
        for name in names:
            host.migctl(f"apply {name}")
        assert "g." in host.out("migctl status && migctl profiles")


def test_an_unaligned_compute_split_is_doubted_when_new_and_refused_where_the_driver_says_so(gpu_host):
    host = gpu_host("H100-80GB", layout="all-enabled")
    split = "3c.7g.80gb:2,1c.7g.80gb"
    assert "may refuse 3c + 3c + 1c" in str(host.migctl(f"plan {split}")["warnings"])
    host.migctl("apply 7g.80gb")
    with untouched(host):
        assert "3c.7g.80gb at 0:4, 4:4" in message(host.migctl(f"apply {split}", code=2))


@pytest.mark.parametrize(("modeset", "severity"), [("true", "warning"), ("false", "ok")])
def test_nvidia_drm_is_blamed_only_with_modeset(gpu_host, modeset, severity):
    host = with_modules(gpu_host, f"A100-80GB nvidia-drm=true modeset={modeset}", settings='reboot = "never"')
    assert finding(host, "nvidia-drm")["severity"] == severity
    host.sim("busy 0 kind=monitor")
    assert ("nvidia_drm" in message(host.migctl("apply all-enabled", code=None))) == (modeset == "true")


def test_linked_gpus_that_reset_only_together_get_a_hint_and_the_reboot_fallback(gpu_host):
    host = with_modules(gpu_host, "2xA100-80GB nvswitch=true", settings='reboot = "never"')
    host.sim("passthrough all reset=works")
    job = host.migctl("apply all-3g.40gb --gpu 0", code=5)
    assert "Fabric Manager" in message(job) and modes(host) == [(False, True), (False, False)]


def test_only_what_is_in_the_way_is_named(gpu_host):
    host = gpu_host("H100-80GB", layout="all-3g.40gb")
    innocent = [
        holder(host, "nvidia-persistenced.service", "nvidia-persistenced", "kind=persistenced"),
        holder(host, "nvidia-fabricmanager.service", "nv-fabricmanager", "kind=fabric-manager"),
        holder(host, "training.service", "train", "at=4"),
    ]
    guilty = holder(host, "own-dcgm.service", "watch", "at=0 kind=subscriber")
    job = host.migctl("apply 3g.40gb,2g.20gb", code=4)
    assert [blocker["pid"] for blocker in job["blockers"]] == [guilty]
    assert [pid for pid in [*innocent, guilty] if f"PID {pid} " in message(job)] == [guilty]


def test_nvidias_own_dcgm_exporter_unit_is_stopped_by_default(gpu_host):
    host = gpu_host("H100-80GB", layout="all-3g.40gb")
    holder(host, "nvidia-dcgm-exporter.service", "dcgm-exporter", "kind=subscriber")
    began = time.monotonic()
    host.migctl("apply all-1g.10gb")
    assert_clients_waited(host, began, "nvidia-dcgm-exporter.service")
    assert host.instances() == [SEVENTHS] and host.active(KUBELET)
